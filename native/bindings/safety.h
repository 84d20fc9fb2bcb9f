#pragma once

#include <pybind11/pybind11.h>

namespace keel {

// Adds the submodule `safety`.
void bind_safety(pybind11::module_& parent);

}  // namespace keel
