// How a sparse call puts like rows together: decisions that the kernels and the CPU reference share.
//
// Each key, and each query, is projected to a few features whose distances are those between its logits. The rows are
// then ordered by halving them again and again along their main axis, with whole tiles or blocks on each side.
#pragma once

#include "kernels/layout.h"

namespace keel::sparse {

constexpr int kTileKeys = 128;
constexpr int kRunKeys = 32;  // Keys that one summary stands for.
constexpr int kRunsPerTile = kTileKeys / kRunKeys;
constexpr int kLeaves = 4;  // In a tile, where they are the runs, and in a block of queries.
constexpr int kAveragedRows = 8;
constexpr int kLargestUnit = 192;  // Of the rows in a tile or a block.
constexpr int kMostRows = 1 << 21;

constexpr int kFeatures = 32;
constexpr int kCovarianceRows = 512;
constexpr float kLargestSampled = 16;  // A row with an element of more RMS than this is left out of the covariance.
constexpr int kBasisSteps = 3;         // Of subspace iteration, on the keys' side and the queries' in turn.
constexpr float kPivotShift = 2e-3F;   // Of a Gram matrix's diagonal, to outweigh its rounding.
constexpr float kFeatureRange = 6;     // In RMS.

constexpr int kAxisStarts = 16;  // Two-means is run from this many rows, and the widest split wins.
constexpr int kMostAxisWarps = 8;
constexpr int kBins = 256;
constexpr float kBinsPerDeviation = 80;  // A median is within one mean absolute deviation of the mean.

constexpr int kGroupThreads = 256;
constexpr int kProjectRows = 512;  // For each block.
constexpr int kMostHalveThreads = 1024;
constexpr int kSampledRowBytes = 80;  // Features in float16, padded against bank conflicts.

enum Side : std::uint8_t { kKeySide, kQuerySide, kSides };

struct alignas(16) Features {
  std::int8_t codes[kFeatures];
};

// One head's map from centred rows to features.
struct Projection {
  float* start;
  int dim;

  KEEL_HOST_DEVICE static constexpr int size(int dim) { return kSides * dim * kFeatures + 4; }
  KEEL_HOST_DEVICE Projection(const Params& p, std::int64_t head)
      : start(p.sparse.projections + head * size(p.padded_dim)), dim(p.padded_dim) {}

  KEEL_HOST_DEVICE float* matrix(int side) const { return start + std::int64_t{side} * dim * kFeatures; }

