// Attention with mma.sync, for every card from sm_75 on.
#pragma once

#include "kernels/attend/warp_rows.cuh"
#include "kernels/portable/products.cuh"
#include "kernels/turing/stage.cuh"

namespace keel::portable {

template <Variant kVariant>
class Block {
  static_assert(kVariant.shared_bytes() <= 99 * 1024, "GeForce cards have 99 KB for a block");
  static_assert(kVariant.stages >= 2, "a tile is loaded while warps read the one before it");

  using Rows = WarpRows<kVariant>;
  static constexpr int kDim = Rows::kDim;
  static constexpr int kKeys = Rows::kKeys;

 public:
  KEEL_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) std::byte shared[];
    const Loader<kVariant> ring(shared);
    __syncthreads();

    // Loading Q takes nearly every register, so whatever the loop needs is worked out afterwards.
    const Queries<kDim> queries = start(p, ring);
    const Work work = work_of<kVariant>(p, p.first_block + ptx::block_index_again());
    Rows rows(p, work);
    TileIterator<kVariant> iterator(p, work);
    // The widest rows and the smallest blocks leave one register to find the head's tiles by, and a pointer takes two.
    constexpr bool kByIndex = (kDim == 256 || kVariant.listed()) && !kSingleStage<kVariant>;
    const std::byte* tiles = Format(kVariant.format).tile(p, kByIndex ? 0 : work.local_head, 0);
    const int first_tile = kByIndex ? uniform(static_cast<int>(work.local_head) * p.head_tiles) : 0;
    const int warp = uniform_warp_index();
    PipelineState<kVariant.stages> state;
    Visit visit = iterator.next();
    if (!kVariant.sparse && visit && ring.fills(warp, 0)) ring.fill(state, tiles, first_tile + visit.tile);
    const Products<kVariant.format> products;

    bool arrived = false;
    const auto step = [&](auto kind) {
      const Visit next = iterator.next();
      Scores<kKeys> scores;
      const auto multiply_keys = [&] { products.multiply_keys(scores, queries, ring.address(state)); };
      if constexpr (kSingleStage<kVariant>) {
        ring.advance(tiles, visit.tile, next.tile, multiply_keys);
      } else {
        const auto fill_next = [&] {
          if (ring.fills(warp, visit.tile) && next) ring.fill(state.next(), tiles, first_tile + next.tile);
        };
        // Sparse blocks do not read the same tiles in step, so theirs are less often in cache and are asked for sooner.
        // The condition always holds. With no branch between the products and the softmax, ptxas makes the loop 5%
        // slower.
        const bool sooner = kVariant.sparse && !p.beside_attention;
        if (sooner) fill_next();
        if (!arrived) ring.acquire(state);
        multiply_keys();
        if (!sooner) fill_next();
      }
      const Tile tile(kVariant.format, ring.pointer(state), queries.scale);
      rows.attend(kind, scores, tile, p, visit, [&](const auto& weights, const Rescale& rescale) {
        products.multiply_values(weights.codes, ring.address(state), p,
                                 [&](int band, const auto& product) { rows.softmax.add(band, product, rescale); });
        arrived = ring.arrived(state.next());
      });
      ring.release(state);
      state = state.next();
      visit = next;
    };
    if constexpr (kVariant.sparse) {
      while (visit.tile > sparse::term_tile(p)) step(OfSummaries{});
      if (visit.tile == sparse::term_tile(p)) step(OfTerm{});
      arrived = false;
    }
    while (visit) step(OfKeys{});
    const Work again = work_of<kVariant>(p, p.first_block + ptx::block_index_again());
    rows.softmax.finish(p, again, Format(kVariant.format).statistics(p, again.local_head) + kValueScale * kDim);
  }

 private:
  // A sparse block is short, so all that it will wait for is started at once. So is Q for a block to come.
  KEEL_DEVICE static Queries<kDim> start(const Params& p, const Loader<kVariant>& ring) {
    const Work work = work_of<kVariant>(p, p.first_block + blockIdx.x);
    if constexpr (!kVariant.sparse) return load_queries<kDim>(p, work);
    const Work later = later_work(p);
    const float* statistics = Format(kVariant.format).statistics(p, work.local_head);
    if (threadIdx.x < kStatistics * kDim / 8) ptx::prefetch_to_l1(statistics + threadIdx.x * 8);
    const QueryRows own(p, work), coming(p, later);
    const Visit first = TileIterator<kVariant>(p, work).next();
    if (first && ring.fills(uniform_warp_index(), 0))
      ring.fill({}, Format(kVariant.format).tile(p, work.local_head, 0), first.tile);

    // Two warps of a scheduler that start together want the same unit at the same time, for many tiles. So the second
    // quantises its rows once the first has finished, under that one's first product.
    const auto pass_turn = [](bool second) {
      if (!KEEL_TURING && (uniform_warp_index() >= 4) == second) ptx::named_sync(1, kVariant.threads());
    };
    Queries<kDim> queries;
    queries.template load<2>(p, work, own, statistics + kQueryCentre * kDim, [&] { pass_turn(true); });
    pass_turn(false);
    coming.prefetch<kDim>(p, later);
    return queries;
  }
};

}  // namespace keel::portable
