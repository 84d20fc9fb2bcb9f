// Hopper's warpgroup matrix instructions, for operands without swizzling.
#pragma once

#include "kernels/ptx/mma.cuh"

namespace keel::ptx {

struct Matrix {
  std::uint32_t address;
  std::uint32_t band_bytes;
  std::uint32_t step_bytes;

  // Of a row's eight.
  [[nodiscard]] std::uint32_t word(std::uint32_t row, std::uint32_t index) const {
    return emulator::shared_at<std::uint32_t>(address + row / 8 * band_bytes + index / 4 * step_bytes +
                                              row % 8 * 16)[index % 4];
  }
};

inline std::uint64_t matrix_descriptor(std::uint32_t address, std::uint32_t offset, std::uint32_t band_bytes,
                                       std::uint32_t step_bytes) {
  return std::uint64_t{band_bytes >> 4U} << 32U | ((address >> 4U) + (offset >> 4U) + (step_bytes >> 4U << 16U));
}

inline Matrix matrix_of(std::uint64_t descriptor) {
  const auto field = [&](int bit) { return static_cast<std::uint32_t>(descriptor >> bit & 0x3FFFU) << 4U; };
  return {field(0), field(32), field(16)};
}

// Replaces each of this lane's sums by `dot(a, b, sum)` over its words. `a(r, index)` is of the lane's rth row.
template <int kBands, class A, class Dot>
void multiply_bands(int (&d)[kBands][4], bool add, A a, std::uint64_t b, Dot dot) {
  const Matrix columns = matrix_of(b);
  for (int band = 0; band < kBands; ++band) {
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t column = 8 * band + emulator::lane() % 4 * 2 + i % 2;
      int sum = add ? d[band][i] : 0;
      for (int index = 0; index < 8; ++index) sum = dot(a(i / 2, index), columns.word(column, index), sum);
      d[band][i] = sum;
    }
  }
}

inline auto rows_at(std::uint64_t descriptor) {
  return [rows = matrix_of(descriptor)](int r, int index) {
    return rows.word(threadIdx.x % 128 / 32 * 16 + emulator::lane() / 4 + 8 * r, index);
  };
}

inline void wgmma_bf16(int (&d)[16][4], std::uint64_t a, std::uint64_t b) {
  multiply_bands(d, false, rows_at(a), b, [](std::uint32_t x, std::uint32_t y, int sum) {
    const auto product = [&](int at) { return __uint_as_float(x >> at << 16U) * __uint_as_float(y >> at << 16U); };
    return __float_as_int(__int_as_float(sum) + product(0) + product(16));
  });
}

inline void wgmma_s8(int (&d)[16][4], std::uint64_t a, std::uint64_t b) {
  multiply_bands(d, true, rows_at(a), b, [](int x, int y, int sum) { return __dp4a(x, y, sum); });
}

template <bool kAdd, int kBands>
void wgmma_u8(int (&d)[kBands][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  const auto* quad = emulator::gather(std::to_array(a)) + (emulator::lane() & ~3U);
  multiply_bands(
      d, kAdd, [&](int r, int index) { return quad[index % 4][index / 4 * 2 + r]; }, b,
      [](unsigned x, unsigned y, unsigned sum) { return __dp4a(x, y, sum); });
}

inline void wgmma_begin() {}
inline void wgmma_commit() {}
inline void wgmma_wait() {}
template <class T>
void pin(T& /*words*/) {}

}  // namespace keel::ptx
