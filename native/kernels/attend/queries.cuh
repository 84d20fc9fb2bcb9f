// Q is quantised by the block that uses it, so it never goes through scratch.
#pragma once

#include "kernels/layout.h"
#include "kernels/row.cuh"

namespace keel {

// A warp's 16 rows of Q as signed bytes, in the operand layout of the matrix instructions.
template <int kDim>
struct Queries {
  std::uint32_t codes[kDim / 32][4] = {};
  float scale[2] =
      {};  // From a dot product of codes to a logit in log2 units, but for the key's scale. Never negative.

  // One row after the other, in a real loop: both at once take so many registers that the main loop's are spilled.
  KEEL_DEVICE void load(const Params& p, const Work& work, const float* statistics, std::int64_t first_row) {
    const std::int64_t own_row = first_row + quad_index();
    const int dim = static_cast<int>(p.shape.dim);
    if (own_row + 8 < p.shape.queries) Row<kDim>::prefetch(p.q.row(work.batch, work.head, own_row + 8), p.q, dim);
#pragma unroll 1
    for (std::int64_t index = own_row, pass = 0; pass < 2; index += 8, ++pass) {
      Row<kDim> rows[1];
      Row<kDim>& row = rows[0];
      Row<kDim>::load(rows, {index < p.shape.queries ? p.q.row(work.batch, work.head, index) : nullptr}, p.q, dim);
      if (p.lse && work.split == 0) start_lse(p, work, statistics, row, index);
      static_assert(kKeyRoot == kQueryFactor + 1);
#pragma unroll(kDim < 256 ? 2 : 1)
      for (int which = kQueryFactor; which <= kKeyRoot; ++which) row.multiply(statistics + which * kDim);
      row.rotate();
      const float peak = row.peak();
      const float factor = copysignf(factor_for(peak, kLargestCode), p.scale);

      scale[0] = scale[1];
      scale[1] = is_finite(peak) ? peak * fabsf(p.scale) * (kLog2E / kLargestCode / kDim) : kNaN;
      KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) {
        codes[i / 2][i % 2 * 2] = codes[i / 2][i % 2 * 2 + 1];
        codes[i / 2][i % 2 * 2 + 1] = row.codes(i, factor);
      }
    }
  }

 private:
  // Subtracting the mean key moved all of a row's logits alike. The log-sum-exp starts from that amount.
  KEEL_DEVICE static void start_lse(const Params& p, const Work& work, const float* statistics, Row<kDim>& query,
                                    std::int64_t row) {
    float dot = 0;
    query.apply(statistics + kKeyMean * kDim, [&](float x, float mean) {
      dot = fmaf(x, mean, dot);
      return x;
    });
    dot = quad_sum(dot);
    if (quad_lane() == 0 && row < p.shape.queries) *lse_of(p, work.batch, work.head, row) = dot * p.scale;
  }
};

}  // namespace keel
