// All that the portable and Hopper kernels share: everything but the two matrix products.
#pragma once

#include "kernels/attend/ring.cuh"
#include "kernels/attend/softmax.cuh"
#include "kernels/attend/walk.cuh"
#include "kernels/variants.h"

namespace keel {

// Zero, though the compiler cannot tell. Adding `x * zero` to an operand makes its instruction wait for x.
KEEL_DEVICE std::uint32_t hidden_zero(const Params& p) { return static_cast<std::uint32_t>(p.shape.dim >> 32U); }

// A warp's 16 rows, from their scores to the sums that become the output.
template <Variant kVariant>
struct WarpRows {
  static constexpr Format kFormat = kVariant.format;
  static constexpr int kDim = kFormat.dim;
  static constexpr int kKeys = kFormat.keys();

  Softmax<kDim, kFormat.precise> softmax;
  const std::byte* mask_plane = nullptr;
  int first_row = 0;

  KEEL_DEVICE WarpRows(const Params& p, const Work& work) {
    if constexpr (kVariant.masked) {
      mask_plane = p.mask.row(work.batch, work.head, 0);
      first_row = static_cast<int>(work.first_row);
    }
  }

  // Readies the softmax for a tile whose header and terms lie in `stage`. Then calls `turn(weights, worth, count)`,
  // which is to round the weights, and then call `count()` and add their product with V in the order that suits it.
  template <class Turn>
  KEEL_DEVICE void attend(Scores<kKeys>& scores, const float (&query_scale)[2], const Params& p, Visit visit,
                          const std::byte* stage, Turn turn) {
    const TileHeader header = *reinterpret_cast<const TileHeader*>(stage + kFormat.header_offset());
    const std::byte* terms = stage + kFormat.terms_offset();
    const ScoreMask<kKeys> mask{p, mask_plane, first_row, visit.tile * kKeys, visit.mixed};
    const Exponents exponents = scores.template exponents<kVariant>(query_scale, header, terms, mask);
    const Worth worth = softmax.admit(exponents.top, header.value_scale, tidy_at(visit.tile));
    const auto run = [&](auto weights) {
      turn(weights, worth, [&] {
        softmax.count(weights, worth);
        if constexpr (kVariant.masked && !kFormat.precise && !decltype(weights)::kHasGains) {
          if ((header.flags & kShortfalls) == 0) return;
          softmax.count_unrounded({weights.shortfall(0) / -256, weights.shortfall(1) / -256}, worth);
        }
      });
    };
    const bool gains = !kFormat.precise && (header.flags & kValueGains) != 0;
    if constexpr (kVariant.family == Family::kPortable || (kVariant.masked && kDim == 64)) {
      // A second copy of the turn would make these kernels spill, so they count gains in a pass of their own.
      if (gains) [[unlikely]] {
        Weights<kKeys, false, true> weights(scores, exponents, terms);
        weights.keep_apart();
        weights.round();
        softmax.count_unrounded(weights.unrounded, worth);
      }
    } else if (gains) [[unlikely]] {
      return run(Weights<kKeys, false, true>(scores, exponents, terms));
    }
    run(Weights<kKeys, kFormat.precise, false>(scores, exponents, terms));
  }
};

}  // namespace keel
