#include "kernels/portable/kernel.cuh"

KEEL_ATTENTION_KERNEL(portable, portable_64)
KEEL_ATTENTION_KERNEL(portable, portable_64_masked)
KEEL_ATTENTION_KERNEL(portable, portable_64_precise)
