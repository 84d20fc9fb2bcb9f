// Turns every key and query into its features and its sketch, and starts each list's order.
#pragma once

#include "kernels/row.cuh"
#include "kernels/select/group/grouping.h"

namespace keel::sparse {

// A block takes kProjectRows rows of a list. Lists vary fastest, since neighbouring heads are neighbours in memory.
template <int kDim>
KEEL_DEVICE void project(const Params& p) {
  // Each run of 8 channels is shifted, so that a quad's lanes read different banks.
  __shared__ float4 matrix[kDim * kFeatures / 4 + kDim / 4];
  __shared__ __align__(16) float mean[kDim], mean_query[kDim], factors[kDim];
  const auto place = [](int channel) { return channel * (kFeatures / 4) + channel / 8 * 2; };
  const RowList list(p, blockIdx.x % RowList::count(p));
  const int first = static_cast<int>(blockIdx.x / RowList::count(p)) * kProjectRows;
  if (first >= list.rows) return;
  const int end = min(first + kProjectRows, list.rows);
  const std::byte* start = list.row(p, 0);
  const auto prefetch = [&](int base) {
    KEEL_UNROLLED for (int row = base + quad_index(), r = 0; r < 2; ++r, row += 8) {
      if (row < end)
        Row<kDim>::prefetch(start + row * list.view(p).row_stride, list.view(p), static_cast<int>(p.shape.dim));
    }
  };
  prefetch(first + warp_index() * 16);

  const float* statistics = Format{kDim, false}.statistics(p, list.local_head);
  const auto* source = reinterpret_cast<const float4*>(Projection(p, list.local_head).matrix(list.side));
  KEEL_UNROLLED for (int base = 0; base < kDim * 8; base += kGroupThreads) {
    const int i = base + static_cast<int>(threadIdx.x);
    matrix[place(i / 8) + i % 8] = source[i];
  }
  if (threadIdx.x < kDim) {
    mean[threadIdx.x] = mean_row(p, statistics, list.side)[threadIdx.x];
    factors[threadIdx.x] = sketch_factor(p, statistics, list.side, static_cast<int>(threadIdx.x));
    mean_query[threadIdx.x] = mean_row(p, statistics, kQuerySide)[threadIdx.x] * (p.scale * kLog2E);
  }
  for (int row = first + static_cast<int>(threadIdx.x); row < end; row += kGroupThreads) {
    list.order(p)[first_position(p.sparse.exact, row, list.rows)] = row;
  }
  __syncthreads();

  const Head head(p, list.local_head);
#pragma unroll 1
  for (int base = first + warp_index() * 16; base < end; base += kGroupThreads / 2) {
    const std::byte* sources[2];
    float biases[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const int row = base + quad_index() + 8 * r;
      biases[r] = list.side == kKeySide ? key_bias(p, head, row) : 0;
      sources[r] = row < end && biases[r] != -kInfinity ? start + row * list.view(p).row_stride : nullptr;
    }
    prefetch(base + kGroupThreads / 2);
    Row<kDim> rows[2];
    Row<kDim>::load(rows, sources, list.view(p), static_cast<int>(p.shape.dim));
    KEEL_UNROLLED for (Row<kDim>& row : rows) row.subtract(mean);
    if (list.side == kKeySide) {
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        const int row = base + quad_index() + 8 * r;
        const float logit = rows[r].dot(mean_query) + biases[r];
        if (row < end && quad_lane() == 0) p.sparse.mean_query_logits[list.local_head * p.shape.keys + row] = logit;
      }
    }

    // Which feature is which does not matter, as long as all rows agree.
    float4 sums[4] = {};
    KEEL_UNROLLED for (int i = 0; i < Row<kDim>::kSize; i += 2) {
      const float4 a = {rows[0].x[i], rows[1].x[i], rows[0].x[i + 1], rows[1].x[i + 1]};
      const float4 even = matrix[place(Row<kDim>::channel(i)) + quad_index()];
      const float4 odd = matrix[place(Row<kDim>::channel(i + 1)) + quad_index()];
      sums[0] = ptx::mma_tf32(a, even.x, odd.x, sums[0]);
      sums[1] = ptx::mma_tf32(a, even.y, odd.y, sums[1]);
      sums[2] = ptx::mma_tf32(a, even.z, odd.z, sums[2]);
      sums[3] = ptx::mma_tf32(a, even.w, odd.w, sums[3]);
    }
    KEEL_UNROLLED for (Row<kDim>& row : rows) {
      row.multiply(factors);
      KEEL_UNROLLED for (int i = 8; i < row.kSize; ++i) row.x[i % 8] += row.x[i];
    }
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const auto codes = [&](const float4& a, const float4& b) {
        return r == 0 ? ptx::pack_bytes<true>(a.x, a.y, b.x, b.y) : ptx::pack_bytes<true>(a.z, a.w, b.z, b.w);
      };
      const int row = base + quad_index() + 8 * r;
      if (row >= end) continue;
      const auto put = [&](Features* by_row, uint2 words) {
        reinterpret_cast<uint2*>(by_row + list.offset + row)[quad_lane()] = sources[r] ? words : uint2{};
      };
      put(p.sparse.features, {codes(sums[0], sums[1]), codes(sums[2], sums[3])});
      put(p.sparse.sketches, {rows[r].codes(0, 1), rows[r].codes(1, 1)});
    }
  }
}

}  // namespace keel::sparse
