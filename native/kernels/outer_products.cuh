// The sum of the outer products of rows in shared memory.
#pragma once

#include "kernels/row.cuh"

namespace keel {

// For a block of 2 * kDim threads. Each warp has 16 of the sum's rows.
template <int kDim>
class OuterProducts {
 public:
  using Staged = float[kDim + 8];  // Padded against bank conflicts.

  KEEL_DEVICE static void stage(Row<kDim>& row, Staged& staged) {
    row.store(reinterpret_cast<std::byte*>(staged), DType::kFloat32, true, kDim);
  }

  // `count` is a multiple of 8.
  KEEL_DEVICE void add(const Staged* left, const Staged* right, int count) {
    const int i = warp_index() * 16 + quad_index();
    for (int k = quad_lane(); k < count; k += 8) {
      const float4 a = {left[k][i], left[k][i + 8], left[k + 4][i], left[k + 4][i + 8]};
      KEEL_UNROLLED for (int j = 0; j < kDim; j += 8) {
        sums_[j / 8] = ptx::mma_tf32(a, right[k][j + quad_index()], right[k + 4][j + quad_index()], sums_[j / 8]);
      }
    }
  }

  // Writes each sum times `weight`, `factor(its row)` and `factor(its column)`.
  KEEL_DEVICE void store(float* matrix, float weight, auto factor) const {
    const int i = warp_index() * 16 + quad_index();
    const float upper = factor(i) * weight, lower = factor(i + 8) * weight;
    KEEL_UNROLLED for (int band = 0; band < kDim / 8; ++band) {
      const int j = band * 8 + quad_lane() * 2;
      const float left = factor(j), right = factor(j + 1);
      auto* out = reinterpret_cast<float2*>(matrix + i * kDim + j);
      out[0] = {sums_[band].x * upper * left, sums_[band].y * upper * right};
      out[4 * kDim] = {sums_[band].z * lower * left, sums_[band].w * lower * right};
    }
  }

 private:
  float4 sums_[kDim / 8] = {};
};

}  // namespace keel
