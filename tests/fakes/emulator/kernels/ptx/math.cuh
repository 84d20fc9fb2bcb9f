// The scalar instructions, as the PTX manual defines them.
#pragma once

#include "cuda_language.h"
#include "kernels/params.h"
#if KEEL_TURING
#include "kernels/turing/math.cuh"
#endif

namespace keel::ptx {

constexpr std::uint32_t kWholeWarp = 0xFFFFFFFFU;

inline std::uint32_t block_index_again() { return blockIdx.x; }
inline std::uint32_t held(std::uint32_t value) { return value; }
inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

#if !KEEL_TURING
inline float max_or_nan(float a, float b) {
  return std::isnan(a) || std::isnan(b) ? __uint_as_float(0x7FFFFFFF) : std::max(a, b);
}

inline std::uint32_t pack_bfloat16(float low, float high) {
  const auto bits = [](float x) {
    const std::uint32_t word = __float_as_uint(x);
    return std::isnan(x) ? 0x7FFFU : (word + 0x7FFFU + (word >> 16U & 1U)) >> 16U;
  };
  return bits(high) << 16U | bits(low);
}
#endif

template <bool kSigned>
std::uint32_t push_bytes(float low, float high, std::uint32_t upper) {
  const auto byte = [](float x) {
    return std::clamp(__float2int_rn(x), kSigned ? -128 : 0, kSigned ? 127 : 255) & 255;
  };
  return upper << 16U | byte(high) << 8U | byte(low);
}

template <bool kSigned>
std::uint32_t pack_bytes(float b0, float b1, float b2, float b3) {
  return push_bytes<kSigned>(b0, b1, push_bytes<kSigned>(b2, b3, 0));
}

inline std::uint32_t pack_float16(float low, float high) {
  const auto bits = [](float x) -> std::uint32_t { return std::bit_cast<std::uint16_t>(static_cast<_Float16>(x)); };
  return bits(high) << 16U | bits(low);
}

inline float reciprocal(float x) { return 1 / x; }

inline float widen_float16(std::uint32_t word) { return std::bit_cast<_Float16>(static_cast<std::uint16_t>(word)); }

inline std::uint32_t fma_float16(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto half = [&](int at) {
    return fmaf(widen_float16(a >> at), widen_float16(b >> at), widen_float16(c >> at));
  };
  return pack_float16(half(0), half(16));
}

}  // namespace keel::ptx
