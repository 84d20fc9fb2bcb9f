// What Turing has in place of the ring of tiles. Two tiles do not fit its 64 KB, and it has no asynchronous copies.
#pragma once

#include <type_traits>

#include "kernels/attend/ring.cuh"

namespace keel {

// One tile's room, whose K runs half a tile ahead of the rest. While the warps multiply by K, they fetch that tile's V
// and the next tile's K into registers. Then all wait, and store them. It takes a Ring's calls, and ignores the turns.
template <Variant kVariant>
class SingleStage {
  static constexpr int kKeyBytes = kVariant.format.values_offset();
  static constexpr int kTileBytes = kVariant.format.tile_bytes();
  // Registers hold at most 16 KiB of V beside the product. What comes before that is fetched afterwards.
  static constexpr int kHeldFrom = kVariant.format.header_offset() > 32768 ? 32768 : kKeyBytes;
  static constexpr int kRoundBytes = kVariant.threads() * 16;
  static_assert(kTileBytes <= kTuringSharedBytes);
  using Ignored = PipelineState<kVariant.stages>;

 public:
  KEEL_DEVICE explicit SingleStage(std::byte* shared) : memory_(shared) {}

  KEEL_DEVICE const std::byte* pointer(Ignored /*state*/) const { return memory_; }
  KEEL_DEVICE std::uint32_t address(Ignored /*state*/) const { return ptx::shared_address(memory_); }
  KEEL_DEVICE static bool fills(int /*warp*/, int /*index*/) { return true; }
  KEEL_DEVICE static bool arrived(Ignored /*state*/) { return true; }
  KEEL_DEVICE static void release(Ignored /*state*/) {}

  // For the first tile only.
  KEEL_DEVICE void fill(Ignored /*state*/, const std::byte* tiles, int index) const {
    Part<0, kKeyBytes>(tiles, index).store(memory_);
    __syncthreads();
  }

  // Calls `multiply_keys`, and then has the rest of the `index`th tile ready. `next` is negative after the last.
  template <class Multiply>
  KEEL_DEVICE void advance(const std::byte* tiles, int index, int next, Multiply multiply_keys) const {
    const Part<kHeldFrom, kTileBytes> rest(tiles, index);
    const Part<0, kKeyBytes> keys(tiles, next < 0 ? index : next);
    multiply_keys();
    __syncthreads();
    rest.store(memory_);
    keys.store(memory_);
    if constexpr (kHeldFrom > kKeyBytes) Part<kKeyBytes, kHeldFrom>(tiles, index).store(memory_);
    __syncthreads();
  }

 private:
  // This thread's share of a tile's bytes from kFirst to kEnd.
  template <int kFirst, int kEnd>
  struct Part {
    static constexpr int kRounds = ceil_div(kEnd - kFirst, kRoundBytes);
    // Opaque, or the compiler would work out the addresses ahead of the main loop and hold registers for them.
    int first = kFirst + static_cast<int>(ptx::held(threadIdx.x)) * 16;
    uint4 runs[kRounds];

    KEEL_DEVICE Part(const std::byte* tiles, int index) {
      const auto* own = reinterpret_cast<const uint4*>(tiles + std::int64_t{index} * kTileBytes + first);
      KEEL_UNROLLED for (int i = 0; i < kRounds; ++i) runs[i] = has(i) ? __ldg(own + i * kRoundBytes / 16) : uint4{};
    }
    KEEL_DEVICE void store(std::byte* memory) const {
      KEEL_UNROLLED for (int i = 0; i < kRounds; ++i) {
        if (has(i)) *reinterpret_cast<uint4*>(memory + first + i * kRoundBytes) = runs[i];
      }
    }
    KEEL_DEVICE bool has(int round) const {
      return kFirst + (round + 1) * kRoundBytes <= kEnd || first < kEnd - round * kRoundBytes;
    }
  };

  std::byte* memory_;
};

template <Variant kVariant>
constexpr bool kSingleStage = KEEL_TURING && !kVariant.bulk;

// What a kernel of the portable family loads its tiles through.
template <Variant kVariant>
using Loader = std::conditional_t<kSingleStage<kVariant>, SingleStage<kVariant>, Ring<kVariant>>;

}  // namespace keel
