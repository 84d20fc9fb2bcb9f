#include "kernels/hopper/kernel.cuh"

KEEL_ATTENTION_KERNEL(hopper, hopper_128)
KEEL_ATTENTION_KERNEL(hopper, hopper_128_masked)
