// The last levels of halving, within one tile or block, and what is then measured of its leaves.
#pragma once

#include "kernels/sparse/halve.cuh"

namespace keel::sparse {

// A block of one warp takes a unit, and holds it in shared memory. Its rows are numbered from 0 there.
class Unit {
 public:
  KEEL_DEVICE Unit(const Params& p, const RowList& list, int index)
      : p_(p), list_(list), index_(index), first_(index * list.unit()), size_(min(list.unit(), list.rows - first_)) {
    extern __shared__ __align__(128) std::byte shared[];
    features_ = reinterpret_cast<Features*>(shared + kUnitSampleBytes);
    order_ = reinterpret_cast<std::uint32_t*>(features_ + list.unit());
    spare_ = order_ + list.unit();
  }

  KEEL_DEVICE void run() {
    if (size_ <= 0) return;
    std::uint32_t* order = list_.order(p_) + first_;
    std::uint32_t rows[kLargestUnit / 32];
    KEEL_UNROLLED for (int i = 0; i < kLargestUnit / 32; ++i) rows[i] = order[min(32 * i + lane_index(), size_ - 1)];
    KEEL_UNROLLED for (int i = 0; i < kLargestUnit / 32; ++i) {
      if (32 * i >= list_.unit()) break;
      features_[32 * i + lane_index()] = p_.sparse.features[list_.offset + rows[i]];
      order_[32 * i + lane_index()] = 32 * i + lane_index();
    }
    __syncwarp();

#pragma unroll 1
    for (int node_index = 1; node_index < 1 << list_.unit_shift; ++node_index) {
      Node node = list_.node_in_unit(index_, 31 - __clz(node_index), node_index);
      node.first -= first_;
      if (node.left > 0) Halving<false>({features_, order_, spare_}, node).split();
      __syncwarp();
    }

    KEEL_UNROLLED for (int i = 0; i < kLargestUnit / 32; ++i) {
      if (32 * i < size_) spare_[32 * i + lane_index()] = rows[i];
    }
    __syncwarp();
    for (int i = lane_index(); i < size_; i += 32) order[i] = spare_[order_[i]];
    list_.side == kKeySide ? measure_runs() : measure_oddities();
  }

 private:
  // A quad has a row, and a lane 8 of its features.
  KEEL_DEVICE void load(float (&x)[8], int position) const {
    const uint2 codes = reinterpret_cast<const uint2*>(features_ + order_[position])[quad_lane()];
    KEEL_UNROLLED for (int j = 0; j < 8; ++j) x[j] =
        static_cast<std::int8_t>((j < 4 ? codes.x : codes.y) >> (j % 4 * 8U));
  }

  // The variance of a logit among each run's keys, weighted as the mean query weighs them.
  KEEL_DEVICE void measure_runs() const {
    const float* by_row = p_.sparse.mean_query_logits + list_.slot * p_.shape.keys;
    float logits[kRunsPerTile];
    KEEL_UNROLLED for (int run = 0; run < kRunsPerTile; ++run) {
      const int position = run * kRunKeys + lane_index();
      logits[run] = position < size_ ? by_row[spare_[order_[position]]] : -kInfinity;
    }
    KEEL_UNROLLED for (int run = 0; run < kRunsPerTile; ++run) {
      float weight = ptx::exp2(logits[run] - fmaxf(warp_max(logits[run]), kLowestLogit));
      weight = __fdividef(weight, warp_sum(weight));
      float mean[8] = {}, square = 0;
      KEEL_UNROLLED for (int first = 0; first < kRunKeys; first += 8) {
        float x[8];
        load(x, run * kRunKeys + first + quad_index());
        const float own = __shfl_sync(ptx::kWholeWarp, weight, first + quad_index());
        KEEL_UNROLLED for (int j = 0; j < 8; ++j) {
          mean[j] = fmaf(own, x[j], mean[j]);
          square = fmaf(own * x[j], x[j], square);
        }
      }
      fold_quads<8>(mean);
      const float variance = Projection(p_, list_.slot).logit_variance(warp_sum(square - mean[0] * mean[0]));
      if (lane_index() == 0) p_.sparse.variances[list_.slot * runs_of(p_) + index_ * kRunsPerTile + run] = variance;
    }
  }

  // How unlike the others of its leaf each query is. Four lanes take a leaf, and each 8 of its features.
  KEEL_DEVICE void measure_oddities() const {
    static_assert(kMeansPerBlock == 8);
    const int first = quad_index() * list_.leaf;
    const int count = min(list_.leaf, size_ - first);
    float mean[8] = {}, x[8];
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      load(x, first + i);
      KEEL_UNROLLED for (int j = 0; j < 8; ++j) mean[j] += x[j];
    }
    KEEL_UNROLLED for (float& sum : mean) sum = __fdividef(sum, static_cast<float>(max(count, 1)));

    float* oddities = oddities_of(p_, list_, index_);
    float total = 0;
#pragma unroll 1
    for (int base = 0; base < list_.leaf; base += 4) {
      float squares[4] = {};
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        load(x, first + base + i);
        KEEL_UNROLLED for (int j = 0; j < 8; ++j) squares[i] = fmaf(x[j] - mean[j], x[j] - mean[j], squares[i]);
      }
      fold<2, 2>(squares);
      fold<1, 1>(squares);
      if (base + quad_lane() >= count) continue;
      const float oddity = first_ < list_.fixed ? 0 : oddity_of(squares[0]);
      oddities[first + base + quad_lane()] = oddity;
      total += oddity;
    }
    total = warp_sum(total);
    if (lane_index() == 0) oddities[p_.block_rows] = total;
  }

  const Params& p_;
  const RowList& list_;
  int index_;
  int first_;
  int size_;
  Features* features_;
  std::uint32_t* order_;
  std::uint32_t* spare_;  // For halving, and then each row's number in its list.
};

KEEL_DEVICE void halve_unit(const Params& p) {
  const std::uint32_t units = gridDim.x / RowList::count(p);
  const RowList list(p, blockIdx.x / units);
  Unit(p, list, static_cast<int>(blockIdx.x % units)).run();
}

}  // namespace keel::sparse
