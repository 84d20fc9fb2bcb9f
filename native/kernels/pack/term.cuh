// The first-order term of a sparse call's summaries. See summaries.h.
#pragma once

#include "kernels/outer_products.cuh"
#include "kernels/pack/summaries.h"

namespace keel::sparse {

// A block of 2 * kDim threads takes one part of a head's sample. Half of its quads load keys, and half their values.
template <int kDim>
KEEL_DEVICE void gather_moment(const Params& p) {
  constexpr int kChunk = kDim / 4, kKeys = kMomentKeys / kMomentParts;
  __shared__ __align__(16) typename OuterProducts<kDim>::Staged chunk[2 * kChunk];
  __shared__ std::uint32_t rows[kKeys];
  __shared__ float biases[kKeys], weights[kChunk];
  const RowList list(p, blockIdx.x / kMomentParts, kKeySide);
  const Head head(p, list.local_head);
  const int part = static_cast<int>(blockIdx.x % kMomentParts), dim = static_cast<int>(p.shape.dim);
  const auto position_of = [&](int i) { return moment_position(list, part * kKeys + i); };
  for (int i = static_cast<int>(threadIdx.x); i < kKeys; i += 2 * kDim) {
    rows[i] = position_of(i) < list.rows ? list.order(p)[position_of(i)] : list.rows;
    biases[i] = key_bias(p, head, rows[i]);
  }
  __syncthreads();

  const int own = static_cast<int>(threadIdx.x) / 4;
  const bool of_keys = own < kChunk;
  const View& view = of_keys ? p.k : p.v;
  const std::byte* start = head.row(p, view, 0);
  const auto locate = [&](int i) { return biases[i] != -kInfinity ? start + rows[i] * view.row_stride : nullptr; };
  for (int i = own % kChunk; i < kKeys; i += kChunk) {
    if (const std::byte* source = locate(i)) Row<kDim>::prefetch(source, view, dim);
  }

  const float* factors =
      Format{kDim, false}.statistics(p, list.local_head) + (of_keys ? kQueryMean : kValueFactor) * kDim;
  OuterProducts<kDim> sums;
  float total = 0;
  const auto run_of = [&](int i) {
    return list.local_head * runs_of(p) + min(position_of(i), list.rows - 1) / kRunKeys;
  };
  // Each row and its summary are loaded while the row before them is multiplied.
  Row<kDim> row[1], summary = {};
  const auto load = [&](int i) {
    const std::byte* const source[1] = {locate(i)};
    summary.apply((of_keys ? p.sparse.summaries.keys : p.sparse.summary_values) + run_of(i) * kDim,
                  [](float, float x) { return x; });
    Row<kDim>::load(row, source, view, dim);
  };
  load(own % kChunk);
#pragma unroll 1
  for (int i = own % kChunk; i < kKeys; i += kChunk) {
    KEEL_UNROLLED for (int c = 0; c < summary.kSize; ++c) row[0].x[c] -= summary.x[c];
    if (of_keys) {
      const float logit = row[0].dot(factors) * (p.scale * kLog2E) + biases[i];
      const float weight = biases[i] != -kInfinity ? moment_weight(p, run_of(i), logit) : 0;
      KEEL_UNROLLED for (float& x : row[0].x) x *= weight;
      total += weight;
    } else {
      row[0].multiply(factors);
    }
    __syncthreads();
    sums.stage(row[0], chunk[own]);
    if (i + kChunk < kKeys) load(i + kChunk);
    __syncthreads();
    sums.add(chunk + kChunk, chunk, kChunk);
  }

  const Moment moment(p, list.local_head, part);
  sums.store(moment.products, 1, [](int) { return 1.F; });
  if (of_keys && quad_lane() == 0) weights[own] = total;
  __syncthreads();
  if (warp_index() != 0) return;
  total = warp_sum(lane_index() < kChunk ? weights[lane_index()] : 0);
  if (lane_index() == 0) *moment.weight = total;
}

// A warp makes one of the term's keys. Its logit for a query is what the term adds to a channel, in that channel's RMS.
template <int kDim>
KEEL_DEVICE void make_term(const Params& p) {
  const std::uint32_t index = blockIdx.x * (kTermThreads / 32) + warp_index();
  const float* statistics = Format{kDim, false}.statistics(p, index / kDim) + lane_index();
  float sums[kDim / 32] = {}, weight = 0;
  KEEL_UNROLLED for (int part = 0; part < kMomentParts; ++part) {
    const Moment moment(p, index / kDim, part);
    const float* products = moment.products + term_channel(static_cast<int>(index % kDim)) * kDim + lane_index();
    weight += *moment.weight;
    KEEL_UNROLLED for (int i = 0; i < kDim / 32; ++i) sums[i] += products[32 * i];
  }
  float dot = 0;
  KEEL_UNROLLED for (int i = 0; i < kDim / 32; ++i) {
    const float x = sums[i] * factor_for(weight, kLn2);
    p.sparse.first_order.keys[index * kDim + 32 * i + lane_index()] = x + statistics[kKeyMean * kDim + 32 * i];
    dot = fmaf(x, statistics[kQueryMean * kDim + 32 * i], dot);
  }
  dot = warp_sum(dot);
  if (lane_index() == 0) p.sparse.first_order.biases[index] = -dot * p.scale;
}

}  // namespace keel::sparse
