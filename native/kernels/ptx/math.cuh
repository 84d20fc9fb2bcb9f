// Scalar instructions.
#pragma once

#include "kernels/params.h"
#if KEEL_TURING
#include "kernels/turing/math.cuh"
#endif

namespace keel::ptx {

constexpr std::uint32_t kWholeWarp = 0xFFFFFFFFU;

// blockIdx.x, read so that what follows from it is worked out afresh, not held in registers since it was last needed.
KEEL_DEVICE std::uint32_t block_index_again() {
  std::uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// The same value, which the compiler then keeps in a register instead of working it out again in a loop.
KEEL_DEVICE std::uint32_t held(std::uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

KEEL_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

KEEL_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

#if !KEEL_TURING
// Unlike fmaxf, gives NaN if either is.
KEEL_DEVICE float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

KEEL_DEVICE std::uint32_t pack_bfloat16(float low, float high) {
  std::uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif

// Rounds and saturates two floats into the low bytes, below the low half of `upper`. ptxas makes it one instruction.
template <bool kSigned>
KEEL_DEVICE std::uint32_t push_bytes(float low, float high, std::uint32_t upper) {
  std::uint32_t word;
  const int a = __float2int_rn(high);
  const int b = __float2int_rn(low);
  if constexpr (kSigned) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(upper));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(upper));
  }
  return word;
}

template <bool kSigned>
KEEL_DEVICE std::uint32_t pack_bytes(float b0, float b1, float b2, float b3) {
  return push_bytes<kSigned>(b0, b1, push_bytes<kSigned>(b2, b3, 0));
}

KEEL_DEVICE std::uint32_t pack_float16(float low, float high) {
  std::uint32_t word;
#if KEEL_TURING
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(word)
      : "f"(low), "f"(high));
#else
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#endif
  return word;
}

// a * b + c, on pairs of float16.
KEEL_DEVICE std::uint32_t fma_float16(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t word;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  return word;
}

// Widens the low 16 bits.
KEEL_DEVICE float widen_float16(std::uint32_t word) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(static_cast<std::uint16_t>(word)));
  return y;
}

}  // namespace keel::ptx
