#include "kernels/hopper/kernel.cuh"

KEEL_ATTENTION_KERNEL(hopper, hopper_64)
KEEL_ATTENTION_KERNEL(hopper, hopper_64_masked)
