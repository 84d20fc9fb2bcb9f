#include "kernels/quantise/statistics.cuh"
#include "kernels/quantise/tiles.cuh"

#define KEEL_QUANTISE_KERNELS(dim, blocks)                                                                       \
  extern "C" __global__ __launch_bounds__(keel::kStatisticsThreads) void keel_statistics_##dim(                  \
      const __grid_constant__ keel::Params p) {                                                                  \
    keel::quantise::gather_statistics<dim>(p);                                                                   \
  }                                                                                                              \
  extern "C" __global__ __launch_bounds__((keel::Format{dim, false}.pack_threads()),                             \
                                          blocks) void keel_pack_##dim(const __grid_constant__ keel::Params p) { \
    keel::quantise::TilePacker<dim, false>(p).pack();                                                            \
  }                                                                                                              \
  extern "C" __global__ __launch_bounds__(                                                                       \
      (keel::Format{dim, true}.pack_threads()),                                                                  \
      blocks) void keel_pack_##dim##_precise(const __grid_constant__ keel::Params p) {                           \
    keel::quantise::TilePacker<dim, true>(p).pack();                                                             \
  }

// The second argument is how many blocks a multiprocessor must hold, to keep enough reads in flight.
KEEL_QUANTISE_KERNELS(64, 3)
KEEL_QUANTISE_KERNELS(128, 2)
KEEL_QUANTISE_KERNELS(256, 2)
