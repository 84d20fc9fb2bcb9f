#include "kernels/portable/kernel.cuh"

KEEL_ATTENTION_KERNEL(portable, portable_256_masked)
KEEL_ATTENTION_KERNEL(portable, portable_256_precise)
