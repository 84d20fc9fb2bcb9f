// The kernels that choose a sparse call's tiles.
#include "kernels/select/route/budget.cuh"
#include "kernels/select/route/pilot.cuh"
#include "kernels/select/route/rank.cuh"

using namespace keel::sparse;

#define KEEL_ROUTE_KERNELS(dim)                                           \
  KEEL_KERNEL(average_##dim, kAverageThreads, 4, average_queries<dim>(p)) \
  KEEL_KERNEL(rank_##dim, 2 * kRoutingRows, 1, Ranking<dim>::run(p))      \
  KEEL_KERNEL(pilot_##dim, 2 * kRoutingRows, 1, Piloting<dim>::run(p))

KEEL_ROUTE_KERNELS(64)
KEEL_ROUTE_KERNELS(128)
KEEL_KERNEL(ladder, kLadderThreads, 8, Ladder::climb(p))
KEEL_KERNEL(cut, kCutThreads, 1, choose_cut(p))
KEEL_KERNEL(select, kSelectThreads, 1, select_tiles(p))
