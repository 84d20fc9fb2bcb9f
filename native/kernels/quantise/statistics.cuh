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

  // `locate(index)` gives a sampled row, or null. Rows that are zero, not finite or outliers are left out.
  template <class Locate>
  KEEL_DEVICE Sample(Shared& shared, const View& view, int dim, Locate locate) : shared_(shared) {
    const auto own =
        reinterpret_cast<std::uint64_t>(lane_index() < kRows ? locate(warp_index() * kRows + lane_index()) : nullptr);
    with_element(view.dtype, [&](auto element) {
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
        const auto* row = reinterpret_cast<const std::byte*>(__shfl_sync(ptx::kWholeWarp, own, r));
        KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) {
          x_[r][c] = row && channel(c) < dim ? element.load(row + channel(c) * view.column_stride) : 0;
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

  // The average over channels of the last `mean`.
  [[nodiscard]] KEEL_DEVICE float average(int dim) const {
    float sum = 0;
    KEEL_UNROLLED for (int c = 0; c < kChannels; ++c) sum += shared_.result[channel(c)] / static_cast<float>(dim);
    KEEL_UNROLLED for (int span = 1; span < 32; span *= 2) sum += __shfl_xor_sync(ptx::kWholeWarp, sum, span);
    return sum;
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

// Two blocks for each slot: one for Q and K, one for V.
template <int kDim>
KEEL_DEVICE void gather_statistics(const Params& p) {
  __shared__ typename Sample<kDim>::Shared shared;
  constexpr int kCount = sample_size(kDim);
  const Slot slot(p, blockIdx.x / 2);
  const int dim = static_cast<int>(p.shape.dim);
  const int channel = static_cast<int>(threadIdx.x);
  const auto write = [&](Statistic which, float value) {
    if (channel < kDim) Format{kDim, false}.statistics(p, blockIdx.x / 2)[which * kDim + channel] = value;
  };
  const auto keys_of = [&](const View& view) {
    return [&](int index) -> const std::byte* {
      const std::int64_t key = sampled_row(index, kCount, p.shape.keys);
      return key_bias(p, slot.batch, slot.kv_head, key) > kNegligibleBias ? view.row(slot.batch, slot.kv_head, key)
                                                                          : nullptr;
    };
  };
  const auto magnitude = [](float x, int) { return fabsf(x); };

  if (blockIdx.x % 2 == 1) {
    const Sample<kDim> values(shared, p.v, dim, keys_of(p.v));
    const float size = values.mean(magnitude);
    const float scale = floored(size, values.average(dim));
    write(kValueScale, scale);
    write(kValueFactor, 1 / scale);
    return;
  }
  const Sample<kDim> keys(shared, p.k, dim, keys_of(p.k));
  write(kKeyMean, keys.mean([](float x, int) { return x; }));
  const float key_size = keys.mean([&](float x, int c) { return fabsf(x - shared.result[c]); });
  const float key_root = sqrtf(floored(key_size, keys.average(dim)));

  const Sample<kDim> queries(shared, p.q, dim, [&](int index) { return sampled_query(p, slot, index, kCount); });
  const float query_size = queries.mean(magnitude);
  const float query_root = sqrtf(floored(query_size, queries.average(dim)));
  write(kKeyFactor, rotation_sign(channel) * query_root / key_root);
  write(kQueryFactor, rotation_sign(channel) * key_root / query_root);
}

}  // namespace keel::quantise
