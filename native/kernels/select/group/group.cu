// The kernels that put like rows together.
#include "kernels/select/group/basis.cuh"
#include "kernels/select/group/project.cuh"
#include "kernels/select/group/unit.cuh"
#include "kernels/select/route/routing.h"

using namespace keel::sparse;

#define KEEL_GROUP_KERNELS(dim)                                        \
  KEEL_KERNEL(covariance_##dim, 2 * dim, 1, gather_covariance<dim>(p)) \
  KEEL_KERNEL(basis_##dim, kGroupThreads, 1, Basis<dim>::find(p))      \
  KEEL_KERNEL(project_##dim, kGroupThreads, 2, project<dim>(p))

KEEL_GROUP_KERNELS(64)
KEEL_GROUP_KERNELS(128)
KEEL_KERNEL(halve, kMostHalveThreads, 1, halve(p))
KEEL_KERNEL(halve_unit, 64, 10, halve_unit(p))  // For 20 blocks of 32 threads, which is more than sm_86 accepts.
KEEL_KERNEL(draw, 512, 1, draw_pilot(p, blockIdx.x, static_cast<int>(threadIdx.x)))
