// The kernels that pack a sparse call's keys and choose its tiles.
#include "kernels/quantise/tiles.cuh"
#include "kernels/sparse/budget.cuh"
#include "kernels/sparse/pilot.cuh"
#include "kernels/sparse/rank.cuh"
#include "kernels/sparse/summaries.cuh"

using namespace keel::sparse;

#define KEEL_ROUTE_KERNELS(dim)                                                                                     \
  KEEL_KERNEL(summarise_##dim, 2 * kTileKeys, 2, keel::quantise::TilePacker<dim, false, Summariser<dim>>(p).pack()) \
  KEEL_KERNEL(average_##dim, kGroupThreads, 4, average_queries<dim>(p))                                             \
  KEEL_KERNEL(rank_##dim, 2 * kRoutingRows, 1, Ranking<dim>::run(p))                                                \
  KEEL_KERNEL(pilot_##dim, 2 * kRoutingRows, 1, Piloting<dim>::run(p))

KEEL_ROUTE_KERNELS(64)
KEEL_ROUTE_KERNELS(128)
KEEL_KERNEL(ladder, kLevels, 8, Ladder::climb(p))
KEEL_KERNEL(cut, kCutThreads, 1, choose_cut(p))
KEEL_KERNEL(select, kSelectThreads, 1, select_tiles(p))
