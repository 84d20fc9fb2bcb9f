// What a sparse call makes of its keys besides their tiles: decisions that the kernels and the CPU reference share.
//
// A summary stands in for a run of keys. The first-order term mends what all summaries miss alike: that within a run
// keys and values vary together. Witnesses are the keys of a tile that are least like its summaries, and show ranking
// what those average away. Each is packed as more keys, in tiles that follow the head's own.
#pragma once

#include "kernels/select/group/grouping.h"

namespace keel::sparse {

KEEL_HOST_DEVICE int summary_tiles(const Params& p) { return ceil_div(p.tiles, kTileKeys / kRunsPerTile); }
KEEL_HOST_DEVICE int term_tile(const Params& p) { return p.tiles; }
KEEL_HOST_DEVICE int first_summary_tile(const Params& p) { return p.tiles + 1; }
KEEL_HOST_DEVICE int first_witness_tile(const Params& p) { return first_summary_tile(p) + summary_tiles(p); }

// What one head's added tiles are packed from: their keys in order, the summaries' values, and the keys' biases.
class AddedRows {
 public:
  KEEL_HOST_DEVICE static int keys(const Params& p) { return (1 + 2 * summary_tiles(p)) * kTileKeys; }
  KEEL_HOST_DEVICE static int size(const Params& p) { return rows(p) * p.padded_dim + keys(p); }

  KEEL_HOST_DEVICE AddedRows(const Params& p, std::int64_t head)
      : p_(p), start_(p.sparse.added_rows + head * size(p)) {}

  // The term's keys are the first. These number the others.
  KEEL_HOST_DEVICE static int summary(int run) { return kTileKeys + run; }
  KEEL_HOST_DEVICE int witness(int run) const { return summary(run) + summary_tiles(p_) * kTileKeys; }

  KEEL_HOST_DEVICE float* key(int index) const { return start_ + std::int64_t{index} * p_.padded_dim; }
  KEEL_HOST_DEVICE float* value(int index) const { return key(index + keys(p_) - kTileKeys); }  // Of a summary.
  KEEL_HOST_DEVICE float* bias(int index) const { return key(rows(p_)) + index; }

  // For each `i` under kTileKeys.
  KEEL_HOST_DEVICE void hide_padding(int i) const {
    if (i >= p_.padded_dim) *bias(i) = -kInfinity;
    const int run = p_.tiles * kRunsPerTile + i;
    if (run < summary_tiles(p_) * kTileKeys) *bias(summary(run)) = *bias(witness(run)) = -kInfinity;
  }

 private:
  KEEL_HOST_DEVICE static int rows(const Params& p) { return keys(p) + summary_tiles(p) * kTileKeys; }

  const Params& p_;
  float* start_;
};

// Writes a run's bias and risk. Under the mean query its keys have the mass `total * 2^top`, and their mean key has the
// logit `dot`. `spread` is the mean square distance of its values from the head's mean, in units of a channel's RMS.
KEEL_HOST_DEVICE void finish_summary(const Params& p, std::uint32_t head, int run, float top, float total, float dot,
                                     float spread) {
  const float variance = p.sparse.variances[head * runs_of(p) + run];
  // Other queries' logits vary within the run, and the exponential is convex, so they find more mass than its mean
  // key's.
  *AddedRows(p, head).bias(AddedRows::summary(run)) = (top + log2f(total) - dot + log2f(1 + variance / 2)) * kLn2;
  // The error that the summary makes, for each unit of its mass. What the term leaves of it is of second order.
  const float risk = fminf(variance, 4) * sqrtf(spread / static_cast<float>(p.padded_dim));
  p.sparse.risks[head * runs_of(p) + run] = total == 0 ? 0 : fmaxf(risk, 1e-20F);
}

// The term is the covariance of key with value within runs, from a sample of the keys that may be summarised.
constexpr int kMomentKeys = 4096;
constexpr int kMomentParts = 8;
constexpr int kTermThreads = 256;

// The position of the `index`th, or one past the keys. Eight at a time are of one run.
KEEL_HOST_DEVICE int moment_position(const RowList& list, int index) {
  const std::int64_t eight = sampled_row(index / 8, kMomentKeys / 8, ceil_div(list.rows - list.fixed, 8));
  return list.fixed + static_cast<int>(eight) * 8 + index % 8;
}

// A key's share of its run's summary, and less in a run whose logits vary much. `logit` is the mean query's for the
// key, less that for the summary's.
KEEL_HOST_DEVICE float moment_weight(float logit, float summary_bias) {
  return fminf(exp2f(logit - summary_bias * kLog2E), 1);
}

// The weighted sums over one part of the sample.
struct Moment {
  float* products;  // [the value's channel][the key's]
  float* weight;

  KEEL_HOST_DEVICE static constexpr int size(int dim) { return dim * dim + 4; }
  KEEL_HOST_DEVICE Moment(const Params& p, std::int64_t head, int part)
      : products(p.sparse.moments + (head * kMomentParts + part) * size(p.padded_dim)),
        weight(products + std::int64_t{p.padded_dim} * p.padded_dim) {}
};

// The term's `key`th logit is for this channel of the output, so that it lands in the lane that has that channel's sum.
KEEL_HOST_DEVICE constexpr int term_channel(int key) {
  return key / 32 * 32 + key % 8 / 2 * 8 + key % 32 / 8 * 2 + key % 2;
}

}  // namespace keel::sparse
