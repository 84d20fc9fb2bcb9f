// Where things lie in scratch, and which block does what. Producers and consumers both read it from here.
#pragma once

#include "kernels/scheme.h"

namespace keel {

// The most dynamic shared memory that a kernel gets on Turing, whose 64 KB must also hold the static part.
constexpr int kTuringSharedBytes = 56 * 1024;

// Block sizes of the kernels around attention.
constexpr int kStatisticsThreads = 512;
constexpr int kStatisticsBlocks = 3;  // For each head: for Q and K, for V, and for Q's axis.
constexpr int kBlockMaskThreads = 256;
constexpr int kMergeThreads = 128;  // A warp for each row.

// Each head's terms for its channels. See pack/factors.h.
enum Statistic : std::uint8_t {
  // The packer's.
  kKeyFactor,    // Balances the channel, and gives it the rotation's sign.
  kKeyShift,     // Added after that, it centres the key.
  kKeyLogit,     // From such a key to the mean query's logit, in log2 units.
  kValueFactor,  // One over `kValueScale`.
  // And what it needs for summaries.
  kKeyMean,
  kValueScale,   // The channel's RMS.
  kValueMean,    // Over the average channel's RMS.
  kValueWeight,  // The channel's RMS over the average channel's.
  // Each of these three is one number for all channels.
  kCentred,    // 1 if Q's mean is subtracted, or 0.
  kQuerySize,  // The RMS of the balanced Q.
  kAxisSize,   // The length of `kQueryAxis`, over a typical row's distance.

  kQueryCentre,  // What is subtracted from Q: its mean, or zeros.
  kQueryFactor,  // One over `kKeyFactor`.
  kQueryMean,
  kQueryAxis,  // Q's principal axis, as long as its farthest row's distance from the mean.
  kQueryRoot,  // The square root of the channel's size.
  kKeyRoot,
  kStatistics,
};

// What a tile needs beyond its two scales. Most tiles need none of it.
enum TileFlag : std::uint8_t {
  kKeyBiases = 1,   // Keys differ in bias: some are hidden, padding, weighted by a mask or Q's centre, or have a gain.
  kKeyScales = 2,   // Each key has its own scale.
  kValueGains = 4,  // Each value was enlarged by its own gain, and its bias lowered to match.

  // Biases that differ little are folded into V, offset and all. In place of the excess gains, a byte for each key
  // gives the fraction of its weight that counts, in 128ths.
  kFractions = 8,
};

struct alignas(16) TileHeader {
  float key_scale;
  float value_scale;
  float bias;  // In log2 units, for every key of the tile.
  std::uint32_t flags;
  float scaled_origin;  // For `kKeyScales`. See scheme.h.
};

// Arrays of one float16 for each key, which only flagged tiles read. Scales and biases are relative to the header's.
enum KeyTerm : std::uint8_t { kScaleTerm, kBiasTerm, kExcessGainTerm, kKeyTerms };

// Where a key lies in such an array on the GPU: of every 32, each lane's 8 are adjacent.
KEEL_HOST_DEVICE constexpr int term_index(int key) {
  return key / 32 * 32 + key % 8 / 2 * 8 + key % 32 / 8 * 2 + key % 2;
}

// Where its fraction lies in that array, in bytes: each lane's are adjacent, in the order of its weights.
KEEL_HOST_DEVICE constexpr int fraction_offset(int key, int keys) {
  return key % 8 / 2 * (keys / 4) + key / 16 * 4 + key % 2 * 2 + key % 16 / 8;
}

// A tile is K, then V transposed, then its header, then its key terms.
//
// On the GPU, K and V are stored as 128-byte core matrices of 8 rows by 16 bytes, a band of 8 rows after another. That
// is what ldmatrix and wgmma both read without bank conflicts, so a tile is loaded by one straight copy. V's keys are
// ordered so that a thread's scores are already its PV operand, and its channels so that a thread ends with runs of 8.
struct Format {
  int dim;                // The head size, padded to 64, 128 or 256.
  bool precise;           // V is float16, not 8-bit.
  bool is_short = false;  // 64 keys, for a caller's block mask.

