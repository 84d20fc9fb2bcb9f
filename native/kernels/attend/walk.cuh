// Which tiles a block visits.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/layout.h"

namespace keel {

struct Visit {
  int tile;    // Negative after the last.
  bool mixed;  // The tile's scores need the mask, entry by entry.

  KEEL_DEVICE explicit operator bool() const { return tile >= 0; }
};

// A cursor over a block's tiles that steps over the hidden ones. A whole warp moves it together.
template <bool kMasked>
class Walk {
 public:
  KEEL_DEVICE Walk(const Params& p, const Work& work)
      : covers_(kMasked && p.covers ? work.covers(p) : nullptr),
        tile_(work.first_tile),
        unread_(work.first_tile),
        end_(work.end_tile) {}

  KEEL_DEVICE Visit next() {
    if constexpr (kMasked) {
      if ((shown_ & 1U) == 0) [[unlikely]]
        skip_hidden();
      const Visit visit{shown_ != 0 ? tile_ : -1, (mixed_ & 1U) != 0};
      ++tile_;
      shown_ >>= 1U;
      mixed_ >>= 1U;
      return visit;
    } else {
      return {tile_ < end_ ? tile_++ : -1, false};
    }
  }

 private:
  KEEL_DEVICE void skip_hidden() {
    for (; shown_ == 0 && unread_ < end_; unread_ += 32) {
      tile_ = unread_;
      const int own = tile_ + lane_index();
      const Cover cover = own >= end_ ? Cover::kHidden : (covers_ ? covers_[own] : Cover::kVisible);
      shown_ = __ballot_sync(ptx::kWholeWarp, cover != Cover::kHidden);
      mixed_ = __ballot_sync(ptx::kWholeWarp, cover == Cover::kMixed);
    }
    const int hidden = max(__ffs(static_cast<int>(shown_)) - 1, 0);
    tile_ = uniform(tile_ + hidden);
    shown_ >>= hidden;
    mixed_ >>= hidden;
  }

  const Cover* covers_;
  int tile_;
  int unread_;  // The first tile whose cover is not in the bits below.
  int end_;
  // A bit for each tile from `tile_` on.
  std::uint32_t shown_ = 0;
  std::uint32_t mixed_ = 0;
};

}  // namespace keel
