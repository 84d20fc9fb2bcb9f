// Which attention kernel takes a call on a card.
#pragma once

#include <string>
#include <string_view>

#include "kernels/variants.h"
#include "runtime/driver.h"

namespace keel {

// A valid call that no INT8 kernel takes. The message says why, and is the same for every call with that reason.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Why this driver cannot run any of Keel's kernels on the card, or empty.
std::string card_obstacle(const DeviceInfo& card, int driver_version);

// The dynamic shared memory that a launch gets. Turing's machine code uses less than a plan asks for.
int shared_bytes_on(const DeviceInfo& card, int planned);

// Whether this build has the kernel, and the card what it needs.
bool runs_on(const NamedVariant& kernel, const DeviceInfo& card);

struct Needs {
  std::int64_t dim = 0;
  bool precise = false;
  bool masked = false;  // Or causal.
  // Empty, a family ("portable" or "hopper"), or one kernel's name, which stands for its sparse or dense twin too.
  std::string_view forced{};
  std::string_view preferred{};            // The kernel that the user's tuning found fastest.
  std::span<const std::string> refused{};  // By the safety checks.
  bool sparse = false;                     // A sparse kernel reads key masks without being `masked`.
};

// The best kernel for the call. With no card, the one whose arithmetic the CPU reference is to follow.
// Throws Unsupported if there is none.
const NamedVariant& choose_kernel(const Needs& needs, const DeviceInfo* card);

}  // namespace keel
