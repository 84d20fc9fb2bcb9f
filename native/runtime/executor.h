// Runs a piece of a plan, on a card or on the CPU reference.
#pragma once

#include "runtime/plan/plan.h"

namespace keel {

// Queues the launches on `stream` and returns. Throws CudaError.
void run_on_card(int device, Stream stream, const Plan& plan, const Call& call, std::int64_t piece = 0);

void run_on_cpu(const Plan& plan, const Call& call, std::int64_t piece = 0);

// Loads an attention kernel's code into the device's context, as its first launch would. Throws CudaError.
void load_kernel(int device, const NamedVariant& kernel);

}  // namespace keel
