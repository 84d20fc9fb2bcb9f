// Which tiles a block visits.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/layout.h"

namespace keel {

// A cursor over a block's tiles that steps over the hidden ones. A whole warp moves it together.
template <bool kMasked>
class Walk {
 public:
  KEEL_DEVICE Walk(const Params& p, const Work& work)
      : covers_(kMasked && p.covers ? work.covers(p) : nullptr), end_(work.end_tile) {}

  [[nodiscard]] KEEL_DEVICE bool includes(int tile) const { return tile < end_; }

  // The first tile to visit from `tile` on.
  [[nodiscard]] KEEL_DEVICE int from(int tile) const {
    for (; kMasked && covers_ && tile < end_; tile += 32) {
      const int own = tile + lane_index();
      const std::uint32_t seen = __ballot_sync(ptx::kWholeWarp, own < end_ && covers_[own] != Cover::kHidden);
      if (seen != 0) return tile + __ffs(static_cast<int>(seen)) - 1;
    }
    return tile;
  }

  // Whether the tile's scores need the mask, entry by entry.
  [[nodiscard]] KEEL_DEVICE bool mixed(int tile) const { return kMasked && covers_ && covers_[tile] == Cover::kMixed; }

 private:
  const Cover* covers_;
  int end_;
};

}  // namespace keel
