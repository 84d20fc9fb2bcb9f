#include "kernels/portable/kernel.cuh"

#if __CUDA_ARCH__ >= 900
KEEL_ATTENTION_KERNEL(portable, portable_128_tma)
KEEL_ATTENTION_KERNEL(portable, portable_128_masked_tma)
KEEL_ATTENTION_KERNEL(portable, portable_128_precise_tma)
#endif
KEEL_ATTENTION_KERNEL(portable, portable_128)
KEEL_ATTENTION_KERNEL(portable, portable_128_masked)
KEEL_ATTENTION_KERNEL(portable, portable_128_precise)
