// The warp's matrix instructions, with the fragment layouts of the PTX manual.
#pragma once

#include <array>

#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/math.cuh"

namespace keel::ptx {

// Adds this lane's part of a 16 x 8 product to `d`. `dot(a, b, sum)` adds that of a word of each operand.
template <class T, class Dot>
void multiply(T (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1, Dot dot) {
  const auto* lanes = emulator::gather(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const std::size_t quad = emulator::lane() / 4, place = emulator::lane() % 4;
  for (std::size_t i = 0; i < 4; ++i) {
    for (std::size_t k = 0; k < 4; ++k) {
      const auto& row = lanes[4 * quad + k];
      const auto& column = lanes[4 * (2 * place + i % 2) + k];
      d[i] = dot(row[2 + i / 2], column[5], dot(row[i / 2], column[4], d[i]));
    }
  }
}

inline float dot_float16(std::uint32_t x, std::uint32_t y, float sum) {
  return sum + widen_float16(x) * widen_float16(y) + widen_float16(x >> 16U) * widen_float16(y >> 16U);
}

inline float4 mma_16x8x8(std::uint32_t a0, std::uint32_t a1, std::uint32_t b, float4 d = {}) {
  float sums[4] = {d.x, d.y, d.z, d.w};
  multiply(sums, {a0, a1, 0, 0}, b, 0, dot_float16);
  return {sums[0], sums[1], sums[2], sums[3]};
}

#if KEEL_TURING
template <bool kSigned>
void mma_8x8x16(int& d0, int& d1, std::uint32_t a, std::uint32_t b) {
  using Word = std::conditional_t<kSigned, int, unsigned>;
  const auto* lanes = emulator::gather(std::array{a, b});
  const std::size_t quad = emulator::lane() / 4, place = emulator::lane() % 4;
  for (std::size_t k = 0; k < 4; ++k) {
    d0 = __dp4a<Word>(lanes[4 * quad + k][0], lanes[8 * place + k][1], d0);
    d1 = __dp4a<Word>(lanes[4 * quad + k][0], lanes[8 * place + 4 + k][1], d1);
  }
}

inline void mma_16x8x8(std::uint32_t (&d)[2], std::uint32_t a0, std::uint32_t a1, std::uint32_t b) {
  const float4 more = mma_16x8x8(a0, a1, b);
  d[0] = pack_float16(widen_float16(d[0]) + more.x, widen_float16(d[0] >> 16U) + more.y);
  d[1] = pack_float16(widen_float16(d[1]) + more.z, widen_float16(d[1] >> 16U) + more.w);
}
#else
inline void mma_s8(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  multiply(d, a, b0, b1, [](int x, int y, int sum) { return __dp4a(x, y, sum); });
}

inline void mma_weights(int (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  multiply(d, a, b0, b1, [](unsigned x, unsigned y, unsigned sum) { return __dp4a(x, y, sum); });
}

inline void mma_weights(std::uint32_t (&d)[2], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  float sums[4] = {widen_float16(d[0]), widen_float16(d[0] >> 16U), widen_float16(d[1]), widen_float16(d[1] >> 16U)};
  multiply(sums, a, b0, b1, dot_float16);
  d[0] = pack_float16(sums[0], sums[1]);
  d[1] = pack_float16(sums[2], sums[3]);
}

inline float4 mma_tf32(float4 a, float b0, float b1, float4 d = {}) {
  const auto cut = [](float x) { return __float_as_uint(x) & 0xFFFFE000U; };
  float sums[4] = {d.x, d.y, d.z, d.w};
  multiply(sums, {cut(a.x), cut(a.y), cut(a.z), cut(a.w)}, cut(b0), cut(b1),
           [](std::uint32_t x, std::uint32_t y, float sum) { return sum + __uint_as_float(x) * __uint_as_float(y); });
  return {sums[0], sums[1], sums[2], sums[3]};
}
#endif

inline void load_matrices(std::uint32_t (&words)[4], std::uint32_t address) {
  const std::uint32_t* rows = emulator::gather(address) + emulator::lane() / 4;
  for (std::size_t i = 0; i < 4; ++i) words[i] = emulator::shared_at<std::uint32_t>(rows[8 * i])[emulator::lane() % 4];
}

inline std::uint32_t transpose(std::uint32_t word) {
  const std::uint32_t* pairs = emulator::gather(word) + (emulator::lane() % 4 * 8 + emulator::lane() / 8);
  const std::uint32_t shift = emulator::lane() / 4 % 2 * 16;
  return (pairs[0] >> shift & 0xFFFFU) | pairs[4] >> shift << 16U;
}

inline void load_transposed_matrices(std::uint32_t (&words)[4], std::uint32_t address) {
  load_matrices(words, address);
  for (std::uint32_t& word : words) word = transpose(word);
}

}  // namespace keel::ptx

#if KEEL_TURING
#include "kernels/turing/mma.cuh"
#endif
