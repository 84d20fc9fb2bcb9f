// The compiled kernels that the module embeds. The build generates the definitions.
#pragma once

#include <string_view>

namespace keel {

// The fat binary compiled from the kernel source named `stem`.cu, or null if this build has none.
const void* kernel_image(std::string_view stem);

// A hash of all the images.
std::string_view kernel_build_id();

}  // namespace keel
