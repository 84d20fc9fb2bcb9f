// Q is quantised by the block that uses it, so it never goes through scratch.
#pragma once

#include "kernels/layout.h"
#include "kernels/row.cuh"

namespace keel {

// Which two rows of Q a quad has. Past the end, it has the last.
struct QueryRows {
  std::uint32_t rows[2];

  KEEL_DEVICE static int position(const Work& work, int r) {
    return static_cast<int>(work.first_row) + warp_index() * 16 + quad_index() + 8 * r;
  }

  KEEL_DEVICE QueryRows(const Params& p, const Work& work) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      rows[r] = static_cast<std::uint32_t>(work.row(min(position(work, r), static_cast<int>(p.shape.queries) - 1)));
    }
  }

  template <int kDim>
  KEEL_DEVICE void prefetch(const Params& p, const Work& work) const {
    KEEL_UNROLLED for (const std::uint32_t row : rows) {
      Row<kDim>::prefetch(p.q.row(work.batch, work.head, row), p.q, static_cast<int>(p.shape.dim));
    }
  }
};

// A warp's 16 rows of Q as signed bytes, in the operand layout of the matrix instructions.
template <int kDim>
struct Queries {
  std::uint32_t codes[kDim / 32][4] = {};
  float scale[2] = {};  // See `scale_of_query`. Never negative.

  // Takes the quad's rows kRows at a time. `terms` are `kQueryCentre` and then `kQueryFactor`. `loaded` is called
  // before they are worked on.
  template <int kRows>
  KEEL_DEVICE void load(const Params& p, const Work& work, const QueryRows& own, const float* terms, auto loaded) {
    static_assert(kQueryFactor == kQueryCentre + 1);
#pragma unroll 1
    for (int pass = 0; pass < 2; pass += kRows) {
      Row<kDim> rows[kRows];
      const std::byte* sources[kRows];
      const auto row_of = [&](int r) { return pass + r == 0 ? own.rows[0] : own.rows[1]; };
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
        const bool there = QueryRows::position(work, pass + r) < p.shape.queries;
        sources[r] = there ? p.q.row(work.batch, work.head, row_of(r)) : nullptr;
      }
      Row<kDim>::load(rows, sources, p.q, static_cast<int>(p.shape.dim));
      loaded();
      if (p.lse && work.split == 0) {
        KEEL_UNROLLED for (int r = 0; r < kRows; ++r) start_lse(p, work, rows[r], row_of(r), sources[r] != nullptr);
      }
#pragma unroll(kDim < 256 ? 2 : 1)  // The widest rows would spill.
      for (int i = 0; i < 2; ++i) {
        const auto combine = [&](float x, float term) { return i == 0 ? fmaf(x, p.query_gain, -term) : x * term; };
        KEEL_UNROLLED for (Row<kDim>& row : rows) row.apply(terms + i * kDim, combine);
      }
      KEEL_UNROLLED for (Row<kDim>& row : rows) push(row, p.scale);
    }
  }

 private:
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
  KEEL_DEVICE static void start_lse(const Params& p, const Work& work, Row<kDim>& query, std::int64_t row, bool there) {
    const float dot = query.dot(Format{kDim, false}.statistics(p, work.local_head) + kKeyMean * kDim);
    if (quad_lane() == 0 && there) *lse_of(p, work.batch, work.head, row) = dot * (p.scale * p.query_gain);
  }
};

}  // namespace keel
