// The kernels that put like rows together.
#include "kernels/select/group/basis.cuh"
#include "kernels/select/group/halve.cuh"
#include "kernels/select/group/project.cuh"
#include "kernels/select/group/subtree.cuh"
#include "kernels/select/route/routing.h"

using namespace keel::sparse;

#define KEEL_GROUP_KERNELS(dim)                                        \
  KEEL_KERNEL(covariance_##dim, 2 * dim, 1, gather_covariance<dim>(p)) \
  KEEL_KERNEL(basis_##dim, kGroupThreads, 1, Basis<dim>::find(p))      \
  KEEL_KERNEL(project_##dim, kGroupThreads, 2, project<dim>(p))

KEEL_GROUP_KERNELS(64)
KEEL_GROUP_KERNELS(128)
KEEL_KERNEL(halve, kMostHalveThreads, 1, halve(p))
KEEL_KERNEL(subtree, kSubtreeThreads, 3, halve_subtree(p))
KEEL_KERNEL(draw, 512, 1, draw_pilot(p, blockIdx.x, static_cast<int>(threadIdx.x)))
