// The twins of the attention kernels and of block_mask.cu and merge.cu.
#include <algorithm>
#include <vector>

#include "kernels/select/tile_list.h"
#include "reference/products.h"
#include "reference/reference.h"

namespace keel::reference {
namespace {

// One query and its running softmax.
class Query {
 public:
  Query(const Params& p, const Work& work, std::int64_t position)
      : p_(p),
        work_(work),
        index_(work.row(position)),
        statistics_(format_of(p).statistics(p, work.local_head)),
        query_(p, work, position) {
    if (p.lse != nullptr && work.split == 0) *lse_of(p, work.batch, work.head, index_) = query_.centring();
  }

  // `bias_of(key)` is what a mask adds to the score of a key of the tile.
  template <class Bias>
  void attend(const Tile& tile, Bias bias_of) {
    Logits logits{};
    for (int key = 0; key < p_.tile_keys; ++key) {
      const float bias = bias_of(key);
      logits[key] = bias == -kInfinity ? bias : query_.logit(tile, key) + bias;
    }
    const Weighed weighed = tile.weigh(logits, 0, p_.tile_keys);
    const float raised = std::fmax(reference_, weighed.top);
    const float decay = std::exp2(reference_ - raised);
    const float weight = std::exp2(weighed.top - raised);
    for (int c = 0; c < p_.padded_dim; ++c)
      sums_[c] = sums_[c] * decay + weighed.products[c] * (weight * tile.header.value_scale);
    total_ = total_ * decay + weighed.mass * weight;
    reference_ = raised;
  }

  // After the summaries, and before any key.
  void add_term(const Tile& tile) {
    for (int key = 0; key < p_.padded_dim; ++key)
      sums_[sparse::term_channel(key)] += total_ * (query_.logit(tile, key) + tile.header.bias);
  }

  float score_bias(std::int64_t key, bool mixed) const {
    if (key >= p_.shape.keys || (p_.causal && key > index_)) return -kInfinity;
    return mixed ? read_mask(p_, work_.batch, work_.head, index_, key) : 0;
  }

  void finish() const {
    const bool split = p_.splits > 1;
    const std::int64_t partial = work_.first_partial + index_;
    const DType dtype = split ? DType::kFloat32 : p_.out.dtype;
    std::byte* out = split ? reinterpret_cast<std::byte*>(p_.partial_out + partial * p_.padded_dim)
                           : p_.out.row(work_.batch, work_.head, index_);
    const float factor = total_ == 0 ? 0 : 1 / total_;
    for (std::int64_t c = 0; c < p_.shape.dim; ++c) {
      store(out + c * element_bytes(dtype), dtype,
            sums_[c] * factor * statistics_[std::int64_t{kValueScale} * p_.padded_dim + c]);
    }
    const float lse = (reference_ + (std::log2(total_) - kLog2LargestWeight)) * kLn2;
    if (split) {
      p_.partial_lse[partial] = lse;
    } else if (p_.lse != nullptr) {
      *lse_of(p_, work_.batch, work_.head, index_) += lse;
    }
  }

 private:
  const Params& p_;
  const Work& work_;
  std::int64_t index_;
  const float* statistics_;
  QuantisedQuery query_;
  Row sums_{};
  float reference_ = kLowestLogit;
  float total_ = 0;
};

void attend_densely(const Params& p, const Work& work, std::vector<Query>& queries) {
  Tile tile;
  for (std::int64_t index = work.first_tile; index < work.end_tile; ++index) {
    const BlockMask entry = p.block_mask != nullptr ? work.block_mask(p)[index] : BlockMask::kVisible;
    if (entry == BlockMask::kHidden) continue;
    tile.unpack(p, work.local_head, index);
    for (Query& query : queries) {
      query.attend(tile,
                   [&](int key) { return query.score_bias(index * p.tile_keys + key, entry == BlockMask::kMixed); });
    }
  }
}

void attend_sparsely(const Params& p, const Work& work, std::vector<Query>& queries) {
  const std::uint32_t* visits = p.sparse.visits + work.first_word;
  const auto visited = [&](int index) { return (visits[index / 32] >> (index % 32) & 1U) != 0; };
  Tile tile;
  for (int index = 32 * p.visit_words - 1; index >= 0; --index) {
    if (!visited(index)) continue;
    tile.unpack(p, work.local_head, index);
    const int first = (index - sparse::first_summary_tile(p)) * 32;
    const auto bias = [&](int run) {
      return first >= 0 && visited(first + run / sparse::kRunsPerTile) ? -kInfinity : 0;
    };
    for (Query& query : queries) index == sparse::term_tile(p) ? query.add_term(tile) : query.attend(tile, bias);
  }
}

}  // namespace

void attend(const Params& p) {
  for (std::uint32_t block = p.first_block; block < p.first_block + p.blocks; ++block) {
    const Work work = p.sparse.jobs != nullptr ? p.sparse.jobs[block].work(p) : listed_work(p, block);
    std::vector<Query> queries;
    for (std::int64_t row = work.first_row; row < std::min(work.first_row + p.block_rows, p.shape.queries); ++row) {
      queries.emplace_back(p, work, row);
    }
    (p.sparse.visits != nullptr ? attend_sparsely : attend_densely)(p, work, queries);
    for (const Query& query : queries) query.finish();
  }
}

void make_block_mask(const Params& p) {
  for (std::uint32_t index = 0; index < block_mask_size(p); ++index) {
    const MaskPatch patch(p, index);
    bool shown = false;
    bool read = false;
    for (int row = 0; row < patch.rows; ++row) {
      for (int key = 0; key < patch.keys; ++key) {
        const float bias = read_mask(p, patch.batch, patch.head, patch.first_row + row, patch.first_key + key);
        shown |= bias != -kInfinity;
        read |= read_by_attention(p, bias);
      }
    }
    p.block_mask[index] = block_mask_entry(shown, read);
  }
}

void list_tiles(const Params& p) {
  for (std::uint32_t block = 0; block < p.group_heads * p.row_blocks; ++block) {
    const Work work = listed_work(p, block);
    std::uint32_t* visits = p.sparse.visits + work.first_word;
    std::fill_n(visits, p.visit_words, 0);
    for (int tile = 0; tile < p.tiles; ++tile) visits[tile / 32] |= (is_listed(p, work, tile) ? 1U : 0U) << (tile % 32);
  }
}

void merge(const Params& p) {
  for (std::int64_t index = 0; index < MergedRow::count(p); ++index) {
    const MergedRow row(p, index);
    const auto partial = [&](int split) { return row.first_partial + split * p.shape.queries; };
    float top = kLowestLogit;
    for (int split = 0; split < p.splits; ++split) top = std::fmax(top, p.partial_lse[partial(split)]);
    Row sums{};
    float total = 0;
    for (int split = 0; split < p.splits; ++split) {
      const float weight = std::exp(p.partial_lse[partial(split)] - top);
      total += weight;
      for (std::int64_t c = 0; c < p.shape.dim; ++c)
        sums[c] += weight * p.partial_out[partial(split) * p.padded_dim + c];
    }
    std::byte* out = p.out.row(row.head.batch, row.head.index, row.row);
    for (std::int64_t c = 0; c < p.shape.dim; ++c)
      store(out + c * element_bytes(p.out.dtype), p.out.dtype, total == 0 ? 0 : sums[c] / total);
    if (p.lse != nullptr) *lse_of(p, row.head.batch, row.head.index, row.row) += top + std::log(total);
  }
}

}  // namespace keel::reference
