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
constexpr int kMeansPerBlock = 8;  // Mean queries that rank the tiles for a block.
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

// One slot's map from centred rows to features.
struct Projection {
  float* start;
  int dim;

  KEEL_SHARED static constexpr int size(int dim) { return kSides * dim * kFeatures + 4; }
  KEEL_SHARED Projection(const Params& p, std::int64_t slot)
      : start(p.sparse.projections + slot * size(p.padded_dim)), dim(p.padded_dim) {}

  [[nodiscard]] KEEL_SHARED float* matrix(int side) const { return start + std::int64_t{side} * dim * kFeatures; }

  // Of a logit's `total` variance over all keys, the features hold `captured`.
  KEEL_SHARED void describe(float captured, float total) const {
    matrix(kSides)[0] = captured * (kFeatureRange * kFeatureRange / (kLargestCode * kLargestCode * kFeatures));
    matrix(kSides)[1] = fmaxf(total - captured, 0);
  }
  // Among keys whose codes have this variance. Grouping does not lessen the part that the features leave out.
  [[nodiscard]] KEEL_SHARED float logit_variance(float of_codes) const {
    return fmaxf(of_codes, 0) * matrix(kSides)[0] + matrix(kSides)[1];
  }
};

KEEL_SHARED float* covariance_of(const Params& p, std::int64_t slot, int side) {
  return p.sparse.covariances + (slot * kSides + side) * p.padded_dim * p.padded_dim;
}

// Covariances are those of rows over their channels' RMS, times this, so that a product of two rows is a logit.
KEEL_SHARED float balance_of(const Params& p, const float* statistics, int channel) {
  return sqrtf(fabsf(p.scale)) * statistics[kKeyRoot * p.padded_dim + channel] *
         statistics[kQueryRoot * p.padded_dim + channel];
}

// One over a channel's RMS.
KEEL_SHARED float inverse_size(const Params& p, const float* statistics, int side, int channel) {
  const float factor = statistics[(side == kKeySide ? kKeyFactor : kQueryFactor) * p.padded_dim + channel];
  return factor * factor;
}

KEEL_SHARED const float* mean_row(const Params& p, const float* statistics, int side) {
  return statistics + std::int64_t{side == kKeySide ? kKeyMean : kQueryMean} * p.padded_dim;
}

// How much of its mean a side's covariance leaves out. With half of the mean query left in, keys that all queries
// favour are grouped apart from the rest, which saves more than it costs the other directions.
KEEL_SHARED float centring(int side) { return side == kKeySide ? 1 : 0.5F; }

KEEL_SHARED float random_sign(std::uint32_t row, std::uint32_t column) {
  return rotation_sign(static_cast<int>(row * 4099 + column));
}

// From features whose variances add up to `variance`, and which are then rotated to be alike, to their codes.
KEEL_SHARED float feature_factor(float variance) {
  return variance > 1e-30F ? kLargestCode / (kFeatureRange * sqrtf(variance)) : 0;
}

// How many of the first `rows` are exact.
KEEL_SHARED int exact_rows(const Sparsity& sparsity, int rows) {
  int count = 0;
  for (int i = 0; i < sparsity.ranges && sparsity.exact[i].start < rows; ++i) {
    count += (sparsity.exact[i].stop < rows ? sparsity.exact[i].stop : rows) - sparsity.exact[i].start;
  }
  return count;
}

// Where a row stands before grouping: the exact ones come first.
KEEL_SHARED int first_position(const Sparsity& sparsity, int row, int rows) {
  const int before = exact_rows(sparsity, row);
  return exact_rows(sparsity, row + 1) > before ? before : exact_rows(sparsity, rows) + row - before;
}

KEEL_SHARED std::int64_t ordered_rows(const Params& p) { return p.shape.keys + p.shape.sharing() * p.shape.queries; }
KEEL_SHARED std::int64_t runs_of(const Params& p) { return std::int64_t{p.tiles} * kRunsPerTile; }

// Positions in a list, which are split into two nodes unless they are one leaf.
struct Node {
  int first = 0;
  int size = 0;
  int left = 0;  // Zero for no split.

  // The rows from which the axis is found, and the rounds of two-means. Large nodes are few, and matter most.
  [[nodiscard]] KEEL_SHARED static constexpr int sample(int size) {
    if (size < 1024) return size < 64 ? size : (size <= kLargestUnit ? 64 : 128);
    constexpr int kMost = KEEL_TURING ? 512 : 1024;  // What fits shared memory.
    return size < 8 * kMost ? size / 8 : kMost;
  }
  [[nodiscard]] KEEL_SHARED int rounds() const { return size >= 2048 ? 8 : (size > kLargestUnit ? 3 : 2); }
  [[nodiscard]] KEEL_SHARED int sampled(int index) const {
    // In fixed point, since a division would cost more than the row's load.
    const auto step = static_cast<std::uint32_t>(size) * 256 / static_cast<std::uint32_t>(sample(size));
    return first + static_cast<int>(index * step / 256);
  }
};

