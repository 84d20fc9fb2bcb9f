// The sum of the outer products of rows, through shared memory.
#pragma once

#include "kernels/row.cuh"

namespace keel {

// For a block of 2 * kDim threads. Each quad brings a row at a time, and each warp has 16 of the sum's rows.
template <int kDim>
class OuterProducts {
 public:
  static constexpr int kRows = kDim / 2;

  // In float16, so rows should be in units of their channels' sizes.
  struct alignas(16) Staged {
    std::uint16_t rows[kRows][kDim + 8];  // Padded against bank conflicts.

    KEEL_DEVICE void put(Row<kDim>& row) {
      row.store(reinterpret_cast<std::byte*>(rows[threadIdx.x / 4]), DType::kFloat16, true, kDim);
    }
    // 16 rows by 16 channels, transposed: the first 8 rows' two halves, and then the others'.
    KEEL_DEVICE void load(std::uint32_t (&words)[4], int row, int channel) const {
      const int own_row = lane_index() % 8 + lane_index() / 16 * 8, own_channel = lane_index() / 8 % 2 * 8;
      ptx::load_transposed_matrices(words, ptx::shared_address(&rows[row + own_row][channel + own_channel]));
    }
  };

  KEEL_DEVICE void add(const Staged& left, const Staged& right) {
    KEEL_UNROLLED for (int row = 0; row < kRows; row += 16) {
      std::uint32_t a[4], b[4];
      left.load(a, row, warp_index() * 16);
      KEEL_UNROLLED for (int band = 0; band < kDim / 8; band += 2) {
        right.load(b, row, band * 8);
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
          sums_[band + i % 2] = ptx::mma_16x8x8(a[i / 2 * 2], a[i / 2 * 2 + 1], b[i], sums_[band + i % 2]);
        }
      }
    }
  }

  // Writes each sum times `of_row(its row)` and `of_column(its column)`.
  KEEL_DEVICE void store(float* matrix, auto of_row, auto of_column) const {
    const int i = warp_index() * 16 + quad_index();
    const float upper = of_row(i), lower = of_row(i + 8);
    KEEL_UNROLLED for (int band = 0; band < kDim / 8; ++band) {
      const int j = band * 8 + quad_lane() * 2;
      const float left = of_column(j), right = of_column(j + 1);
      auto* out = reinterpret_cast<float2*>(matrix + i * kDim + j);
      out[0] = {sums_[band].x * upper * left, sums_[band].y * upper * right};
      out[4 * kDim] = {sums_[band].z * lower * left, sums_[band].w * lower * right};
    }
  }

 private:
  float4 sums_[kDim / 8] = {};
};

}  // namespace keel
