// Where things lie in scratch, and which block does what. Producers and consumers both read it from here.
#pragma once

#include "kernels/scheme.h"

namespace keel {

// The most dynamic shared memory that a kernel gets on Turing, whose 64 KB must also hold the static part.
constexpr int kTuringSharedBytes = 56 * 1024;

// Block sizes of the kernels around attention.
constexpr int kStatisticsThreads = 512;
constexpr int kStatisticsBlocks = 2;  // For each slot: one for Q and K, and one for V.
constexpr int kCoverThreads = 256;
constexpr int kMergeThreads = 128;  // A warp for each row.

// Each slot's per-channel factors. Balancing multiplies K by Q's root and divides it by its own, and Q likewise.
enum Statistic : std::uint8_t {
  kKeyMean,
  kQueryMean,
  kQueryCentre,  // What is subtracted from Q: its mean, or zeros. See `worth_centring`.
  kQueryRoot,    // The square root of the channel's RMS about that.
  kQueryFactor,  // The rotation's sign over that root.
  kKeyRoot,
  kKeyFactor,
  kValueScale,   // The channel's RMS.
  kValueFactor,  // One over that.
  kQuerySize,    // One number for all channels: the RMS of the balanced Q.
  // Only a sparse call uses the rest.
  kValueMean,    // Over the average channel's RMS.
  kValueWeight,  // The channel's RMS over the average channel's.
  kStatistics,
};

// What a tile needs beyond its two scales. Most tiles need none of it.
enum TileFlag : std::uint8_t {
  kKeyBiases = 1,   // Keys differ in bias: some are hidden, padding, weighted by a mask or Q's centre, or have a gain.
  kKeyScales = 2,   // Each key has its own scale.
  kValueGains = 4,  // Each value was enlarged by its own gain, and its bias lowered to match.

  // Biases that differ gently are folded into V, offset and all. In place of the excess gains, a byte for each key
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
KEEL_SHARED constexpr int term_index(int key) { return key / 32 * 32 + key % 8 / 2 * 8 + key % 32 / 8 * 2 + key % 2; }

// Where its fraction lies in that array, in bytes: each lane's are adjacent, in the order of its weights.
KEEL_SHARED constexpr int fraction_offset(int key, int keys) {
  return key % 8 / 2 * (keys / 4) + key / 16 * 4 + key % 2 * 2 + key % 16 / 8;
}

// A tile is K, then V transposed, then its header, then its key terms.
//
// On the GPU, K and V are stored as 128-byte core matrices of 8 rows by 16 bytes, a band of 8 rows after another. That
// is what ldmatrix and wgmma both read without bank conflicts, so a tile is loaded by one straight copy. V's keys are
// ordered so that a thread's scores are already its PV operand, and its channels so that a thread ends with runs of 8.
struct Format {
  int dim;       // The head size, padded to 64, 128 or 256.
  bool precise;  // V is float16, not 8-bit.

  static constexpr int kHeaderBytes = 128;
  static constexpr int kUnitFractionBytes = 32;  // The header ends with one lane's fractions for a tile that has none.

  [[nodiscard]] KEEL_SHARED constexpr int value_bytes() const { return precise ? 2 : 1; }
  // Three tiles fit a GeForce card's shared memory. Of `precise` at head size 128 only two do, which is still faster
  // than tiles of half the size: each tile's product must be widened and added to the sums.
  [[nodiscard]] KEEL_SHARED constexpr int keys() const { return dim < 256 ? 128 : 64 / value_bytes(); }
  [[nodiscard]] KEEL_SHARED constexpr int pack_threads() const { return 2 * keys(); }
  [[nodiscard]] KEEL_SHARED constexpr int values_offset() const { return keys() * dim; }
  [[nodiscard]] KEEL_SHARED constexpr int header_offset() const { return keys() * dim * (1 + value_bytes()); }
  [[nodiscard]] KEEL_SHARED constexpr int terms_offset() const { return header_offset() + kHeaderBytes; }
  [[nodiscard]] KEEL_SHARED constexpr int tile_bytes() const {
    return terms_offset() + ceil_div(kKeyTerms * keys() * 2, 128) * 128;
  }

  [[nodiscard]] KEEL_SHARED constexpr int statistics_size() const { return kStatistics * dim; }
  [[nodiscard]] KEEL_SHARED float* statistics(const Params& p, std::int64_t slot) const {
    return p.statistics + slot * statistics_size();
  }
  [[nodiscard]] KEEL_SHARED std::byte* tile(const Params& p, std::int64_t slot, std::int64_t index) const {
    return p.packed + (slot * p.slot_tiles + index) * tile_bytes();
  }
};

KEEL_SHARED constexpr Format format_of(const Params& p) { return {p.padded_dim, p.precise}; }

// One slot of the group, in the caller's terms.
struct Slot {
  std::uint32_t batch;
  std::uint32_t kv_head;

  KEEL_SHARED Slot(const Params& p, std::uint32_t index)
      : batch((p.first_slot + index) / static_cast<std::uint32_t>(p.shape.kv_heads)),
        kv_head((p.first_slot + index) % static_cast<std::uint32_t>(p.shape.kv_heads)) {}

