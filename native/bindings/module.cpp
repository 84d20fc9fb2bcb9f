#include "bindings/attention.h"
#include "bindings/safety.h"

PYBIND11_MODULE(_native, module) {
  keel::bind_attention(module);
  keel::bind_safety(module);
}
