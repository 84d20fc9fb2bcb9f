// Programmatic dependent launch, by which a launch marked `early` starts before the one ahead of it has ended.
// Plan::launches says who waits for what. In an ordinary launch these do nothing.
#pragma once

#include "kernels/params.h"

namespace keel::ptx {

// Waits until the launch ahead has ended. What it wrote must not be read with __ldg, which may move above the wait.
KEEL_DEVICE void await_previous_launch() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next launch may start once every block of this one has called this or ended.
KEEL_DEVICE void release_next_launch() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace keel::ptx
