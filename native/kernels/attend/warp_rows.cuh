// All that the portable and Hopper kernels share: everything but the two matrix products.
#pragma once

#include "kernels/attend/queries.cuh"
#include "kernels/attend/ring.cuh"
#include "kernels/attend/softmax.cuh"
#include "kernels/attend/walk.cuh"
#include "kernels/variants.h"

namespace keel {

// A warp's 16 rows, from the loading of Q to the writing of the output.
template <Variant kVariant>
struct WarpRows {
  static constexpr Format kFormat = kVariant.format;
  static constexpr int kDim = kFormat.dim;
  static constexpr int kKeys = kFormat.keys();
  static constexpr int kTileBytes = kFormat.tile_bytes();
  using TileRing = Ring<kVariant.stages, kTileBytes, kVariant.warps * 32, kVariant.bulk>;
  using TileTurn = Turn<kVariant.stages>;
  static_assert(kVariant.ring_offset() + TileRing::kBytes == kVariant.shared_bytes());

  Queries<kDim> queries;
  Softmax<kDim, kFormat.precise> softmax;

  KEEL_DEVICE WarpRows(const Params& p, const Work& work) {
    queries.load(p, work, Format(kVariant.format).statistics(p, work.slot), work.first_row + warp_index() * 16);
  }

  // Turns the dot products with the `index`th tile, which lies at `tile`, into its weights.
  KEEL_DEVICE void weigh(Weights<kKeys, kFormat.precise>& weights, Scores<kKeys>& scores, const Params& p,
                         const Work& work, const Walk<kVariant.masked>& walk, int index, const std::byte* tile) {
    const TileHeader header = *reinterpret_cast<const TileHeader*>(tile + kFormat.header_offset());
    const std::byte* terms = tile + kFormat.terms_offset();
    const ScoreMask mask{p, work, work.first_row + (kVariant.masked ? uniform_warp_index() * 16 : 0),
                         std::int64_t{index} * kKeys, walk.mixed(index)};
    const Exponents exponents = scores.template exponents<kVariant.masked>(queries.scale, header, terms, mask);
    softmax.weigh(weights, scores, exponents, header, terms, tidy_at(index));
  }

  KEEL_DEVICE void finish(const Params& p) {
    const Work work(p, p.first_block + ptx::block_index_again());
    softmax.finish(p, work, Format(kVariant.format).statistics(p, work.slot), work.first_row + warp_index() * 16);
  }
};

}  // namespace keel
