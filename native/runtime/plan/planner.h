// Chooses how to carry a call out: within the scratch limit, in short launches, and with few idle multiprocessors.
#pragma once

#include "runtime/plan/plan.h"

namespace keel {

// What the planner needs to know of a card, or of the CPU.
struct Machine {
  std::int64_t multiprocessors;
  // Operations a second on one multiprocessor: a cautious figure for Keel's kernels, and the peak for PyTorch's.
  double int8_rate;
  double float16_rate;

  static Machine of(const DeviceInfo* card);
};

// For the best kernel on the card, or with none for the CPU reference. Throws Unsupported.
Plan make_plan(const Problem& problem, const Options& options, const DeviceInfo* card);

}  // namespace keel
