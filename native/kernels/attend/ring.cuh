// Tiles on their way through shared memory.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/variants.h"

namespace keel {

// A place in a ring of kStages, and how often it has been round.
template <int kStages>
struct PipelineState {
  std::uint32_t stage = 0;
  std::uint32_t parity = 0;

  KEEL_DEVICE PipelineState next() const {
    return stage + 1 == kStages ? PipelineState{0, parity ^ 1U} : PipelineState{stage + 1, parity};
  }
};

// Each stage has a "full" and an "empty" barrier. Nothing makes the warps keep step, so they drift apart, and one's
// softmax runs under another's matrix products. With kBulk one warp fills a stage through TMA; without,
// all kReaders threads share the copy.
template <Variant kVariant>
class Ring {
  static constexpr int kStages = kVariant.stages;
  static constexpr int kStageBytes = kVariant.format.tile_bytes();
  static constexpr int kReaders = kVariant.warps * 32;
  static constexpr bool kBulk = kVariant.bulk;
  static constexpr int kOffset = kVariant.ring_offset();
  static_assert(kOffset + kStages * (kStageBytes + 16) == kVariant.shared_bytes());

 public:
  // The block must synchronise before it uses the ring.
  KEEL_DEVICE explicit Ring(std::byte* shared) : memory_(shared + kOffset), base_(ptx::shared_address(memory_)) {
    if (threadIdx.x != 0) return;
    for (std::uint32_t stage = 0; stage < kStages; ++stage) {
      ptx::barrier_init(full(stage), kBulk ? 1 : kReaders);
      ptx::barrier_init(empty(stage), kReaders);
    }
    if constexpr (kBulk) ptx::fence_async_proxy();
  }

  KEEL_DEVICE const std::byte* pointer(PipelineState<kStages> state) const {
    return memory_ + state.stage * kStageBytes;
  }
  KEEL_DEVICE std::uint32_t address(PipelineState<kStages> state) const { return base_ + state.stage * kStageBytes; }

  // Whether a warp has a part in a fill, given a tile index that changes between fills. With kBulk up to eight take
  // turns, since a single one would lag.
  KEEL_DEVICE static bool fills(int warp, int index) {
    return !kBulk || warp == (index & (kVariant.warps < 8 ? 3 : 7));
  }

  // Waits until the stage's last tile has been read, and starts to copy the `index`th of `tiles` into it.
  KEEL_DEVICE void fill(PipelineState<kStages> state, const std::byte* tiles, int index) const {
    const std::byte* tile = tiles + std::int64_t{index} * kStageBytes;
    wait(empty(state.stage), state.parity ^ 1U);
    if constexpr (kBulk) {
      if (ptx::elected()) {
        ptx::barrier_arrive_expecting(full(state.stage), kStageBytes);
        ptx::copy_bulk(address(state), tile, kStageBytes, full(state.stage));
      }
    } else {
      const std::uint32_t own = threadIdx.x * 16;
      KEEL_UNROLLED for (int offset = 0; offset < kStageBytes; offset += kReaders * 16) {
        const bool within = offset + kReaders * 16 <= kStageBytes || own < kStageBytes - offset;
        ptx::copy_16_bytes_if(within, address(state) + own + offset, tile + own + offset);
      }
      ptx::barrier_arrive_after_copies(full(state.stage));
    }
  }

  // True stands for `acquire`. Asked during the tile before, the answer costs no time.
  KEEL_DEVICE bool arrived(PipelineState<kStages> state) const {
    return ptx::barrier_passed(full(state.stage), state.parity);
  }
  KEEL_DEVICE void acquire(PipelineState<kStages> state) const { wait(full(state.stage), state.parity); }

  // A barrier orders accesses of one proxy only. Without the fence, TMA could overwrite what this thread still reads.
  KEEL_DEVICE void release(PipelineState<kStages> state) const {
    if constexpr (kBulk) ptx::fence_async_proxy();
    ptx::barrier_arrive(empty(state.stage));
  }

 private:
  KEEL_DEVICE std::uint32_t full(std::uint32_t stage) const { return base_ + kStages * kStageBytes + stage * 8; }
  KEEL_DEVICE std::uint32_t empty(std::uint32_t stage) const { return full(stage) + kStages * 8; }

  KEEL_DEVICE static void wait(std::uint32_t barrier, std::uint32_t parity) {
    while (!ptx::barrier_passed_soon(barrier, parity)) {
    }
  }

  std::byte* memory_;
  std::uint32_t base_;
};

}  // namespace keel
