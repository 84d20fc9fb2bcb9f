#include "kernels/pack/statistics.cuh"
#include "kernels/pack/summaries.cuh"
#include "kernels/pack/term.cuh"
#include "kernels/pack/tiles.cuh"

using namespace keel;

// `blocks` on each multiprocessor keep enough reads in flight.
#define KEEL_PACK_KERNELS(dim, blocks)                                                                         \
  KEEL_KERNEL(statistics_##dim, kStatisticsThreads, 1, pack::gather_statistics<dim>(p))                        \
  KEEL_KERNEL(pack_##dim, (Format{dim, false}.pack_threads()), blocks, pack::TilePacker<dim, false>(p).pack()) \
  KEEL_KERNEL(pack_precise_##dim, (Format{dim, true}.pack_threads()), blocks, pack::TilePacker<dim, true>(p).pack())

KEEL_PACK_KERNELS(64, 3)
KEEL_PACK_KERNELS(128, 2)
KEEL_PACK_KERNELS(256, 2)

#define KEEL_SUMMARY_KERNELS(dim)                                              \
  KEEL_KERNEL(summarise_##dim, 2 * sparse::kTileKeys, 2,                       \
              pack::TilePacker<dim, false, sparse::Summariser<dim>>(p).pack()) \
  KEEL_KERNEL(moments_##dim, 2 * dim, 2, sparse::gather_moment<dim>(p))        \
  KEEL_KERNEL(term_##dim, sparse::kTermThreads, 1, sparse::make_term<dim>(p))

KEEL_SUMMARY_KERNELS(64)
KEEL_SUMMARY_KERNELS(128)
