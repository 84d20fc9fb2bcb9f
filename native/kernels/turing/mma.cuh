// The matrix instructions of later cards, made of Turing's smaller ones. ptx/mma.cuh defines those, and includes this.
#pragma once

#include "kernels/ptx/math.cuh"

namespace keel::ptx {

template <bool kSigned>
KEEL_DEVICE void mma_bytes(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  mma_8x8x16<kSigned>(d[0], d[1], a[0], b0);
  mma_8x8x16<kSigned>(d[2], d[3], a[1], b0);
  mma_8x8x16<kSigned>(d[0], d[1], a[2], b1);
  mma_8x8x16<kSigned>(d[2], d[3], a[3], b1);
}

KEEL_DEVICE void mma_s8(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  mma_bytes<true>(d, a, b0, b1);
}

KEEL_DEVICE void mma_weights(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  mma_bytes<false>(d, a, b0, b1);
}

KEEL_DEVICE void mma_weights(std::uint32_t (&d)[2], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  constexpr std::uint32_t kOnes = 0x3C003C00U;
  std::uint32_t sums[2] = {};  // Apart from `d`, which is then rounded once for 16 keys, as on later cards.
  mma_16x8x8(sums, a[0], a[1], b0);
  mma_16x8x8(sums, a[2], a[3], b1);
  d[0] = fma_float16(sums[0], kOnes, d[0]);
  d[1] = fma_float16(sums[1], kOnes, d[1]);
}

// A quad's eight floats in float16, scaled by a power of two that brings the largest near 2^14.
struct ScaledHalves {
  std::uint32_t word;
  float unit;  // What undoes the scaling.

  KEEL_DEVICE ScaledHalves(float low, float high) {
    std::uint32_t exponent = max(__float_as_uint(fmaxf(fabsf(low), fabsf(high))) >> 23U & 255U, 15U);
    exponent = max(exponent, __shfl_xor_sync(kWholeWarp, exponent, 1));
    exponent = max(exponent, __shfl_xor_sync(kWholeWarp, exponent, 2));
    const float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23U);
    word = pack_float16(cut(low) * factor, cut(high) * factor);
    unit = __uint_as_float((exponent - 14) << 23U);
  }

  // TF32 drops the low bits where float16 would round them, and `kRotationGain` counts on that.
  KEEL_DEVICE static float cut(float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFFE000U); }
};

// Float16 has TF32's precision but not its range, so each row of `a` and each column of `b` is scaled.
KEEL_DEVICE float4 mma_tf32(float4 a, float b0, float b1, float4 d = {}) {
  const ScaledHalves upper(a.x, a.z), lower(a.y, a.w), column(b0, b1);
  const float left = __shfl_sync(kWholeWarp, column.unit, static_cast<int>(threadIdx.x % 4 * 8));
  const float right = __shfl_sync(kWholeWarp, column.unit, static_cast<int>(threadIdx.x % 4 * 8 + 4));
  const float4 product = mma_16x8x8(upper.word, lower.word, column.word);
  return {fmaf(product.x, upper.unit * left, d.x), fmaf(product.y, upper.unit * right, d.y),
          fmaf(product.z, lower.unit * left, d.z), fmaf(product.w, lower.unit * right, d.w)};
}

}  // namespace keel::ptx