// A unit's shared memory holds a sample, and then the features and two words for each row.
constexpr int kUnitSampleBytes = Node::sample(kLargestUnit) * kSampledRowBytes;
constexpr int kUnitRowBytes = sizeof(Features) + 8;

// The rows that are ordered together: a slot's keys, or one head's queries. A slot has `1 + sharing` lists.
struct RowList {
  std::uint32_t slot;
  std::uint32_t member;  // 0 for the keys.
  int side;
  int rows;
  int leaf;        // Rows in a run of keys, or behind a mean query.
  int unit_shift;  // A unit, which is a tile or a block, has 2 to this many leaves.
  int fixed;       // The first positions, which are exact and stay as they are.
  std::int64_t offset;

  KEEL_SHARED RowList(const Params& p, std::uint32_t slot_index, std::uint32_t member_index)
      : slot(slot_index),
        member(member_index),
        side(member == 0 ? kKeySide : kQuerySide),
        rows(static_cast<int>(member == 0 ? p.shape.keys : p.shape.queries)),
        leaf(member == 0 ? kRunKeys : p.block_rows / kMeansPerBlock),
        unit_shift(member == 0 ? 2 : 3),
        fixed((member == 0 ? p.sparse.exact_tiles : p.sparse.exact_blocks) * unit()),
        offset(slot * ordered_rows(p) + (member == 0 ? 0 : p.shape.keys + (member - 1) * p.shape.queries)) {
    static_assert(kRunsPerTile == 1 << 2 && kMeansPerBlock == 1 << 3);
  }
  KEEL_SHARED RowList(const Params& p, std::uint32_t index)
      : RowList(p, index / (1 + p.shape.sharing()), index % (1 + p.shape.sharing())) {}

  KEEL_SHARED static std::uint32_t count(const Params& p) { return p.slots * (1 + p.shape.sharing()); }
  KEEL_SHARED static RowList of_head(const Params& p, std::uint32_t local_head) {
    return {p, local_head / p.shape.sharing(), 1 + local_head % p.shape.sharing()};
  }

  [[nodiscard]] KEEL_SHARED int unit() const { return leaf << unit_shift; }
  [[nodiscard]] KEEL_SHARED std::uint32_t* order(const Params& p) const { return p.sparse.orders + offset; }
  [[nodiscard]] KEEL_SHARED const View& view(const Params& p) const { return side == kKeySide ? p.k : p.q; }
  [[nodiscard]] KEEL_SHARED const std::byte* row(const Params& p, std::int64_t index) const {
    const Slot where(p, slot);
    return view(p).row(where.batch, member == 0 ? where.kv_head : where.kv_head * p.shape.sharing() + member - 1,
                       index);
  }

  // The `index`th node at `depth` of the tree that ends in single units.
  [[nodiscard]] KEEL_SHARED Node node(int depth, std::uint32_t index) const {
    return descend(fixed, rows, unit(), depth, index);
  }
  // The same in the tree from one unit to its leaves.
  [[nodiscard]] KEEL_SHARED Node node_in_unit(int which, int depth, std::uint32_t index) const {
    const int first = which * unit();
    return first < fixed ? Node{} : descend(first, first + unit() < rows ? first + unit() : rows, leaf, depth, index);
  }

 private:
  KEEL_SHARED static Node descend(int first, int end, int piece, int depth, std::uint32_t index) {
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

// Much of a head's error comes from the few queries that are unlike the others behind their mean query. This is how
// likely the pilot is to draw one, from the square of its features' distance from that mean.
KEEL_SHARED float oddity_of(float square) {
  constexpr float kLargest = 2 * kFeatures * (kLargestCode / kFeatureRange) * (kLargestCode / kFeatureRange);
  const float capped = fminf(square, kLargest);
  return capped * sqrtf(capped);
}

KEEL_SHARED float* oddities_of(const Params& p, const RowList& list, int block) {
  const std::int64_t head = std::int64_t{list.slot} * p.shape.sharing() + list.member - 1;
  return p.sparse.oddities + (head * p.row_blocks + block) * (p.block_rows + 1);
}

// A row's bin along an axis. `per_unit` is bins for each unit of `distance` from the mean.
KEEL_SHARED std::uint32_t bin_of(float distance, float per_unit) {
  constexpr float kMiddle = kBins / 2.F;
  return static_cast<std::uint32_t>(fminf(fmaxf(kMiddle + distance * per_unit, 0), kBins - 1));
}

}  // namespace keel::sparse
