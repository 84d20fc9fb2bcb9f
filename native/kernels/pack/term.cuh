// The first-order term of a sparse call's summaries. See summaries.h.
#pragma once

#include "kernels/outer_products.cuh"
#include "kernels/pack/summaries.h"

namespace keel::sparse {

// A block of 2 * kDim threads takes one part of a head's sample, and a quad a key and its value at a time.
template <int kDim>
KEEL_DEVICE void gather_moment(const Params& p) {
  constexpr int kChunk = OuterProducts<kDim>::kRows, kKeys = kMomentKeys / kMomentParts;
  __shared__ typename OuterProducts<kDim>::Staged keys, values;
  __shared__ __align__(16) float mean_query[kDim], key_factors[kDim], value_factors[kDim];
  __shared__ std::uint32_t rows[kKeys];
  __shared__ int summaries[kKeys / 8];
  __shared__ float4 staged[kDim / 16][kDim / 4];  // The key or value of each warp's summary.
  __shared__ float biases[kKeys], summary_biases[kKeys / 8], totals[kDim / 16];
  const RowList list(p, blockIdx.x / kMomentParts, kKeySide);
  const Head head(p, list.local_head);
  const AddedRows added(p, list.local_head);
  const int part = static_cast<int>(blockIdx.x % kMomentParts), dim = static_cast<int>(p.shape.dim);
  KEEL_UNROLLED for (int first = 0; first < kKeys; first += 2 * kDim) {
    const int i = first + static_cast<int>(threadIdx.x), position = moment_position(list, part * kKeys + i);
    rows[i] = list.order(p)[min(position, list.rows - 1)];
    if (i % 8 == 0) {
      summaries[i / 8] = added.summary(min(position, list.rows - 1) / kRunKeys);
      summary_biases[i / 8] = *added.bias(summaries[i / 8]);
    }
    biases[i] = position < list.rows ? key_bias(p, head, rows[i]) : -kInfinity;
  }
  if (const int c = static_cast<int>(threadIdx.x); c < kDim) {
    const float* statistics = Format{kDim, false}.statistics(p, list.local_head);
    mean_query[c] = statistics[kQueryMean * kDim + c] * (p.scale * kLog2E);
    key_factors[c] = inverse_size(p, statistics, kKeySide, c);
    value_factors[c] = statistics[kValueFactor * kDim + c];
  }
  __syncthreads();

  const std::byte* const first_key = head.row(p, p.k, 0);
  const std::byte* const first_value = head.row(p, p.v, 0);
  const auto prefetch = [&](int i) {
    if (i >= kKeys) return;
    Row<kDim>::prefetch(first_key + rows[i] * p.k.row_stride, p.k, dim);
    Row<kDim>::prefetch(first_value + rows[i] * p.v.row_stride, p.v, dim);
    ptx::prefetch_to_l2((lane_index() < 16 ? added.key(summaries[i / 8]) : added.value(summaries[i / 8])) +
                        lane_index() % 16 * (kDim / 16));
  };
  const auto load = [&](int i, const View& view, const std::byte* first_row, const float* summary) {
    const std::byte* const source[1] = {biases[i] != -kInfinity ? first_row + rows[i] * view.row_stride : nullptr};
    const float4 four = reinterpret_cast<const float4*>(summary)[lane_index() % (kDim / 4)];
    Row<kDim> row[1];
    Row<kDim>::load(row, source, view, dim);
    if (lane_index() < kDim / 4) staged[warp_index()][lane_index()] = four;
    __syncwarp();
    if (source[0] != nullptr) row[0].subtract(&staged[warp_index()][0].x);
    return row[0];
  };

  OuterProducts<kDim> sums;
  float total = 0;
  prefetch(static_cast<int>(threadIdx.x) / 4);
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) / 4; i < kKeys; i += kChunk) {
    prefetch(i + kChunk);
    Row<kDim> row = load(i, p.k, first_key, added.key(summaries[i / 8]));
    const float logit = row.dot(mean_query) + biases[i];
    const float weight = biases[i] != -kInfinity ? moment_weight(logit, summary_biases[i / 8]) : 0;
    total += weight;
    row.apply(key_factors, [&](float x, float factor) { return x * factor * weight; });
    __syncthreads();
    keys.put(row);
    row = load(i, p.v, first_value, added.value(summaries[i / 8]));
    row.multiply(value_factors);
    values.put(row);
    __syncthreads();
    sums.add(values, keys);
  }

  const Moment moment(p, list.local_head, part);
  sums.store(
      moment.products, [](int) { return 1.F; }, [&](int c) { return ptx::reciprocal(key_factors[c]); });
  total = warp_sum(total, 4);
  if (lane_index() == 0) totals[warp_index()] = total;
  __syncthreads();
  total = warp_sum(lane_index() < kDim / 16 ? totals[lane_index()] : 0);
  if (threadIdx.x == 0) *moment.weight = total;
}

// A warp makes one of the term's keys. Its logit for a query is what the term adds to a channel, in that channel's RMS.
template <int kDim>
KEEL_DEVICE void make_term(const Params& p) {
  const std::uint32_t index = blockIdx.x * (kTermThreads / 32) + warp_index();
  const float* statistics = Format{kDim, false}.statistics(p, index / kDim) + lane_index();
  const AddedRows added(p, index / kDim);
  const int key = static_cast<int>(index % kDim);
  float sums[kDim / 32] = {}, weight = 0;
  KEEL_UNROLLED for (int part = 0; part < kMomentParts; ++part) {
    const Moment moment(p, index / kDim, part);
    const float* products = moment.products + term_channel(key) * kDim + lane_index();
    weight += *moment.weight;
    KEEL_UNROLLED for (int i = 0; i < kDim / 32; ++i) sums[i] += products[32 * i];
  }
  float dot = 0;
  KEEL_UNROLLED for (int i = 0; i < kDim / 32; ++i) {
    const float x = sums[i] * factor_for(weight, kLn2);
    added.key(key)[32 * i + lane_index()] = x + statistics[kKeyMean * kDim + 32 * i];
    dot = fmaf(x, statistics[kQueryMean * kDim + 32 * i], dot);
  }
  dot = warp_sum(dot);
  if (lane_index() == 0) *added.bias(key) = -dot * p.scale;
}

}  // namespace keel::sparse