  static constexpr int kHeaderBytes = 128;
  static constexpr int kUnitFractionBytes = 32;  // The header ends with one lane's fractions for a tile that has none.

  KEEL_HOST_DEVICE constexpr int value_bytes() const { return precise ? 2 : 1; }
  // Three tiles fit a GeForce card's shared memory. Of `precise` at head size 128 only two do, which is still faster
  // than tiles of half the size: each tile's product must be widened and added to the sums.
  KEEL_HOST_DEVICE constexpr int keys() const { return dim < 256 && !is_short ? 128 : 64 / value_bytes(); }
  KEEL_HOST_DEVICE constexpr int pack_threads() const { return 2 * keys(); }
  KEEL_HOST_DEVICE constexpr int values_offset() const { return keys() * dim; }
  KEEL_HOST_DEVICE constexpr int header_offset() const { return keys() * dim * (1 + value_bytes()); }
  KEEL_HOST_DEVICE constexpr int terms_offset() const { return header_offset() + kHeaderBytes; }
  KEEL_HOST_DEVICE constexpr int tile_bytes() const {
    return terms_offset() + ceil_div(kKeyTerms * keys() * 2, 128) * 128;
  }

  KEEL_HOST_DEVICE constexpr int statistics_size() const { return kStatistics * dim; }
  KEEL_HOST_DEVICE float* statistics(const Params& p, std::int64_t head) const {
    return p.statistics + head * statistics_size();
  }
  KEEL_HOST_DEVICE std::byte* tile(const Params& p, std::int64_t head, std::int64_t index) const {
    return p.packed + (head * p.head_tiles + index) * tile_bytes();
  }
};

KEEL_HOST_DEVICE constexpr Format format_of(const Params& p) { return {p.padded_dim, p.precise, p.tile_keys < 128}; }

// Of the tiles that a sparse call adds, only those of summaries do. See pack/summaries.h.
KEEL_HOST_DEVICE bool has_values(const Params& p, int tile) {
  return !p.packs_summaries || (tile > 0 && 2 * tile < p.tiles);
}

// One of the group's query heads, in the caller's terms. Each has its own packed K and V, even under GQA, since those
// depend on its queries.
struct Head {
  std::uint32_t batch;
  std::uint32_t index;

  KEEL_HOST_DEVICE Head(const Params& p, std::uint32_t local_head)
      : batch((p.first_head + local_head) / static_cast<std::uint32_t>(p.shape.heads)),
        index((p.first_head + local_head) % static_cast<std::uint32_t>(p.shape.heads)) {}

  // A row of `p.k` or `p.v`.
  KEEL_HOST_DEVICE const std::byte* row(const Params& p, const View& view, std::int64_t key) const {
    return view.row(batch, index / p.gqa_ratio, key);
  }
  // The `which`th of `count` sampled queries, or null.
  KEEL_HOST_DEVICE const std::byte* sampled_query(const Params& p, int which, int count) const {
    const std::int64_t query = sampled_row(which, count, p.shape.queries);
    return query < p.shape.queries ? p.q.row(batch, index, query) : nullptr;
  }
};

// One attention block's work: some rows of one head, against a run of tiles. Neighbouring blocks read the same tiles.
struct Work {
  std::uint32_t local_head;  // Within the group.
  std::uint32_t batch;
  std::uint32_t head;
  std::uint32_t row_block;
  std::int64_t first_row;
  const std::uint32_t* order = nullptr;  // The row at each position, if the queries are not taken in their own order.
  std::uint32_t first_word = 0;          // Of those that name the tiles which a sparse block visits.
  std::uint32_t split = 0;
  std::int64_t first_partial = 0;  // Where row 0 of this head and split lies among the partial results.
  int first_tile = 0;
  int end_tile = 0;

  // A head's first rows.
  KEEL_HOST_DEVICE static Work of_head(const Params& p, std::uint32_t local_head, const std::uint32_t* order) {
    const Head where(p, local_head);
    return {local_head, where.batch, where.index, 0, 0, order};
  }