  // Of a logit's `total` variance over all keys, the features hold `captured`.
  KEEL_HOST_DEVICE void describe(float captured, float total) const {
    matrix(kSides)[0] = captured * (kFeatureRange * kFeatureRange / (kLargestCode * kLargestCode * kFeatures));
    matrix(kSides)[1] = fmaxf(total - captured, 0);
  }
  // Among keys whose codes have this variance. Grouping does not lessen the part that the features leave out.
  KEEL_HOST_DEVICE float logit_variance(float of_codes) const {
    return fmaxf(of_codes, 0) * matrix(kSides)[0] + matrix(kSides)[1];
  }
};

KEEL_HOST_DEVICE float* covariance_of(const Params& p, std::int64_t head, int side) {
  return p.sparse.covariances + (head * kSides + side) * p.padded_dim * p.padded_dim;
}

// Covariances are those of rows over their channels' RMS, times this, so that a product of two rows is a logit.
KEEL_HOST_DEVICE float balance_of(const Params& p, const float* statistics, int channel) {
  return sqrtf(fabsf(p.scale)) * statistics[kKeyRoot * p.padded_dim + channel] *
         statistics[kQueryRoot * p.padded_dim + channel];
}

// One over a channel's RMS.
KEEL_HOST_DEVICE float inverse_size(const Params& p, const float* statistics, int side, int channel) {
  const float root = statistics[(side == kKeySide ? kKeyRoot : kQueryRoot) * p.padded_dim + channel];
  return 1 / (root * root);
}

KEEL_HOST_DEVICE const float* mean_row(const Params& p, const float* statistics, int side) {
  return statistics + std::int64_t{side == kKeySide ? kKeyMean : kQueryMean} * p.padded_dim;
}

// How much of its mean a side's covariance keeps. With half of the mean query, keys that all queries favour are grouped
// apart from the rest, which saves more than it costs the other directions.
KEEL_HOST_DEVICE float kept_mean(int side) { return side == kKeySide ? 0 : 0.5F; }

KEEL_HOST_DEVICE float random_sign(std::uint32_t row, std::uint32_t column) {
  return rotation_sign(static_cast<int>(row * 4099 + column));
}

// From features whose variances add up to `variance`, and which are then rotated to be alike, to their codes.
KEEL_HOST_DEVICE float feature_factor(float variance) {
  return variance > 1e-30F ? kLargestCode / (kFeatureRange * sqrtf(variance)) : 0;
}

// Features miss a direction that few rows use. So each row also has a sketch, which keeps all distances roughly: its
// balanced channels, times this, summed into kFeatures codes.
KEEL_HOST_DEVICE float sketch_factor(const Params& p, const float* statistics, int side, int channel) {
  const float size =
      statistics[std::int64_t{kQuerySize} * p.padded_dim] * sqrtf(static_cast<float>(p.padded_dim) / kFeatures);
  return statistics[(side == kKeySide ? kKeyFactor : kQueryFactor) * p.padded_dim + channel] *
         factor_for(size, kLargestCode / kFeatureRange);
}

// How many of the first `rows` are exact.
KEEL_HOST_DEVICE int exact_rows(const ExactRows& exact, int rows) {
  int count = 0;
  for (int i = 0; i < exact.count && exact.ranges[i].start < rows; ++i) {
    count += (exact.ranges[i].stop < rows ? exact.ranges[i].stop : rows) - exact.ranges[i].start;
  }
  return count;
}

// Where a row stands before grouping: the exact ones come first.
KEEL_HOST_DEVICE int first_position(const ExactRows& exact, int row, int rows) {
  const int before = exact_rows(exact, row);
  return exact_rows(exact, row + 1) > before ? before : exact_rows(exact, rows) + row - before;
}

KEEL_HOST_DEVICE std::int64_t ordered_rows(const Params& p) { return p.shape.keys + p.shape.queries; }
KEEL_HOST_DEVICE std::int64_t leaves_of(const Params& p) { return (std::int64_t{p.tiles} + p.row_blocks) * kLeaves; }
KEEL_HOST_DEVICE std::int64_t runs_of(const Params& p) { return std::int64_t{p.tiles} * kRunsPerTile; }

// Positions in a list, which are split into two nodes unless they are one leaf.
struct Node {
  int first = 0;
  int size = 0;
  int left = 0;  // Zero for no split.

  // The rows from which the axis is found, and the rounds of two-means. Large nodes are few, and matter most.
  KEEL_HOST_DEVICE static constexpr int sample(int size) {
    if (size < 1024) return size < 64 ? size : 64;
    constexpr int kMost = 512;  // What fits Turing's shared memory.
    return size < 8 * kMost ? size / 8 : kMost;
  }
  KEEL_HOST_DEVICE int rounds() const { return size >= 2048 ? 3 : (size > kLargestUnit ? 2 : 1); }
  KEEL_HOST_DEVICE int sampled(int index) const {
    // In fixed point, since a division would cost more than the row's load.
    const auto step = static_cast<std::uint32_t>(size) * 256 / static_cast<std::uint32_t>(sample(size));
    return first + static_cast<int>(index * step / 256);
  }
};

// A unit's shared memory holds a sample, and then the features and two words for each row.
constexpr int kUnitSampleBytes = Node::sample(kLargestUnit) * kSampledRowBytes;
constexpr int kUnitRowBytes = sizeof(Features) + 8;

// The rows that are ordered together: a head's keys, or its queries.
struct RowList {
  std::uint32_t local_head;
  int side;
  int rows;
  int leaf;   // Rows in a run of keys, or behind a mean query.
  int fixed;  // The first positions, which are exact and stay as they are.
  std::int64_t offset;

