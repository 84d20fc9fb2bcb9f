// What the planner is asked for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/params.h"

namespace keel {

// A caller that holds the packed K and V runs a call in two parts, on one scratch that holds every head.
enum class Part : std::uint8_t { kWhole, kPack, kAttend };

struct Problem {
  Shape shape;
  MaskShape mask{};
  bool causal = false;
  std::optional<ExactRows> sparse{};  // None for a dense call.
  Part part = Part::kWhole;
  int block_size = 0;  // Of the caller's block mask: 64 or 128, or 0 for none.

  MaskForm mask_form() const {
    if (mask.batch == 0) return MaskForm::kNone;
    return mask.queries == 1 ? MaskForm::kPerKey : MaskForm::kPerScore;
  }
};

struct Options {
  bool precise = false;
  // Empty, a family ("portable" or "hopper"), or one kernel's name, which stands for its sparse or dense twin too.
  std::string kernel{};
  std::string preferred{};             // The kernel that the user's tuning found fastest.
  std::vector<std::string> refused{};  // By the safety checks.
  // Scratch stays within this, or is one head's working set if that is more.
  std::optional<std::int64_t> scratch_limit{};
};

}  // namespace keel
