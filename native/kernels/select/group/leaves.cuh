// What is measured of the leaves of one tile or block, once its rows are in order.
#pragma once

#include "kernels/select/group/held.cuh"

namespace keel::sparse {

// For a warp whose lanes have kOwnRows of the unit each, 32 apart.
template <int kOwnRows>
class Leaves {
  static constexpr int kLeaf = 32 * kOwnRows / kLeaves;

 public:
  struct Shared {
    Codes means[kLeaves];
    std::uint8_t weights[32 * kOwnRows];  // In its leaf's mean. See `RowOperand::weight_index`.
  };

  KEEL_DEVICE Leaves(const Params& p, const RowList& list, int unit, Shared& shared)
      : p_(p), list_(list), unit_(unit), size_(list.rows - unit * 32 * kOwnRows), shared_(shared) {}

  // `rows` are this lane's numbers in the list, and `row_of(position)` is where a row's features are held.
  KEEL_DEVICE void measure(const std::uint32_t (&rows)[kOwnRows], HeldRows features, auto row_of) const {
    const bool of_keys = kLeaf == kRunKeys && list_.side == kKeySide;
    float weights[kOwnRows];
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) weights[i] =
        there(i) && position(i) % (kLeaf / kAveragedRows) == 0;
    if (of_keys) weigh_keys(rows, weights);
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      shared_.weights[RowOperand::weight_index(position(i))] = ptx::push_bytes<true>(kLargestCode * weights[i], 0, 0);
    }
    int squares[kOwnRows];
    find_means(features, row_of);
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      const Codes row = features.at(row_of(position(i)));
      squares[i] = square_distance(row, row.dot(row), shared_.means[position(i) / kLeaf]);
    }
    of_keys ? measure_runs(weights, squares) : score_outliers(squares);
  }

  // After `measure`. The sketches are held in order.
  KEEL_DEVICE void choose_witnesses(const std::uint32_t (&rows)[kOwnRows], HeldRows sketches) const {
    find_means(sketches, [](int index) { return index; });
    int norms[kOwnRows], ranks[kOwnRows];  // A rank is a row's square distance, above its position.
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      const Codes row = sketches.from(32 * i).at(lane_index());
      norms[i] = row.dot(row);
      ranks[i] = there(i) ? square_distance(row, norms[i], shared_.means[position(i) / kLeaf]) * 256 + position(i) : -1;
    }
#pragma unroll 1
    for (int which = 0;; ++which) {
      int own = -1;
      std::uint32_t row = 0;
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
        row = ranks[i] > own ? rows[i] : row;
        own = max(own, ranks[i]);
      }
      const int farthest = reduce_max(own);
      if (own == farthest) list_.witnesses(p_, unit_)[which] = row;
      if (which + 1 == kLeaves) return;
      const Codes chosen = sketches.at(farthest & 255);
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
        ranks[i] = min(ranks[i],
                       square_distance(sketches.from(32 * i).at(lane_index()), norms[i], chosen) * 256 + position(i));
      }
    }
  }

 private:
  KEEL_DEVICE static int position(int i) { return 32 * i + lane_index(); }
  KEEL_DEVICE bool there(int i) const { return position(i) < size_; }

  KEEL_DEVICE static int square_distance(const Codes& row, int norm, const Codes& from) {
    return norm - 2 * row.dot(from) + from.dot(from);
  }

  // As in their summary, with 1 for each run's heaviest.
  KEEL_DEVICE void weigh_keys(const std::uint32_t (&rows)[kOwnRows], float (&weights)[kOwnRows]) const {
    const float* logits = p_.sparse.mean_query_logits + list_.local_head * p_.shape.keys;
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) weights[i] = there(i) ? logits[rows[i]] : -kInfinity;
    KEEL_UNROLLED for (float& weight : weights) weight = ptx::exp2(weight - fmaxf(warp_max(weight), kLowestLogit));
  }

  // The nth quad makes the nth leaf's.
  KEEL_DEVICE void find_means(HeldRows held, auto row_of) const {
    __syncwarp();
    RowSums sums;
    KEEL_UNROLLED for (int first = 0; first < 32 * kOwnRows; first += 32) {
      const auto weights = [&](int from) {
        return from / kLeaf == quad_index()
                   ? reinterpret_cast<const std::uint32_t*>(shared_.weights + from)[quad_lane()]
                   : 0;
      };
      sums.add({held, first, row_of}, {weights(first), 0, weights(first + 16), 0});
    }
    float mean[8];
    std::uint32_t words[2];
    sums.mean(mean, words);
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      if (quad_index() < kLeaves)
        reinterpret_cast<std::uint32_t*>(shared_.means[quad_index()].halves + half)[quad_lane()] = words[half];
    }
    __syncwarp();
  }

  // The variance of a logit among each run's keys.
  KEEL_DEVICE void measure_runs(const float (&weights)[kOwnRows], const int (&squares)[kOwnRows]) const {
    float sums[2 * kRunsPerTile];
    KEEL_UNROLLED for (int run = 0; run < kRunsPerTile; ++run) {
      sums[2 * run] = weights[run] * static_cast<float>(squares[run]);
      sums[2 * run + 1] = weights[run];
    }
    fold_quads<2 * kRunsPerTile>(sums);
    const float sum = quad_sum(sums[0]);
    const float variance = __fdividef(sum, __shfl_xor_sync(ptx::kWholeWarp, sum, 4));
    if (lane_index() % 8 != 0) return;
    p_.sparse.variances[list_.local_head * runs_of(p_) + unit_ * kRunsPerTile + lane_index() / 8] =
        Projection(p_, list_.local_head).logit_variance(variance);
  }

  KEEL_DEVICE void score_outliers(const int (&squares)[kOwnRows]) const {
    float* scores = outlier_scores_of(p_, list_, unit_);
    const bool exact = unit_ * 32 * kOwnRows < list_.fixed;
    float total = 0;
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      total += scores[position(i)] = exact || !there(i) ? 0 : outlier_score(static_cast<float>(squares[i]));
    }
    total = warp_sum(total);
    if (lane_index() == 0) scores[32 * kOwnRows] = total;
  }

  const Params& p_;
  const RowList& list_;
  int unit_;
  int size_;  // Or more, if the unit is whole.
  Shared& shared_;
};

}  // namespace keel::sparse
