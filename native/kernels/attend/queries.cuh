// Q is quantised by the block that uses it, so it never goes through scratch.
#pragma once

#include "kernels/layout.h"
#include "kernels/row.cuh"

namespace keel {

// A warp's 16 rows of Q as signed bytes, in the operand layout of the matrix instructions.
template <int kDim>
struct Queries {
  std::uint32_t codes[kDim / 32][4];
  float scale[2];  // From a dot product of codes to a logit in log2 units, but for the key's scale. Never negative.

  KEEL_DEVICE void load(const Params& p, const Work& work, const float* statistics, std::int64_t first_row) {
    const std::byte* sources[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const std::int64_t row = first_row + quad_index() + 8 * r;
      sources[r] = row < p.shape.queries ? p.q.row(work.batch, work.head, row) : nullptr;
    }
    Row<kDim> rows[2];
    Row<kDim>::load(rows, sources, p.q, static_cast<int>(p.shape.dim));
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      if (p.lse && work.split == 0) start_lse(p, work, statistics, rows[r], first_row + quad_index() + 8 * r);
      rows[r].multiply(statistics + kQueryFactor * kDim);
      rows[r].rotate();
      const float peak = rows[r].peak();
      const float factor = copysignf(factor_for(peak, kLargestCode), p.scale);
      scale[r] = is_finite(peak) ? peak * fabsf(p.scale) * (kLog2E / kLargestCode / kDim) : kNaN;
      KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) codes[i / 2][i % 2 * 2 + r] = rows[r].codes(i, factor);
    }
  }

 private:
  // Subtracting the mean key moved all of a row's logits alike. The log-sum-exp starts from that amount.
  KEEL_DEVICE static void start_lse(const Params& p, const Work& work, const float* statistics, Row<kDim> query,
                                    std::int64_t row) {
    query.multiply(statistics + kKeyMean * kDim);
    float dot = 0;
    KEEL_UNROLLED for (const float x : query.x) dot += x;
    dot = quad_sum(dot);
    if (quad_lane() == 0 && row < p.shape.queries) *lse_of(p, work.batch, work.head, row) = dot * p.scale;
  }
};

}  // namespace keel
