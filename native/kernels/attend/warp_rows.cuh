// All that the portable and Hopper kernels share: everything but the two matrix products.
#pragma once

#include "kernels/attend/ring.cuh"
#include "kernels/attend/softmax.cuh"
#include "kernels/attend/tile_iterator.cuh"
#include "kernels/variants.h"

namespace keel {

// The kinds of tile, in a sparse block's order. Each has its own code, so that the first two cost the keys nothing.
struct OfSummaries {};
struct OfTerm {};
struct OfKeys {};

// A warp's 16 rows, from their scores to the sums that become the output.
template <Variant kVariant>
struct WarpRows {
  static constexpr Format kFormat = kVariant.format;
  static constexpr int kDim = kFormat.dim;
  static constexpr int kKeys = kFormat.keys();
  static constexpr Counting kCounting =
      kFormat.precise ? Counting::kPrecise : (kVariant.masked ? Counting::kFractions : Counting::kPlain);
  static constexpr bool kShortLag =  // Measured.
      kVariant.family == Family::kHopper ? kVariant.masked : kVariant.bulk && !kVariant.masked && !kVariant.sparse;
  static constexpr int kLag = kShortLag && kDim == 128 ? 16 : 32;
  // Where a second copy of `add` would spill, gains are counted in a pass of their own.
  static constexpr bool kTwoAdds = kDim < 256;

  Softmax<kDim, kFormat.precise> softmax;
  const std::byte* mask_plane = nullptr;
  int first_row = 0;
  std::uint32_t first_word = 0;

  KEEL_DEVICE WarpRows(const Params& p, const Work& work) : first_word(work.first_word) {
    if constexpr (kVariant.masked) {
      mask_plane = p.mask.row(work.batch, work.head, 0);
      first_row = static_cast<int>(work.first_row);
    }
  }

  // Takes in a tile. `multiply_values(weights, rescale)` is to add the product of the weights and V to the softmax.
  template <class Multiply>
  KEEL_DEVICE void attend(OfKeys /*kind*/, Scores<kKeys>& scores, const Tile& tile, const Params& p, Visit visit,
                          Multiply multiply_values) {
    const ScoreMask<kKeys> mask{p, mask_plane, first_row, visit.tile * kKeys, visit.mixed};
    const bool masked = kVariant.masked && mask.matters();
    auto [exponents, doubtful] = estimate(scores, tile, visit.tile);

    // A warp starts no product from here to its first weights, so all that is rare lies behind one branch.
    const bool gains = !kFormat.precise && tile.has(kValueGains);
    if (doubtful | masked | gains) [[unlikely]] {
      if (doubtful | masked) [[unlikely]] {
        if (masked) {
          exponents = scores.masked_exponents(tile.after_scales(tile.has(kKeyScales)), mask);
        } else if (tile.has(kKeyScales)) {
          exponents = scores.general_exponents(tile.after_scales(true));
        }
        if (softmax.needs_room(exponents.top, visit.tile)) softmax.make_room(exponents.top);
      }
      if (gains) {
        Weights<kKeys, Counting::kGains> weights(scores, exponents, tile);
        if constexpr (kTwoAdds) return add(weights, exponents, tile, multiply_values);
        count_gains(weights, exponents, tile);
      }
    }
    add(Weights<kKeys, kCounting>(scores, exponents, tile), exponents, tile, multiply_values);
  }

  template <class Multiply>
  KEEL_DEVICE void attend(OfSummaries /*kind*/, Scores<kKeys>& scores, const Tile& tile, const Params& p, Visit visit,
                          Multiply multiply_values) {
    // A band of 8 summaries stands for two tiles, and a lane's two for half of one.
    const std::uint32_t kept =
        __ldg(p.sparse.visits + (first_word + (visit.tile - sparse::first_summary_tile(p)))) >> (quad_lane() / 2);
    const Exponents exponents = scores.summary_exponents(tile, kept);
    if (softmax.needs_room(exponents.top, visit.tile)) softmax.make_room(exponents.top);
    if (tile.has(kValueGains)) [[unlikely]]
      count_gains({scores, exponents, tile}, exponents, tile);
    add(Weights<kKeys, kCounting>(scores, exponents, tile), exponents, tile, multiply_values);
  }

  KEEL_DEVICE void attend(OfTerm /*kind*/, Scores<kKeys>& scores, const Tile& tile, const Params& /*p*/,
                          Visit /*visit*/, auto /*multiply_values*/) {
    scores.to_logits(tile);
    softmax.add_to_mean([&](int row, int i) { return scores.at(i / 2, 2 * row + i % 2) + tile.header.bias; });
  }

 private:
  struct Estimate {
    Exponents exponents;
    bool doubtful;  // In some lane of the warp they may be wrong, or the sums need room.
  };

  // Each set of key terms has a straight stretch of code of its own.
  KEEL_DEVICE Estimate estimate(Scores<kKeys>& scores, const Tile& tile, int index) const {
    if constexpr (!kFormat.precise) {
      if (!tile.has(kKeyScales | kKeyBiases)) [[likely]]
        return estimate_with<false, false>(scores, tile, index);
      if (!tile.has(kKeyScales)) return estimate_with<false, true>(scores, tile, index);
    }
    if (!tile.has(kKeyBiases)) [[likely]]
      return estimate_with<true, false>(scores, tile, index);
    return estimate_with<true, true>(scores, tile, index);
  }

  template <bool kScales, bool kBiases>
  KEEL_DEVICE Estimate estimate_with(Scores<kKeys>& scores, const Tile& unscaled, int index) const {
    const Tile tile = unscaled.after_scales(kScales);
    if constexpr (kScales) scores.take_scales(tile);
    if constexpr (kBiases) scores.take_biases(tile);
    const float own[2] = {scores.own_largest(0), scores.own_largest(1)};
    const Exponents exponents = scores.plain_exponents(own, tile);
    const bool crowded = softmax.crowded({tile.logit(own[0], 0), tile.logit(own[1], 1)}, index);
    return {exponents, __any_sync(ptx::kWholeWarp, crowded | (kScales && scores.beyond_plain(own, tile))) != 0};
  }

  KEEL_DEVICE void add(auto weights, const Exponents& exponents, const Tile& tile, auto multiply_values) {
    const Rescale rescale = softmax.rescale_for(exponents.top, tile.header.value_scale);
    weights.template round<kLag>();
    multiply_values(weights, rescale);
    softmax.count(weights, rescale);
  }

  KEEL_DEVICE void count_gains(Weights<kKeys, Counting::kGains> weights, const Exponents& exponents, const Tile& tile) {
    weights.keep_apart();
    weights.round();
    softmax.count_unrounded(weights.unrounded, softmax.rescale_for(exponents.top, tile.header.value_scale));
  }
};

}  // namespace keel
