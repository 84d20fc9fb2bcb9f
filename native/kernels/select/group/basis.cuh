// Finds each head's leading directions: those of its keys in the metric of its queries, and the other way round.
#pragma once

#include "kernels/outer_products.cuh"
#include "kernels/select/group/grouping.h"

namespace keel::sparse {

// A block of 2 * kDim threads takes one side of a head.
template <int kDim>
KEEL_DEVICE void gather_covariance(const Params& p) {
  constexpr int kChunk = OuterProducts<kDim>::kRows;
  __shared__ typename OuterProducts<kDim>::Staged chunk;
  __shared__ __align__(16) float inverse_sizes[kDim], kept[kDim], balances[kDim];
  const std::uint32_t index = blockIdx.x / kSides;
  const int side = static_cast<int>(blockIdx.x % kSides);
  const Head head(p, index);
  const float* statistics = Format{kDim, false}.statistics(p, index);
  if (const int c = static_cast<int>(threadIdx.x); c < kDim) {
    inverse_sizes[c] = inverse_size(p, statistics, side, c);
    kept[c] = kept_mean(side) * mean_row(p, statistics, side)[c] * inverse_sizes[c];
    balances[c] = balance_of(p, statistics, c);
  }

  const int own = static_cast<int>(threadIdx.x) / 4;
  const View& view = side == kKeySide ? p.k : p.q;
  const auto locate = [&](int i) -> const std::byte* {
    if (side == kQuerySide) return head.sampled_query(p, i, kCovarianceRows);
    const std::int64_t key = sampled_row(i, kCovarianceRows, p.shape.keys);
    return key_bias(p, head, key) > kNegligibleBias ? head.row(p, view, key) : nullptr;
  };
  for (int i = own; i < kCovarianceRows; i += kChunk) {
    if (const std::byte* source = locate(i)) Row<kDim>::prefetch(source, view, static_cast<int>(p.shape.dim));
  }

  OuterProducts<kDim> sums;
  int count = 0;
  for (int first = 0; first < kCovarianceRows; first += kChunk) {
    const std::byte* const source[1] = {locate(first + own)};
    Row<kDim> row[1];
    Row<kDim>::load(row, source, view, static_cast<int>(p.shape.dim));
    row[0].subtract(mean_row(p, statistics, side));
    __syncthreads();
    row[0].multiply(inverse_sizes);
    const bool usable = row[0].peak() <= kLargestSampled && source[0] != nullptr;
    row[0].apply(kept, [&](float x, float mean) { return usable ? x + mean : 0; });
    chunk.put(row[0]);
    count += __syncthreads_count(usable) / 4;
    sums.add(chunk, chunk);
  }
  const float weight = 1 / static_cast<float>(max(count, 1));
  sums.store(
      covariance_of(p, index, side), [&](int c) { return weight * balances[c]; }, [&](int c) { return balances[c]; });
}

// Subspace iteration by one block for each head. A lane has a column, and each warp some of the rows.
template <int kDim>
class Basis {
  static constexpr int kWarps = kGroupThreads / 32;
  static constexpr int kOwnRows = kDim / kWarps;
  static constexpr int kPitch = kFeatures + 8;

 public:
  KEEL_DEVICE static void find(const Params& p) {
    __shared__ Basis basis;
    basis.iterate(p);
  }

 private:
  KEEL_DEVICE void iterate(const Params& p) {
    const float* statistics = Format{kDim, false}.statistics(p, blockIdx.x);
    const Projection projection(p, blockIdx.x);
    float own[kOwnRows];
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) own[i] = random_sign(row(i), lane_index());

