// The last levels of halving, within one tile or block, and what is then measured of its leaves.
#pragma once

#include "kernels/select/group/halve.cuh"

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
    std::uint32_t rows[kOwnRows];
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) rows[i] = order[min(32 * i + lane_index(), size_ - 1)];
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      if (32 * i >= list_.unit()) break;
      order_[32 * i + lane_index()] = 32 * i + lane_index();
      ptx::prefetch_to_l2(p_.sparse.sketches + list_.offset + rows[i]);
    }
    hold(p_.sparse.features, rows);

#pragma unroll 1
    for (int node_index = 1; node_index < kLeaves; ++node_index) {
      Node node = list_.node_in_unit(index_, 31 - __clz(node_index), node_index);
      node.first -= first_;
      if (node.left > 0) Halving<false>({features_, order_, spare_}, node).split();
      __syncwarp();
    }

    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      if (32 * i < size_) spare_[32 * i + lane_index()] = rows[i];
    }
    __syncwarp();
    for (int i = lane_index(); i < size_; i += 32) order[i] = spare_[order_[i]];
    list_.side == kKeySide ? measure_runs() : score_outliers();
    __syncwarp();
    hold(p_.sparse.sketches, rows);
    choose_witnesses();
  }

 private:
  static constexpr int kOwnRows = kLargestUnit / 32;  // At most. A lane's are 32 apart.

  // Of each key in its summary, out of 127 for its run's heaviest.
  KEEL_DEVICE static std::uint8_t* weights() {
    __shared__ std::uint8_t by_position[kTileKeys];
    return by_position;
  }

  KEEL_DEVICE void hold(const Features* by_row, const std::uint32_t (&rows)[kOwnRows]) const {
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      if (32 * i < list_.unit()) features_[32 * i + lane_index()] = by_row[list_.offset + rows[i]];
    }
    __syncwarp();
  }

  // A quad has a row, and a lane 8 of its features.
  KEEL_DEVICE void load(float (&x)[8], int position) const {
    const uint2 codes = reinterpret_cast<const uint2*>(features_ + order_[position])[quad_lane()];
    KEEL_UNROLLED for (int j = 0; j < 8; ++j) x[j] =
        static_cast<std::int8_t>((j < 4 ? codes.x : codes.y) >> (j % 4 * 8U));
  }

  // The variance of a logit among each run's keys, weighted as the mean query weighs them.
  KEEL_DEVICE void measure_runs() const {
    const float* by_row = p_.sparse.mean_query_logits + list_.local_head * p_.shape.keys;
    float logits[kRunsPerTile];
    KEEL_UNROLLED for (int run = 0; run < kRunsPerTile; ++run) {
      const int position = run * kRunKeys + lane_index();
      logits[run] = position < size_ ? by_row[spare_[order_[position]]] : -kInfinity;
    }
    KEEL_UNROLLED for (int run = 0; run < kRunsPerTile; ++run) {
      float weight = ptx::exp2(logits[run] - fmaxf(warp_max(logits[run]), kLowestLogit));
      weights()[run * kRunKeys + lane_index()] = ptx::pack_bytes<true>(kLargestCode * weight, 0, 0, 0);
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
      const float variance = Projection(p_, list_.local_head).logit_variance(warp_sum(square - mean[0] * mean[0]));
      if (lane_index() == 0)
        p_.sparse.variances[list_.local_head * runs_of(p_) + index_ * kRunsPerTile + run] = variance;
    }
  }

  KEEL_DEVICE static int square_distance(const Features& a, const Features& b) {
    int squares = 0, products = 0;
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      const int4 x = reinterpret_cast<const int4*>(&a)[half], y = reinterpret_cast<const int4*>(&b)[half];
      const int xs[4] = {x.x, x.y, x.z, x.w}, ys[4] = {y.x, y.y, y.z, y.w};
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        squares = __dp4a(xs[i], xs[i], __dp4a(ys[i], ys[i], squares));
        products = __dp4a(xs[i], ys[i], products);
      }
    }
    return squares - 2 * products;
  }

  // Of this lane's rows from their leaves' means, or -1 past the end. Eight lanes make a mean, each 4 of its codes.
  KEEL_DEVICE void square_distances(int (&squares)[kOwnRows]) const {
    __shared__ Features means[kLeaves];
    const bool of_keys = list_.side == kKeySide;
    const int leaf = lane_index() / 8;
    int sums[4] = {}, total = 0;
#pragma unroll 4
    for (int i = 0; i < (of_keys ? kRunKeys : kAveragedRows); ++i) {
      const int position =
          of_keys ? leaf * kRunKeys + i : averaged_position(list_, index_ * kLeaves + leaf, i) - first_;
      const int word = reinterpret_cast<const int*>(features_ + order_[position])[lane_index() % 8];
      const int weight = of_keys ? weights()[position] : 1;
      KEEL_UNROLLED for (int j = 0; j < 4; ++j) sums[j] = __dp4a(word, weight << (8 * j), sums[j]);
      total += weight;
    }
    const auto mean = [&](int j) { return __fdividef(static_cast<float>(sums[j]), static_cast<float>(max(total, 1))); };
    reinterpret_cast<std::uint32_t*>(means)[lane_index()] = ptx::pack_bytes<true>(mean(0), mean(1), mean(2), mean(3));
    __syncwarp();
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      const int position = 32 * i + lane_index();
      squares[i] = position < size_ ? square_distance(features_[order_[position]], means[position / list_.leaf]) : -1;
    }
  }

  KEEL_DEVICE void score_outliers() const {
    int squares[kOwnRows];
    square_distances(squares);
    float* outlier_scores = outlier_scores_of(p_, list_, index_);
    float total = 0;
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      if (squares[i] < 0) continue;
      total += outlier_scores[32 * i + lane_index()] =
          first_ < list_.fixed ? 0 : outlier_score(static_cast<float>(squares[i]));
    }
    total = warp_sum(total);
    if (lane_index() == 0) outlier_scores[p_.block_rows] = total;
  }

  KEEL_DEVICE void choose_witnesses() const {
    int squares[kOwnRows];
    square_distances(squares);
#pragma unroll 1
    for (int which = 0;; ++which) {
      int farthest = -1;
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) farthest =
          max(farthest, squares[i] * 256 + 32 * i + lane_index());
      const std::uint32_t chosen = order_[reduce_max(farthest) % 256];
      if (lane_index() == 0) list_.witnesses(p_, index_)[which] = spare_[chosen];
      if (which + 1 == kLeaves) return;
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
        if (squares[i] >= 0)
          squares[i] = min(squares[i], square_distance(features_[order_[32 * i + lane_index()]], features_[chosen]));
      }
    }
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
