// Q is quantised by the block that uses it, so it never goes through scratch.
#pragma once

#include "kernels/layout.h"
#include "kernels/row.cuh"

namespace keel {

// A warp's 16 rows of Q as signed bytes, in the operand layout of the matrix instructions.
template <int kDim>
struct Queries {
  std::uint32_t codes[kDim / 32][4] = {};
  float scale[2] = {};  // See `scale_of_query`. Never negative.

  // Takes the quad's rows kRows at a time. `terms` are `kQueryCentre` and then `kQueryFactor`.
  template <int kRows>
  KEEL_DEVICE void load(const Params& p, const Work& work, const float* terms) {
    static_assert(kQueryFactor == kQueryCentre + 1);
    const std::int64_t own_row = work.first_row + warp_index() * 16 + quad_index();
#pragma unroll 1
    for (int pass = 0; pass < 2; pass += kRows) {
      Row<kDim> rows[kRows];
      const std::byte* sources[kRows];
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) sources[r] = source(p, work, pass + r);
      Row<kDim>::load(rows, sources, p.q, static_cast<int>(p.shape.dim));
      if (p.lse && work.split == 0) {
        KEEL_UNROLLED for (int r = 0; r < kRows; ++r) start_lse(p, work, rows[r], own_row + 8 * (pass + r));
      }
#pragma unroll(kDim < 256 ? 2 : 1)  // The widest rows would spill.
      for (int i = 0; i < 2; ++i) {
        const auto combine = [&](float x, float term) { return i == 0 ? fmaf(x, p.query_gain, -term) : x * term; };
        KEEL_UNROLLED for (Row<kDim>& row : rows) row.apply(terms + i * kDim, combine);
      }
      KEEL_UNROLLED for (Row<kDim>& row : rows) push(row, p.scale);
    }
  }

  KEEL_DEVICE static void prefetch(const Params& p, const Work& work) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      if (const std::byte* row = source(p, work, r)) Row<kDim>::prefetch(row, p.q, static_cast<int>(p.shape.dim));
    }
  }

 private:
  // The quad's first or second row, or null.
  KEEL_DEVICE static const std::byte* source(const Params& p, const Work& work, int r) {
    const std::int64_t row = work.first_row + warp_index() * 16 + quad_index() + 8 * r;
    return row < p.shape.queries ? p.q.row(work.batch, work.head, work.row(row)) : nullptr;
  }

  // Quantises a row into the second place, and moves what was there to the first.
  KEEL_DEVICE void push(Row<kDim>& row, float softmax_scale) {
    row.rotate();
    const float peak = row.peak();
    const float factor = copysignf(factor_for(peak, kLargestCode), softmax_scale);
    scale[0] = scale[1];
    scale[1] = is_finite(peak) ? scale_of_query(peak, softmax_scale, kDim) : kNaN;
    KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) {
      codes[i / 2][i % 2 * 2] = codes[i / 2][i % 2 * 2 + 1];
      codes[i / 2][i % 2 * 2 + 1] = row.codes(i, factor);
    }
  }

  // Subtracting the mean key moved all of a row's logits alike. The log-sum-exp starts from that amount.
  KEEL_DEVICE static void start_lse(const Params& p, const Work& work, Row<kDim>& query, std::int64_t row) {
    const float dot = query.dot(Format{kDim, false}.statistics(p, work.local_head) + kKeyMean * kDim);
    if (quad_lane() == 0 && row < p.shape.queries)
      *lse_of(p, work.batch, work.head, work.row(row)) = dot * (p.scale * p.query_gain);
  }
};

}  // namespace keel
