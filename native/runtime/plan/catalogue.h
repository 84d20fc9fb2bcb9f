// Which attention kernel takes a call on a card.
#pragma once

#include <string>
#include <string_view>

#include "kernels/variants.h"
#include "runtime/cuda/driver.h"
#include "runtime/plan/problem.h"

namespace keel {

// A valid call that no INT8 kernel takes. The message says why, and is the same for every call with that reason.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Why this driver cannot run any of Keel's kernels on the card, or empty.
std::string card_obstacle(const DeviceInfo& card, int driver_version);

// Throws Unsupported unless the device can run INT8 kernels.
DeviceInfo usable_card(int device);

// The dynamic shared memory that a launch gets. Turing's machine code uses less than a plan asks for.
int shared_bytes_on(const DeviceInfo& card, int planned);

// Whether this build has the kernel, and the card what it needs.
bool runs_on(const NamedVariant& kernel, const DeviceInfo& card);

// The best kernel for the call. With no card, the one whose arithmetic the CPU reference is to follow.
// Throws Unsupported if there is none.
const NamedVariant& choose_kernel(const Problem& problem, const Options& options, const DeviceInfo* card);

}  // namespace keel