  // That of the group's `block`th block in a dense call.
  KEEL_HOST_DEVICE static Work of_block(const Params& p, std::uint32_t block) {
    const auto splits = static_cast<std::uint32_t>(p.splits);
    const std::uint32_t run = block / p.row_blocks;
    Work work = of_head(p, run / splits, nullptr);
    work.split = run % splits;
    work.row_block = p.row_blocks - 1 - block % p.row_blocks;  // Last rows first: in a causal call they take longest.
    work.first_row = std::int64_t{work.row_block} * p.block_rows;
    work.first_partial = run * p.shape.queries;

    const int length = ceil_div(p.tiles, p.splits);
    work.first_tile = static_cast<int>(work.split) * length;
    work.end_tile = work.first_tile + length < p.tiles ? work.first_tile + length : p.tiles;
    const std::int64_t end_row = work.first_row + p.block_rows;
    if (p.causal && end_row < std::int64_t{work.end_tile} * p.tile_keys) {
      work.end_tile = static_cast<int>(ceil_div<std::uint32_t>(end_row / 32, p.tile_keys / 32));
    }
    return work;
  }

  KEEL_HOST_DEVICE std::int64_t row(std::int64_t position) const {
    return order != nullptr ? order[position] : position;
  }

  // These rows' entry for each tile.
  KEEL_HOST_DEVICE const BlockMask* block_mask(const Params& p) const {
    const MaskShape& mask = p.mask_shape;
    const std::int64_t plane = (mask.batch > 1 ? batch : 0) * mask.heads + (mask.heads > 1 ? head : 0);
    return p.block_mask + (mask.queries > 1 ? plane * p.row_blocks + row_block : plane) * p.tiles;
  }
};

KEEL_HOST_DEVICE std::int64_t block_mask_size(const Params& p) {
  return p.mask_shape.batch * p.mask_shape.heads * (p.mask_shape.queries > 1 ? p.row_blocks : 1) * p.tiles;
}

// The part of a mask that one entry of `Params::block_mask` sums up.
struct MaskPatch {
  std::int64_t batch;
  std::int64_t head;
  std::int64_t first_row;
  std::int64_t first_key;
  int rows;
  int keys;

  KEEL_HOST_DEVICE MaskPatch(const Params& p, std::uint32_t index) {
    const std::uint32_t bands = p.mask_shape.queries > 1 ? p.row_blocks : 1;
    const auto tiles = static_cast<std::uint32_t>(p.tiles);
    const std::uint32_t plane = index / tiles / bands;
    batch = plane / p.mask_shape.heads;
    head = plane - batch * p.mask_shape.heads;
    first_row = std::int64_t{index / tiles % bands} * p.block_rows;
    first_key = std::int64_t{index % tiles} * p.tile_keys;
    const std::int64_t rows_left = p.mask_shape.queries - first_row;
    const std::int64_t keys_left = p.shape.keys - first_key;
    rows = rows_left < p.block_rows ? static_cast<int>(rows_left) : p.block_rows;
    keys = keys_left < p.tile_keys ? static_cast<int>(keys_left) : p.tile_keys;
  }
};

// Whether attention must read an entry of the mask. A per-key mask is in the tiles, but for its steep biases.
KEEL_HOST_DEVICE bool read_by_attention(const Params& p, float bias) {
  return p.mask_form == MaskForm::kPerScore ? bias != 0 : p.causal && steep(bias);
}

KEEL_HOST_DEVICE BlockMask block_mask_entry(bool any_shown, bool any_read) {
  if (!any_shown) return BlockMask::kHidden;
  return any_read ? BlockMask::kMixed : BlockMask::kVisible;
}

// One row of the group's output, and its partial results, which lie `queries` apart.
struct MergedRow {
  Head head;
  std::int64_t row;
  std::int64_t first_partial;

  KEEL_HOST_DEVICE static std::int64_t count(const Params& p) { return p.group_heads * p.shape.queries; }
  KEEL_HOST_DEVICE MergedRow(const Params& p, std::int64_t index)
      : head(p, static_cast<std::uint32_t>(index / p.shape.queries)),
        row(index % p.shape.queries),
        first_partial((index - row) * p.splits + row) {}
};

KEEL_HOST_DEVICE float* lse_of(const Params& p, std::int64_t batch, std::int64_t head, std::int64_t row) {
  return p.lse + (batch * p.shape.heads + head) * p.shape.queries + row;
}

}  // namespace keel
