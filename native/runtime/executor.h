// Runs a plan's steps, on a card or on the CPU reference.
#pragma once

#include <limits>

#include "runtime/plan.h"

namespace keel {

struct Steps {
  std::int64_t first = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
};

// Queues the launches on `stream` and returns. Throws CudaError.
void run_on_card(int device, Stream stream, const Plan& plan, const Call& call, Steps steps = {});

void run_on_cpu(const Plan& plan, const Call& call, Steps steps = {});

// Loads an attention kernel's code into the device's context, as its first launch would. Throws CudaError.
void load_kernel(int device, const NamedVariant& kernel);

}  // namespace keel
