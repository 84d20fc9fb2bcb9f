// The twin of kernels/pack/tiles.cuh.
#include <algorithm>
#include <vector>

#include "kernels/select/group/grouping.h"
#include "reference/reference.h"
#include "reference/rows.h"

namespace keel::reference {
namespace {

class TilePacker {
 public:
  TilePacker(const Params& p, std::uint32_t head)
      : p_(p),
        order_(p.sparse.orders != nullptr ? sparse::RowList(p, head, sparse::kKeySide).order(p) : nullptr),
        format_(format_of(p)),
        head_(p, head),
        statistics_(format_.statistics(p, head)),
        centred_(statistic(kCentred, 0) != 0),
        rows_(p.tile_keys),
        peaks_(p.tile_keys),
        biases_(p.tile_keys),
        logits_(p.tile_keys),
        apart_(p.tile_keys) {
    for (int c = 0; c < format_.dim; ++c) {
      axes_[0][c] = statistic(kQueryAxis, c) * statistic(kQueryFactor, c);
      axes_[1][c] = (statistic(kQueryMean, c) - statistic(kQueryCentre, c)) * statistic(kQueryFactor, c);
    }
    float squares = 0;
    for (Row& axis : axes_) {
      rotate({axis.data(), static_cast<std::size_t>(format_.dim)});
      for (const float x : axis) squares += x * x / static_cast<float>(format_.dim);
    }
    gain_ = ErrorFeedback::gain(p, squares, statistic(kQuerySize, 0));
  }

  void pack(std::byte* tile, std::int64_t first_key) {
    tile_ = tile;
    first_key_ = first_key;
    header_ = {};
    for (int key = 0; key < p_.tile_keys; ++key) biases_[key] = key_bias(p_, head_, row_of(key));
    if (p_.causal && std::ranges::any_of(biases_, steep)) {
      for (float& bias : biases_) bias = bias == -kInfinity ? bias : 0;
    }
    pack_keys();
    fold_biases();
    pack_values();

    float top = -kInfinity;
    for (int key = 0; key < p_.tile_keys; ++key) top = apart_[key] ? top : std::fmax(top, biases_[key]);
    header_.bias = top == -kInfinity ? 0 : top;
    for (int key = 0; key < p_.tile_keys; ++key) {
      write_term(kBiasTerm, key, bias_term(biases_[key] - header_.bias));
      if (biases_[key] != header_.bias) header_.flags |= kKeyBiases;
    }
    std::memcpy(tile + format_.header_offset(), &header_, sizeof header_);
  }

 private:
  float statistic(Statistic which, int c) const { return statistics_[which * format_.dim + c]; }

  std::int64_t row_of(int key) const {
    const std::int64_t position = first_key_ + key;
    return order_ != nullptr && position < p_.shape.keys ? order_[position] : position;
  }

  void write_term(KeyTerm which, int key, float term) {
    store(tile_ + format_.terms_offset() + std::ptrdiff_t{2} * (which * p_.tile_keys + key), DType::kFloat16, term);
  }

  // Loads and transforms the visible rows. One that is not finite becomes zeros with a NaN bias.
  template <class Transform>
  Spread survey(const View& view, bool there, Transform transform) {
    for (int key = 0; key < p_.tile_keys; ++key) {
      Row& row = rows_[key];
      row = {};
      peaks_[key] = -1;
      if (!(biases_[key] > -kInfinity)) continue;
      row = load_row(there ? head_.row(p_, view, row_of(key)) : nullptr, view, p_.shape.dim);
      const std::span<float> used(row.data(), format_.dim);
      transform(used, key);
      if (const float size = peak(used); is_finite(size)) {
        peaks_[key] = size;
      } else {
        row = {};
        biases_[key] = kNaN;
      }
    }
    return spread_of(peaks_);
  }

  void write_codes(std::ptrdiff_t offset, int key, float factor) {
    auto* codes = reinterpret_cast<std::int8_t*>(tile_ + offset) + std::ptrdiff_t{key} * format_.dim;
    const int dim = format_.dim;
    const Row row = rows_[key];
    for (int c = 0; c < dim; ++c) codes[c] = static_cast<std::int8_t>(rounded(row[c] * factor));
  }

