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
constexpr int kLargestUnit = 192;  // The rows in a Hopper block. Others have as many as a tile.
constexpr int kMostRows = 1 << 21;

constexpr int kFeatures = 32;
constexpr int kCovarianceRows = 512;
constexpr float kLargestSampled = 16;  // A row with an element of more RMS than this is left out of the covariance.
constexpr int kBasisSteps = 3;         // Of subspace iteration, on the keys' side and the queries' in turn.
constexpr float kPivotShift = 2e-3F;   // Of a Gram matrix's diagonal, to outweigh its rounding.
constexpr float kFeatureRange = 6;     // In RMS.

constexpr int kAxisStarts = 16;  // Two-means is run from this many rows, and the widest split wins.
constexpr int kBins = 256;
constexpr float kBinsPerDeviation = 80;  // A median is within one mean absolute deviation of the mean.

constexpr int kGroupThreads = 256;
constexpr int kProjectRows = 512;  // For each block.
constexpr int kMostHalveThreads = 1024;
constexpr int kSubtreeRows = 1152;  // Two blocks that hold as many fit a GeForce multiprocessor.
constexpr int kSubtreeThreads = kSubtreeRows / kTileKeys * 32;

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

// Positions in a list, in pieces of which only the last may be short. A node of several splits into two.
struct Node {
  int first;
  int size;
  int pieces;
  int piece;

  KEEL_HOST_DEVICE static Node of(int first, int end, int piece) {
    return first < end ? Node{first, end - first, ceil_div(end - first, piece), piece} : Node{first, 0, 0, piece};
  }

  KEEL_HOST_DEVICE bool splits() const { return pieces > 1; }
  KEEL_HOST_DEVICE int left() const { return splits() ? (pieces + 1) / 2 * piece : size; }
  KEEL_HOST_DEVICE Node half(bool right) const {
    return right ? Node{first + left(), size - left(), pieces / 2, piece}
                 : Node{first, left(), (pieces + 1) / 2, piece};
  }
  // The node `depth` levels down, by the last bits of `index`.
  KEEL_HOST_DEVICE Node descend(int depth, std::uint32_t index) const {
    Node node = *this;
    for (int bit = depth - 1; bit >= 0; --bit) node = node.half((index >> bit & 1U) != 0);
    return node;
  }
};

// The rows from which a node's axis is found, and the rounds of two-means. Large nodes are few, and matter most.
struct Sample {
  int count;  // A multiple of 64.
  int rounds;
  int first;
  std::uint32_t step;  // In 256ths, since a division would cost more than a row's load.

  KEEL_HOST_DEVICE Sample(const Node& node, int rows, int turns)
      : count(rows), rounds(turns), first(node.first), step(static_cast<std::uint32_t>(node.size) * 256 / rows) {}

  KEEL_HOST_DEVICE static Sample in_unit(const Node& node) { return {node, 64, 1}; }
  KEEL_HOST_DEVICE static Sample in_subtree(const Node& node) { return {node, 128, 3}; }
  KEEL_HOST_DEVICE static Sample above_subtrees(const Node& node) {
    return {node, node.size < 4096 ? node.size / 512 * 64 : 512, 3};
  }

  KEEL_HOST_DEVICE int position(int index) const { return first + static_cast<int>(index * step / 256); }
};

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

  // Of the tree that ends in single units. Each of those is the root of one that ends in leaves.
  KEEL_HOST_DEVICE Node root() const { return Node::of(fixed, rows, unit()); }

  // Where its nodes fit shared memory.
  KEEL_HOST_DEVICE int subtree_depth() const {
    int depth = 0;
    for (Node node = root(); node.size > kSubtreeRows; node = node.half(false)) ++depth;
    return depth;
  }
  // The nodes at that depth, of which the first is the largest, and then the exact units, as many at a time as it has.
  KEEL_HOST_DEVICE Node subtree(std::uint32_t index) const {
    const int depth = subtree_depth(), past = static_cast<int>(index) - (1 << depth);
    const Node node = root().descend(depth, past < 0 ? index : 0);
    if (past < 0) return node;
    const int first = past * node.pieces * unit(), end = first + node.pieces * unit();
    return Node::of(first, end < fixed ? end : fixed, unit());
  }
  KEEL_HOST_DEVICE int subtrees() const { return (1 << subtree_depth()) + ceil_div(fixed / unit(), subtree(0).pieces); }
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
