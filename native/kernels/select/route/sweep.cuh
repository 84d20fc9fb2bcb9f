// The loop of the routing kernels: a block's queries against a run of tiles.
#pragma once

#include "kernels/portable/products.cuh"
#include "kernels/select/route/routing.h"
#include "kernels/turing/stage.cuh"

namespace keel::sparse {

template <int kDim>
class Sweep {
  static constexpr Variant kVariant = routing_variant(kDim);

 public:
  portable::Products<kVariant.format> products;

  // Starts to load the first tile.
  KEEL_DEVICE Sweep(const Params& p, const Work& work, int first_tile)
      : ring_(memory()), tiles_(Format{kDim, false}.tile(p, work.local_head, 0)) {
    __syncthreads();
    ring_.fill(state_, tiles_, first_tile);
    queries_ = portable::load_queries<kDim>(p, work);
  }

  // Calls `use(scores, tile, its address)` on the `index`th tile, which is loading, and meanwhile loads `next`, unless
  // negative.
  template <class Use>
  KEEL_DEVICE void step(int index, int next, Use use) {
    Scores<kTileKeys> scores;
    const auto multiply_keys = [&] { products.multiply_keys(scores, queries_, ring_.address(state_)); };
    if constexpr (kSingleStage<kVariant>) {
      ring_.advance(tiles_, index, next, multiply_keys);
    } else {
      if (next >= 0) ring_.fill(state_.next(), tiles_, next);
      ring_.acquire(state_);
      multiply_keys();
    }
    use(scores, Tile({kDim, false}, ring_.pointer(state_), queries_.scale), ring_.address(state_));
    ring_.release(state_);
    state_ = state_.next();
  }

 private:
  KEEL_DEVICE static std::byte* memory() {
    extern __shared__ __align__(128) std::byte shared[];
    return shared;
  }

  Loader<kVariant> ring_;
  const std::byte* tiles_;
  PipelineState<kVariant.stages> state_;
  Queries<kDim> queries_;
};

}  // namespace keel::sparse