    // Columns that project one side's rows become, through that side's covariance, columns that project the other's.
    float captured = 0;
    static_assert(kBasisSteps % 2 == 1, "the last step is the keys', and tells how much their features capture");
#pragma unroll 1
    for (int step = 0; step < kBasisSteps; ++step) {
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) columns_[row(i)][lane_index()] = own[i];
      __syncthreads();
      multiply<kDim>(products_, [&](int k, int i) { return covariance_of(p, blockIdx.x, step % 2)[k * kDim + i]; });
      multiply<kFeatures>(gram_, [&](int k, int i) { return products_[k][i]; });
      captured = warp_sum(gram_[lane_index()][lane_index()]);
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) own[i] = products_[row(i)][lane_index()];
      orthonormalise(own);
    }

    const float factor = feature_factor(captured);
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      KEEL_UNROLLED for (int side = 0; side < kSides; ++side) {
        const float scale = factor * balance_of(p, statistics, row(i)) * inverse_size(p, statistics, side, row(i));
        projection.matrix(side)[row(i) * kFeatures + lane_index()] =
            rotated(side == kKeySide ? columns_[row(i)][lane_index()] : own[i]) * scale;
      }
    }
    const float total = logit_variance(p);
    if (threadIdx.x == 0) projection.describe(captured, total);
  }

  KEEL_DEVICE static int row(int i) { return warp_index() * kOwnRows + i; }

  // out[i][j] = the sum over k of left(k, i) * columns[k][j], in tiles of 16 by 8.
  template <int kRows, class Left>
  KEEL_DEVICE void multiply(float (&out)[kRows][kPitch], Left left) {
    constexpr int kBands = kRows / 16 * (kFeatures / 8) / kWarps;  // For each warp.
    const int i = warp_index() * kBands / 4 * 16 + quad_index();
    const int j = warp_index() * kBands % 4 * 8;
    float4 sums[kBands] = {};
    KEEL_UNROLLED for (int step = 0; step < kDim; step += 8) {
      const int k = step + quad_lane();
      const float4 a = {left(k, i), left(k, i + 8), left(k + 4, i), left(k + 4, i + 8)};
      KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
        const int column = j + band * 8 + quad_index();
        sums[band] = ptx::mma_tf32(a, columns_[k][column], columns_[k + 4][column], sums[band]);
      }
    }
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const int column = j + band * 8 + quad_lane() * 2;
      *reinterpret_cast<float2*>(&out[i][column]) = {sums[band].x, sums[band].y};
      *reinterpret_cast<float2*>(&out[i + 8][column]) = {sums[band].z, sums[band].w};
    }
    __syncthreads();
  }

  // Gram-Schmidt in the covariance's metric. A column that adds nothing new becomes zero.
  KEEL_DEVICE void orthonormalise(float (&own)[kOwnRows]) {
    const int column = lane_index();
    const float own_shift = kPivotShift * gram_[column][column];
#pragma unroll 1
    for (int j = 0; j < kFeatures; ++j) {
      __syncthreads();
      const float shift = __shfl_sync(ptx::kWholeWarp, own_shift, j);
      const float pivot = gram_[j][j] + shift;
      const bool usable = pivot > fmaxf(shift / 2, 1e-30F);
      const float part = usable && column > j ? __fdividef(gram_[j][column], pivot) : 0;
      const float scale = column != j ? 1 : (usable ? rsqrtf(pivot) : 0);
      KEEL_UNROLLED for (float& x : own) x = (x - part * __shfl_sync(ptx::kWholeWarp, x, j)) * scale;
      for (int i = j + 1 + warp_index(); i < kFeatures && column > j; i += kWarps) {
        gram_[i][column] -= part * gram_[j][i];
      }
    }
  }

  // A Hadamard transform across the features, so that all use the range of a byte alike.
  KEEL_DEVICE static float rotated(float x) {
    KEEL_UNROLLED for (int span = 1; span < kFeatures; span *= 2) {
      x = __shfl_xor_sync(ptx::kWholeWarp, x, span) + ((lane_index() & span) != 0 ? -x : x);
    }
    return x;
  }

  KEEL_DEVICE float logit_variance(const Params& p) {
    const float* keys = covariance_of(p, blockIdx.x, kKeySide);
    const float* queries = covariance_of(p, blockIdx.x, kQuerySide);
    float sum = 0;
#pragma unroll 16
    for (int i = static_cast<int>(threadIdx.x); i < kDim * kDim; i += kGroupThreads) sum += keys[i] * queries[i];
    sum = warp_sum(sum);
    if (lane_index() == 0) products_[0][warp_index()] = sum;
    __syncthreads();
    return warp_sum(lane_index() < kWarps ? products_[0][lane_index()] : 0);
  }

  alignas(16) float columns_[kDim][kPitch];
  float products_[kDim][kPitch];
  float gram_[kFeatures][kPitch];
};

}  // namespace keel::sparse
