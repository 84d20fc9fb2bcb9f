// The summary that stands in for each run of keys in a sparse call.
#pragma once

#include "kernels/pack/summaries.h"
#include "kernels/row.cuh"

namespace keel::sparse {

// Gives pack::TilePacker the keys in grouped order, and sums up each run of them while they are in its registers.
// The weights are the softmax of the mean query within the run. Each of a run's two warps makes half of the sums.
template <int kDim>
class Summariser {
 public:
  static constexpr int kStaged = kValueWeight + 1;
  using Staged = float[kStaged][kDim];

  KEEL_DEVICE Summariser(const Params& p, std::uint32_t head, std::uint32_t tile)
      : p_(p), order_(p.sparse.orders + head * ordered_rows(p)) {
    ptx::prefetch_to_l1(p.sparse.variances + head * runs_of(p) + tile * kRunsPerTile);
    // For a block to come.
    const std::int64_t later = (tile + 4 * p.sparse.wave_blocks / p.group_heads) * kTileKeys + threadIdx.x * 32;
    if (threadIdx.x < kRunsPerTile && later < p.shape.keys) ptx::prefetch_to_l2(order_ + later);
  }

  KEEL_DEVICE std::uint32_t row(std::uint32_t position) const {
    return position < p_.shape.keys ? order_[position] : position;
  }

  // `dots` are the keys' products with the mean query, and `biases` the mask's.
  KEEL_DEVICE void see_keys(Row<kDim> (&balanced)[2], const float (&dots)[2], const float (&biases)[2]) {
    const float top = fmaxf(warp_max(fmaxf(dots[0] + biases[0], dots[1] + biases[1]), 4), kLowestLogit);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) weights_[r] = ptx::exp2(dots[r] + biases[r] - top);
    const float total = warp_sum(weights_[0] + weights_[1], 4);
    const float dot = warp_sum(weights_[0] * dots[0] + weights_[1] * dots[1], 4);
    Half& half = halves()[warp_index()];
    if (lane_index() == 0) {
      half.top = top;
      half.total = total;
      half.dot = dot;
    }
    add_up(balanced, half.key);
  }

  KEEL_DEVICE void see_values(Row<kDim> (&scaled)[2], const Staged& statistics) {
    float squares[2] = {};
    KEEL_UNROLLED for (int i = 0; i < Row<kDim>::kSize; i += 4) {
      const float4 mean = *reinterpret_cast<const float4*>(statistics[kValueMean] + Row<kDim>::channel(i));
      const float4 weight = *reinterpret_cast<const float4*>(statistics[kValueWeight] + Row<kDim>::channel(i));
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        const float* x = scaled[r].x + i;
        const float distances[4] = {fmaf(x[0], weight.x, -mean.x), fmaf(x[1], weight.y, -mean.y),
                                    fmaf(x[2], weight.z, -mean.z), fmaf(x[3], weight.w, -mean.w)};
        KEEL_UNROLLED for (const float distance : distances) squares[r] = fmaf(distance, distance, squares[r]);
      }
    }
    const float spread = warp_sum(squares[0] * weights_[0] + squares[1] * weights_[1]);
    Half& half = halves()[warp_index()];
    if (lane_index() == 0) half.spread = spread;
    add_up(scaled, half.value);
  }

  // The packer has synchronised the block since it showed the values.
  KEEL_DEVICE void finish(std::uint32_t head, std::uint32_t tile, const Staged& statistics) const {
    const AddedRows added(p_, head);
    const int run = static_cast<int>(tile) * kRunsPerTile + warp_index() / 2;
    const Half& a = halves()[warp_index() / 2 * 2];
    const Half& b = (&a)[1];
    const float top = fmaxf(a.top, b.top);
    const float first = ptx::exp2(a.top - top), second = ptx::exp2(b.top - top);
    const float total = a.total * first + b.total * second;
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    const auto mean = [&](float x, float y) { return (x * first + y * second) * inverse; };
    KEEL_UNROLLED for (int c = static_cast<int>(threadIdx.x % 64); c < kDim; c += 64) {
      added.key(added.summary(run))[c] =
          __fdividef(mean(a.key[c], b.key[c]), statistics[kKeyFactor][c]) + statistics[kKeyMean][c];
      added.value(added.summary(run))[c] = mean(a.value[c], b.value[c]) * statistics[kValueScale][c];
    }
    if (threadIdx.x % 64 == 0) finish_summary(p_, head, run, top, total, mean(a.dot, b.dot), mean(a.spread, b.spread));
  }

 private:
  // Weighted sums over a warp's 16 keys.
  struct Half {
    float key[kDim];
    float value[kDim];
    float top;  // The logit whose weight is 1.
    float total;
    float dot;
    float spread;
  };

  KEEL_DEVICE static Half* halves() {
    __shared__ Half all[kTileKeys / 16];
    return all;
  }

  KEEL_DEVICE void add_up(const Row<kDim> (&rows)[2], float* totals) const {
    Row<kDim> sum;
    KEEL_UNROLLED for (int i = 0; i < sum.kSize; ++i) sum.x[i] =
        rows[0].x[i] * weights_[0] + rows[1].x[i] * weights_[1];
    sum.sum_quads_into(totals);
  }

  const Params& p_;
  const std::uint32_t* order_;
  float weights_[2] = {};
};

}  // namespace keel::sparse
