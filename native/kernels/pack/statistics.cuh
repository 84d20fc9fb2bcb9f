// Per-channel centring, balancing and scales for each head, from a sample of its rows.
#pragma once

#include "kernels/pack/factors.h"
#include "kernels/ptx/launch.cuh"
#include "kernels/row.cuh"

namespace keel::pack {

// One block's sample of Q, K or V. A quad holds whole rows.
template <int kDim>
class Sample {
 public:
  static constexpr int kWarps = kStatisticsThreads / 32;
  static constexpr int kRows = sample_size(kDim) / (kStatisticsThreads / 4);
  static constexpr int kSize = Row<kDim>::kSize;

  struct alignas(16) Shared {
    float result[kDim];
    float inverse_deviations[kDim];
    float sums[kWarps][kDim];
    std::uint32_t parts[kWarps];
  };

  // `locate(index)` gives a sampled row, or null. Rows that are zero, not finite or outliers are left out.
  template <class Locate>
  KEEL_DEVICE Sample(Shared& shared, const View& view, int dim, Locate locate) : shared_(shared) {
    const std::byte* sources[kRows];
    KEEL_UNROLLED for (int r = 0; r < kRows; ++r) sources[r] = locate(static_cast<int>(threadIdx.x) / 4 * kRows + r);
    Row<kDim>::load(rows_, sources, view, dim);

    float peak = 0;  // Of the quad's row with this lane's index.
    KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
      const float own = rows_[r].peak();
      if (r == quad_lane()) peak = own;
    }
    const bool usable = peak > 0 && is_finite(peak);
    const std::uint32_t levels = across_block(usable ? Spread::level(peak) : 0, [](auto x) { return reduce_add(x); });
    const Spread spread{.typical = Spread::mean_of_levels(levels, __syncthreads_count(usable))};
    typical_ = spread.typical;
    const bool keep = usable && !spread.outlier(peak);
    kept_ = __ballot_sync(ptx::kWholeWarp, keep) >> (quad_index() * 4);
    weight_ = 1.F / static_cast<float>(max(__syncthreads_count(keep), 1));
  }

  // Thread c gets channel c's. The rows are left centred.
  KEEL_DEVICE Moments moments() {
    const float centre = mean([](float x, int) { return x; });
    KEEL_UNROLLED for (Row<kDim>& row : rows_) row.subtract(shared_.result);
    const float shrink = factor_for(typical_, 1);  // Squares must not overflow.
    return {centre, sqrtf(mean([&](float x, int) { return (x * shrink) * (x * shrink); })) * typical_};
  }

  // After `moments`. Leaves the principal axis in `Shared::result`, and gives its reach. See `write_axis`.
  KEEL_DEVICE float find_axis(const Moments& own) {
    if (threadIdx.x < kDim) {
      shared_.inverse_deviations[threadIdx.x] = factor_for(own.deviation, 1);
      shared_.result[threadIdx.x] = rotation_sign(static_cast<int>(threadIdx.x));
    }
    __syncthreads();
    KEEL_UNROLLED for (Row<kDim>& row : rows_) row.multiply(shared_.inverse_deviations);
    float dots[kRows];
#pragma unroll 1
    for (int step = 0;; ++step) {
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) dots[r] = rows_[r].dot(shared_.result);
      if (step == kAxisSteps) break;
      mean([&](float x, int r) { return x * dots[r]; });
    }
    float reach = 0;
    KEEL_UNROLLED for (int r = 0; r < kRows; ++r) reach = fmaxf(reach, (kept_ >> r & 1U) != 0 ? fabsf(dots[r]) : 0);
    return __uint_as_float(across_block(__float_as_uint(reach), [](auto x) { return reduce_max(x); }));
  }

 private:
  // The mean over rows of `term(element, which of the quad's rows)`. Thread c gets channel c's, and all are left in
  // `Shared::result`.
  template <class Term>
  KEEL_DEVICE float mean(Term term) const {
    Row<kDim> sums = {};
    KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
      if ((kept_ >> r & 1U) == 0) continue;
      KEEL_UNROLLED for (int i = 0; i < kSize; ++i) sums.x[i] += term(rows_[r].x[i], r) * weight_;
    }
    sums.sum_quads_into(shared_.sums[warp_index()]);
    __syncthreads();
    float total = 0;
    if (threadIdx.x < kDim) {
      KEEL_UNROLLED for (int warp = 0; warp < kWarps; ++warp) total += shared_.sums[warp][threadIdx.x];
      shared_.result[threadIdx.x] = total;
    }
    __syncthreads();
    return total;
  }

  KEEL_DEVICE std::uint32_t across_block(std::uint32_t own, auto reduce) const {
    own = reduce(own);
    if (lane_index() == 0) shared_.parts[warp_index()] = own;
    __syncthreads();
    return reduce(lane_index() < kWarps ? shared_.parts[lane_index()] : 0);
  }

  Shared& shared_;
  Row<kDim> rows_[kRows];
  std::uint32_t kept_;
  float weight_;
  float typical_;  // Of the rows' peaks.
};

template <int kDim>
KEEL_DEVICE void gather_statistics(const Params& p) {
  enum Tensor { kQueries, kKeys, kValues };
  enum Job { kScores, kOutput, kAxis };
  __shared__ typename Sample<kDim>::Shared shared;
  __shared__ Moments moments[3][kDim];
  ptx::release_next_launch();
  const std::uint32_t index = blockIdx.x % p.group_heads, job = blockIdx.x / p.group_heads;
  const Head head(p, index);
  const int dim = static_cast<int>(p.shape.dim);

  float reach = 0;
  const int first = job == kOutput ? kValues : kQueries;
#pragma unroll 1
  for (int tensor = first; tensor <= (job == kScores ? kKeys : first); ++tensor) {
    const View& view = tensor == kQueries ? p.q : (tensor == kKeys ? p.k : p.v);
    Sample<kDim> sample(shared, view, dim, [&](int i) -> const std::byte* {
      if (tensor == kQueries) return head.sampled_query(p, i, sample_size(kDim));
      const std::int64_t key = sampled_row(i, sample_size(kDim), p.shape.keys);
      return key_bias(p, head, key) > kNegligibleBias ? head.row(p, view, key) : nullptr;
    });
    const Moments own = sample.moments();
    if (threadIdx.x < kDim) moments[tensor][threadIdx.x] = own;
    if (job == kAxis) reach = sample.find_axis(own);
  }
  __syncthreads();
  if (threadIdx.x >= kDim) return;

  const auto average = [&](auto of_channel) {
    float sum = 0;
    KEEL_UNROLLED for (int c = 0; c < kDim; c += 32) sum += of_channel(c + lane_index());
    return warp_sum(sum) / static_cast<float>(dim);
  };
  const int channel = static_cast<int>(threadIdx.x);
  float* out = Format{kDim, false}.statistics(p, index);
  if (job == kScores) write_score_factors(p, moments[kQueries], moments[kKeys], average, out, channel);
  if (job == kOutput) write_value_factors(p, moments[kValues], average, out, channel);
  if (job == kAxis) write_axis(p, moments[kQueries], shared.result, reach, average, out, channel);
}

}  // namespace keel::pack
