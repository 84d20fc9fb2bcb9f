// Warp-wide matrix instructions, the same from sm_80 to sm_120. Turing has only smaller products.
#pragma once

#include "kernels/params.h"

namespace keel::ptx {

// a[16 x 8] b[8 x 8] + d, of float16 and summed in float32.
KEEL_DEVICE float4 mma_16x8x8(std::uint32_t a0, std::uint32_t a1, std::uint32_t b, float4 d = {}) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(a0), "r"(a1), "r"(b));
  return d;
}

#if KEEL_TURING
// d[8 x 8] += a[8 x 16] b[16 x 8], bytes.
template <bool kSigned>
KEEL_DEVICE void mma_8x8x16(int& d0, int& d1, std::uint32_t a, std::uint32_t b) {
  if constexpr (kSigned) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d0), "+r"(d1)
        : "r"(a), "r"(b));
  } else {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d0), "+r"(d1)
        : "r"(a), "r"(b));
  }
}

// d[16 x 8] += a[16 x 8] b[8 x 8], in float16.
KEEL_DEVICE void mma_16x8x8(std::uint32_t (&d)[2], std::uint32_t a0, std::uint32_t a1, std::uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a0), "r"(a1), "r"(b));
}
#else
// A GeForce multiprocessor has about a third of an H100's mma.sync rate for the same scalar work. A build with
// KEEL_GEFORCE_MODEL, for benchmarks only, imitates that: each product is followed by two that add nothing.
#ifdef KEEL_GEFORCE_MODEL
#define KEEL_MMA_NOTHING(instruction, d, a) \
  "{ .reg .b32 zero; mov.b32 zero, 0;" instruction d "," a ", {zero,zero}," d "; }"
#define KEEL_MMA_PADDING(...) KEEL_MMA_NOTHING(__VA_ARGS__) KEEL_MMA_NOTHING(__VA_ARGS__)
#else
#define KEEL_MMA_PADDING(...)
#endif
#define KEEL_MMA(instruction, d, a, b) instruction d "," a "," b "," d ";" KEEL_MMA_PADDING(instruction, d, a)

#define KEEL_MMA_BYTES(instruction)                                      \
  asm(KEEL_MMA(instruction, "{%0,%1,%2,%3}", "{%4,%5,%6,%7}", "{%8,%9}") \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16 x 8] += a[16 x 32] b[32 x 8], signed bytes.
KEEL_DEVICE void mma_s8(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  KEEL_MMA_BYTES("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 ");
}

// The same, unsigned.
KEEL_DEVICE void mma_weights(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  KEEL_MMA_BYTES("mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32 ");
}

// d[16 x 8] += a[16 x 16] b[16 x 8], summed in float16, which GeForce cards do twice as fast as in float32.
KEEL_DEVICE void mma_weights(std::uint32_t (&d)[2], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  asm(KEEL_MMA("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 ", "{%0,%1}", "{%2,%3,%4,%5}", "{%6,%7}")
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// a[16 x 8] b[8 x 8] + d, summed in float32. Only the top 10 bits of each factor's fraction count (TF32).
KEEL_DEVICE float4 mma_tf32(float4 a, float b0, float b1, float4 d = {}) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)), "r"(__float_as_uint(a.w)),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)), "f"(d.x), "f"(d.y), "f"(d.z), "f"(d.w));
  return d;
}
#endif

// Loads four core matrices. Each lane names one 16-byte row.
KEEL_DEVICE void load_matrices(std::uint32_t (&words)[4], std::uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// The same, each transposed as 16-bit elements.
KEEL_DEVICE void load_transposed_matrices(std::uint32_t (&words)[4], std::uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit elements that the warp holds.
KEEL_DEVICE std::uint32_t transpose(std::uint32_t word) {
  std::uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(word));
  return result;
}

}  // namespace keel::ptx

#if KEEL_TURING
#include "kernels/turing/mma.cuh"
#endif