  void pack_keys() {
    const Spread spread = survey(p_.k, true, [&](std::span<float> row, int key) {
      logits_[key] = biases_[key];
      for (int c = 0; c < format_.dim; ++c) {
        row[c] = (row[c] - statistic(kKeyMean, c)) * statistic(kKeyFactor, c);
        logits_[key] += row[c] * statistic(kKeyLogit, c);
      }
      if (centred_) biases_[key] = logits_[key];
      rotate(row);
    });
    const bool feeds_back = ErrorFeedback::pays(p_, statistic(kQuerySize, 0), statistic(kAxisSize, 0));
    const bool own_scales = format_.precise || spread.uneven_keys(p_, statistic(kQuerySize, 0));
    if (own_scales) header_.flags |= kKeyScales;
    header_.key_scale = spread.largest / kLargestCode;
    for (int key = 0; key < p_.tile_keys; ++key) {
      const float scale = own_scales ? as_float16(relative_scale(std::max(peaks_[key], 0.F), spread.largest)) : 1;
      write_term(kScaleTerm, key, scale);
      apart_[key] = centred_ && spread.bias_apart(p_, peaks_[key]);
      const float factor = factor_for(scale * spread.largest, kLargestCode);
      std::array<ErrorFeedback, 4> lanes;  // Of a quad. See kernels/row.cuh.
      for (int c = 0; feeds_back && c < format_.dim; ++c) {
        rows_[key][c] = lanes.at(c % 32 / 8).round(rows_[key][c] * factor, axes_[0][c] * gain_, axes_[1][c] * gain_);
      }
      write_codes(0, key, feeds_back ? 1 : factor);
    }
  }

  void fold_biases() {
    kept_.assign(biases_.size(), 1);
    const auto [lowest, top] = std::ranges::minmax(biases_);
    if (!p_.folds_biases || !std::ranges::all_of(biases_, is_finite) || !foldable(lowest, top)) return;
    header_.flags |= kFractions;
    for (int key = 0; key < p_.tile_keys; ++key) {
      kept_[key] = fraction_for(biases_[key] - top);
      biases_[key] = top;
    }
  }

  // Each key's weight for the mean query, relative to the largest. Zeros where sinks are not looked for.
  std::vector<float> mean_query_weights() const {
    std::vector<float> weights(p_.tile_keys);
    if (format_.precise || p_.packs_summaries) return weights;
    float top = kLowestLogit;
    for (int key = 0; key < p_.tile_keys; ++key) top = peaks_[key] < 0 ? top : std::fmax(top, logits_[key]);
    for (int key = 0; key < p_.tile_keys; ++key) weights[key] = peaks_[key] < 0 ? 0 : std::exp2(logits_[key] - top);
    return weights;
  }

  void pack_values() {
    const bool there = has_values(p_, static_cast<int>(first_key_ / p_.tile_keys));
    const Spread spread = survey(p_.v, there, [&](std::span<float> row, int /*key*/) {
      for (int c = 0; c < format_.dim; ++c) row[c] *= statistic(kValueFactor, c);
    });
    const std::vector<float> weights = mean_query_weights();
    SinkTest sinks;
    for (int key = 0; key < p_.tile_keys; ++key) sinks.add(weights[key], peaks_[key]);
    const bool sink = sinks.has_sink(p_, spread);
    const float headroom = sink ? sinks.headroom(spread) : 1;
    const bool uneven = !format_.precise && (spread.uneven_values(p_.packs_summaries) || sink);
    if (uneven) header_.flags = (header_.flags | kValueGains) & ~std::uint32_t{kFractions};
    const float code = format_.precise ? 1 : value_code((header_.flags & kFractions) != 0);
    header_.value_scale = spread.largest * headroom / code;
    for (int key = 0; key < p_.tile_keys; ++key) {
      const float gain = uneven ? value_gain(spread, peaks_[key], headroom, weights[key]) : 1;
      const float factor = factor_for(spread.largest * headroom / gain, code) * kept_[key];
      biases_[key] -= std::log2(gain);
      write_term(kExcessGainTerm, key, gain * kept_[key] - 1);
      if (format_.precise) {
        std::byte* halves = tile_ + format_.values_offset() + std::ptrdiff_t{2} * key * format_.dim;
        for (std::ptrdiff_t c = 0; c < format_.dim; ++c) store(halves + 2 * c, DType::kFloat16, rows_[key][c] * factor);
      } else {
        write_codes(format_.values_offset(), key, factor);
      }
    }
  }

  const Params& p_;
  const std::uint32_t* order_;
  Format format_;
  Head head_;
  const float* statistics_;
  bool centred_;  // The queries are, so their mean's logits go into the biases.
  std::byte* tile_ = nullptr;
  std::int64_t first_key_ = 0;
  std::array<Row, 2> axes_{};
  float gain_ = 0;  // Of those.
  TileHeader header_{};
  std::vector<Row> rows_;
  std::vector<float> peaks_;  // Negative for a row that is left out.
  std::vector<float> biases_;
  std::vector<float> logits_;  // The mean query's, with the biases.
  std::vector<bool> apart_;    // See `Spread::bias_apart`.
  std::vector<float> kept_;    // The fraction of a key's weight that is folded into its value.
};

}  // namespace

void pack_tiles(const Params& p) {
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    TilePacker packer(p, head);
    for (std::int64_t tile = 0; tile < p.tiles; ++tile)
      packer.pack(format_of(p).tile(p, head, tile), tile * p.tile_keys);
  }
}

}  // namespace keel::reference