  KEEL_HOST_DEVICE RowList(const Params& p, std::uint32_t head, int which)
      : local_head(head),
        side(which),
        rows(static_cast<int>(side == kKeySide ? p.shape.keys : p.shape.queries)),
        leaf(side == kKeySide ? kRunKeys : p.block_rows / kLeaves),
        fixed((side == kKeySide ? p.sparse.exact_tiles : p.sparse.exact_blocks) * unit()),
        offset(head * ordered_rows(p) + (side == kKeySide ? 0 : p.shape.keys)) {
    static_assert(kRunsPerTile == kLeaves);
  }
  KEEL_HOST_DEVICE RowList(const Params& p, std::uint32_t index)
      : RowList(p, index / kSides, static_cast<int>(index % kSides)) {}

  KEEL_HOST_DEVICE static std::uint32_t count(const Params& p) { return p.group_heads * kSides; }

  KEEL_HOST_DEVICE int unit() const { return leaf * kLeaves; }  // A tile or a block.
  KEEL_HOST_DEVICE std::uint32_t* order(const Params& p) const { return p.sparse.orders + offset; }
  // A unit's rows that its leaves' means stand for worst. Each is the farthest, by its sketch, from its leaf's mean and
  // from those before it. So a subject that is too small for a leaf of its own has one.
  KEEL_HOST_DEVICE std::uint32_t* witnesses(const Params& p, std::int64_t unit) const {
    return p.sparse.witness_rows + local_head * leaves_of(p) + (side == kKeySide ? unit : p.tiles + unit) * kLeaves;
  }
  KEEL_HOST_DEVICE const View& view(const Params& p) const { return side == kKeySide ? p.k : p.q; }
  KEEL_HOST_DEVICE const std::byte* row(const Params& p, std::int64_t index) const {
    const Head head(p, local_head);
    return side == kKeySide ? head.row(p, p.k, index) : p.q.row(head.batch, head.index, index);
  }

  // The `index`th node at `depth` of the tree that ends in single units.
  KEEL_HOST_DEVICE Node node(int depth, std::uint32_t index) const {
    return descend(fixed, rows, unit(), depth, index);
  }
  // The same in the tree from one unit to its leaves.
  KEEL_HOST_DEVICE Node node_in_unit(int which, int depth, std::uint32_t index) const {
    const int first = which * unit();
    return first < fixed ? Node{} : descend(first, first + unit() < rows ? first + unit() : rows, leaf, depth, index);
  }

 private:
  KEEL_HOST_DEVICE static Node descend(int first, int end, int piece, int depth, std::uint32_t index) {
    int pieces = first < end ? ceil_div(end - first, piece) : 0;
    for (int bit = depth - 1; bit >= 0 && pieces > 1; --bit) {
      const int left = (pieces + 1) / 2;
      const bool right = (index >> bit & 1U) != 0;
      first += right ? left * piece : 0;
      pieces = right ? pieces - left : left;
    }
    if (pieces < 2) return {};
    return {first, pieces * piece < end - first ? pieces * piece : end - first, (pieces + 1) / 2 * piece};
  }
};

// A leaf's queries are alike, so a few spread over it give their mean. Past the end, the last query counts again.
KEEL_HOST_DEVICE int averaged_position(const RowList& list, int leaf, int index) {
  const int position = leaf * list.leaf + index * (list.leaf / kAveragedRows);
  return position < list.rows ? position : list.rows - 1;
}

// Much of a head's error comes from the few queries that are unlike the others behind their mean query. This is how
// likely the pilot is to draw one, from the square of its features' distance from that mean.
KEEL_HOST_DEVICE float outlier_score(float square) {
  constexpr float kLargest = 2 * kFeatures * (kLargestCode / kFeatureRange) * (kLargestCode / kFeatureRange);
  const float capped = fminf(square, kLargest);
  return capped * sqrtf(capped);
}

KEEL_HOST_DEVICE float* outlier_scores_of(const Params& p, const RowList& list, int block) {
  return p.sparse.outlier_scores + (std::int64_t{list.local_head} * p.row_blocks + block) * (p.block_rows + 1);
}

// A row's bin along an axis. `per_unit` is bins for each unit of `distance` from the mean.
KEEL_HOST_DEVICE std::uint32_t bin_of(float distance, float per_unit) {
  constexpr float kMiddle = kBins / 2.F;
  return static_cast<std::uint32_t>(fminf(fmaxf(kMiddle + distance * per_unit, 0), kBins - 1));
}

}  // namespace keel::sparse