  // A row of `p.k` or `p.v`.
  [[nodiscard]] KEEL_SHARED const std::byte* row(const Params& p, const View& view, std::int64_t key) const {
    return view.row(batch, kv_head / p.repeats, key);
  }
};

// The `index`th of `count` rows sampled from the queries that use a slot, or null.
KEEL_SHARED const std::byte* sampled_query(const Params& p, const Slot& slot, int index, int count) {
  const std::uint32_t sharing = p.shape.sharing();
  const std::uint32_t head = slot.kv_head * sharing + static_cast<std::uint32_t>(index) % sharing;
  const std::int64_t row = sampled_row(index, count, p.shape.queries);
  return row < p.shape.queries ? p.q.row(slot.batch, head, row) : nullptr;
}

// One attention block's work: some rows of one head, against a run of tiles. Neighbouring blocks read the same tiles.
struct Work {
  std::uint32_t slot;
  std::uint32_t batch;
  std::uint32_t head;
  std::uint32_t split;
  std::uint32_t row_block;
  std::int64_t first_row;
  std::int64_t first_partial;  // Where row 0 of this head and split lies among the partial results.
  int first_tile;
  int end_tile;
  const std::uint32_t* order = nullptr;  // The row at each position, if the queries are not taken in their own order.
  std::uint32_t first_word = 0;          // Of those that name the tiles which a sparse block visits.

  KEEL_SHARED Work(const Params& p, std::uint32_t its_slot, std::uint32_t its_batch, std::uint32_t its_head,
                   std::uint32_t block, const std::uint32_t* rows, std::uint32_t word)
      : slot(its_slot),
        batch(its_batch),
        head(its_head),
        split(0),
        row_block(block),
        first_row(std::int64_t{block} * p.block_rows),
        first_partial(0),
        first_tile(0),
        end_tile(p.slot_tiles),
        order(rows),
        first_word(word) {}

  // The first rows of the group's `index`th head.
  KEEL_SHARED static Work of_head(const Params& p, std::uint32_t index, const std::uint32_t* rows) {
    const std::uint32_t sharing = p.shape.sharing();
    const Slot where(p, index / sharing);
    return {p, index / sharing, where.batch, where.kv_head * sharing + index % sharing, 0, rows, 0};
  }

  KEEL_SHARED Work(const Params& p, std::uint32_t block) {
    const std::uint32_t sharing = p.shape.sharing();
    const auto splits = static_cast<std::uint32_t>(p.splits);
    const std::uint32_t run = block / p.row_blocks;
    split = run % splits;
    slot = run / splits / sharing;
    const Slot where(p, slot);
    batch = where.batch;
    head = where.kv_head * sharing + run / splits % sharing;
    row_block = p.row_blocks - 1 - block % p.row_blocks;  // Last rows first: in a causal call they take longest.
    first_row = std::int64_t{row_block} * p.block_rows;
    first_partial = run * p.shape.queries;

    const int length = ceil_div(p.tiles, p.splits);
    first_tile = static_cast<int>(split) * length;
    end_tile = first_tile + length < p.tiles ? first_tile + length : p.tiles;
    const std::int64_t end_row = first_row + p.block_rows;
    if (p.causal && end_row < std::int64_t{end_tile} * p.tile_keys) {
      end_tile = static_cast<int>(ceil_div<std::uint32_t>(static_cast<std::uint32_t>(end_row / 32), p.tile_keys / 32));
    }
  }

  [[nodiscard]] KEEL_SHARED std::int64_t row(std::int64_t position) const {
    return order != nullptr ? order[position] : position;
  }

  // The mask's cover of each tile, for these rows.
  [[nodiscard]] KEEL_SHARED const Cover* covers(const Params& p) const {
    const MaskShape& mask = p.mask_shape;
    const std::int64_t plane = (mask.batch > 1 ? batch : 0) * mask.heads + (mask.heads > 1 ? head : 0);
    return p.covers + (mask.queries > 1 ? plane * p.row_blocks + row_block : plane) * p.tiles;
  }
};

KEEL_SHARED std::int64_t cover_count(const Params& p) {
  return p.mask_shape.batch * p.mask_shape.heads * (p.mask_shape.queries > 1 ? p.row_blocks : 1) * p.tiles;
}

// The part of a mask that one entry of `Params::covers` sums up.
struct MaskPatch {
  std::int64_t batch;
  std::int64_t head;
  std::int64_t first_row;
  std::int64_t first_key;
  int rows;
  int keys;

  KEEL_SHARED MaskPatch(const Params& p, std::uint32_t index) {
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
KEEL_SHARED bool read_by_attention(const Params& p, float bias) {
  return p.mask_form == MaskForm::kPerScore ? bias != 0 : p.causal && steep(bias);
}

KEEL_SHARED Cover cover_of(bool any_shown, bool any_read) {
  if (!any_shown) return Cover::kHidden;
  return any_read ? Cover::kMixed : Cover::kVisible;
}

KEEL_SHARED std::int64_t merged_rows(const Params& p) {
  return std::int64_t{p.slots} * p.shape.sharing() * p.shape.queries;
}

// One row of the group's output, and its partial results, which lie `queries` apart.
struct MergedRow {
  std::int64_t batch;
  std::int64_t head;
  std::int64_t row;
  std::int64_t first_partial;

  KEEL_SHARED MergedRow(const Params& p, std::int64_t index) {
    const std::int64_t local_head = index / p.shape.queries;
    const std::int64_t flat_head = std::int64_t{p.first_slot} * p.shape.sharing() + local_head;
    batch = flat_head / p.shape.heads;
    head = flat_head - batch * p.shape.heads;
    row = index - local_head * p.shape.queries;
    first_partial = local_head * p.splits * p.shape.queries + row;
  }
};

KEEL_SHARED float* lse_of(const Params& p, std::int64_t batch, std::int64_t head, std::int64_t row) {
  return p.lse + (batch * p.shape.heads + head) * p.shape.queries + row;
}

}  // namespace keel
