// The self-test, as the child process runs it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "safety/json.h"

namespace keel::safety {

// Reports {"kernel", "state"} before each step that might never return ("loading", "running") and after each kernel
// ("passed", "failed"). It stops after a fatal error, and with "untested" when the card cannot be used now.
void run_self_test(const std::string& uuid, const std::vector<std::string>& kernels,
                   const std::function<void(const Json&)>& report);

}  // namespace keel::safety
