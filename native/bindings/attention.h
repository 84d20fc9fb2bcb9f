#pragma once

#include <pybind11/pybind11.h>

namespace keel {

// Cards, kernels and plans: all of an attention call that is not a tensor.
void bind_attention(pybind11::module_& module);

}  // namespace keel
