// Programmatic dependent launch, by which a launch marked `early` starts before the one ahead of it has ended.
// In an ordinary launch these do nothing. A call's first launch is never early, so its inputs are always complete.
//
//   statistics             Releases at once.
//   pack                   Waits, then releases. So the attention behind it may read the statistics at once.
//   attention              Releases at once, and waits before it loads a tile.
//   pack beside attention  Writes nothing that is in use, so only its last block waits, at its end.
//   merge                  Waits.
//
// Every launch thus ends after the one ahead of it.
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
