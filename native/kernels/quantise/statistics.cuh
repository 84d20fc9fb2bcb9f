// Per-channel centring, balancing and scales for each slot, from a sample of its rows.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/layout.h"

namespace keel::quantise {

// One block's sample of Q, K or V. A warp holds whole rows, a lane every 32nd channel.
template <int kDim>
class Sample {
 public:
  static constexpr int kWarps = kStatisticsThreads / 32;
  static constexpr int kRows = sample_size(kDim) / kWarps;
  static constexpr int kChannels = kDim / 32;

  struct Shared {
    float sums[kWarps][kDim];
    float result[kDim];
    std::uint32_t levels[kWarps];
  };

  float typical;  // Of the rows' peaks.

  // `locate(index)` gives a sampled row, or null. Rows that are zero, not finite or outliers are left out.
  template <class Locate>
  KEEL_DEVICE Sample(Shared& shared, const View& view, int dim, Locate locate) : shared_(shared) {
    const auto own =
        reinterpret_cast<std::uint64_t>(lane_index() < kRows ? locate(warp_index() * kRows + lane_index()) : nullptr);
    std::int64_t offsets[kChannels];
    KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) offsets[c] = channel(c) * view.column_stride;
    with_element(view.dtype, [&](auto element) {
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
        const auto* row = reinterpret_cast<const std::byte*>(__shfl_sync(ptx::kWholeWarp, own, r));
        KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) {
          x_[r][c] = row && channel(c) < dim ? element.load(row + offsets[c]) : 0;
        }
      }
    });

    float peak = 0;  // Of the row with this lane's index.
    KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
      std::uint32_t bits = 0;
      KEEL_UNROLLED for (const float x : x_[r]) bits = max(bits, __float_as_uint(x) & 0x7FFFFFFFU);
      bits = __reduce_max_sync(ptx::kWholeWarp, bits);
      if (r == lane_index()) peak = __uint_as_float(bits);
    }
    const bool usable = peak > 0 && is_finite(peak);
    const std::uint32_t levels = block_sum(shared.levels, usable ? Spread::level(peak) : 0);
    const Spread spread{.typical = Spread::mean_of_levels(levels, __syncthreads_count(usable))};
    typical = spread.typical;
    const bool keep = usable && !spread.outlier(peak);
    kept_ = __ballot_sync(ptx::kWholeWarp, keep);
    share_ = 1.F / static_cast<float>(max(__syncthreads_count(keep), 1));
  }

  // The mean over rows of `term(element, channel)`. Thread c gets channel c's, and all are left in `Shared::result`.
  template <class Term>
  KEEL_DEVICE float mean(Term term) const {
    KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) {
      float sum = 0;
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) sum +=
          (kept_ >> r & 1U) != 0 ? term(x_[r][c], channel(c)) * share_ : 0;
      shared_.sums[warp_index()][channel(c)] = sum;
    }
    __syncthreads();
    float total = 0;
    if (threadIdx.x < kDim) {
      KEEL_UNROLLED for (int warp = 0; warp < kWarps; ++warp) total += shared_.sums[warp][threadIdx.x];
      shared_.result[threadIdx.x] = total;
    }
    __syncthreads();
    return total;
  }

  // The average over channels of the square root of the last `mean`.
  [[nodiscard]] KEEL_DEVICE float average_root(int dim) const {
    float sum = 0;
    KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) sum += sqrtf(shared_.result[channel(c)]);
    KEEL_UNROLLED for (int span = 1; span < 32; span *= 2) sum += __shfl_xor_sync(ptx::kWholeWarp, sum, span);
    return sum / static_cast<float>(dim);
  }

 private:
  KEEL_DEVICE static int channel(int c) { return c * 32 + lane_index(); }

  KEEL_DEVICE static std::uint32_t block_sum(std::uint32_t (&warps)[kWarps], std::uint32_t own) {
    own = __reduce_add_sync(ptx::kWholeWarp, own);
    if (lane_index() == 0) warps[warp_index()] = own;
    __syncthreads();
    return __reduce_add_sync(ptx::kWholeWarp, lane_index() < kWarps ? warps[lane_index()] : 0);
  }

  Shared& shared_;
  float x_[kRows][kChannels];
  std::uint32_t kept_;
  float share_;
};

template <int kDim>
KEEL_DEVICE void gather_statistics(const Params& p) {
  enum Tensor { kQueries, kKeys, kValues };
  __shared__ typename Sample<kDim>::Shared shared;
  const std::uint32_t index = blockIdx.x / kStatisticsBlocks;
  const std::uint32_t tensor = blockIdx.x % kStatisticsBlocks;
  const Slot slot(p, index);
  const View& view = tensor == kQueries ? p.q : (tensor == kKeys ? p.k : p.v);
  const int dim = static_cast<int>(p.shape.dim);

  const Sample<kDim> sample(shared, view, dim, [&](int i) -> const std::byte* {
    if (tensor == kQueries) return sampled_query(p, slot, i, sample_size(kDim));
    const std::int64_t key = sampled_row(i, sample_size(kDim), p.shape.keys);
    return key_bias(p, slot.batch, slot.kv_head, key) > kNegligibleBias ? view.row(slot.batch, slot.kv_head, key)
                                                                        : nullptr;
  });
  const float mean = sample.mean([&](float x, int) { return tensor == kKeys ? x : 0; });
  const float shrink = factor_for(sample.typical, 1);  // Squares must not overflow.
  const float square = sample.mean([&](float x, int c) {
    const float distance = (x - shared.result[c]) * shrink;
    return distance * distance;
  });
  const float size = floored(sqrtf(square) * sample.typical, sample.average_root(dim) * sample.typical);

  const int channel = static_cast<int>(threadIdx.x);
  if (channel >= kDim) return;
  float* out = Format{kDim, false}.statistics(p, index) + channel;
  if (tensor == kValues) {
    out[kValueScale * kDim] = size;
    out[kValueFactor * kDim] = 1 / size;
  } else {
    out[(tensor == kKeys ? kKeyRoot : kQueryRoot) * kDim] = sqrtf(size);
    out[(tensor == kKeys ? kKeyFactor : kQueryFactor) * kDim] = rotation_sign(channel) / sqrtf(size);
    if (tensor == kKeys) out[kKeyMean * kDim] = mean;
  }
}

}  // namespace keel::quantise
