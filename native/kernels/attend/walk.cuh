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
      : covers_(kMasked && p.covers ? work.covers(p) : nullptr), unread_(work.first_tile), end_(work.end_tile) {}

  KEEL_DEVICE Visit next() {
    if constexpr (kMasked) {
      for (; shown_ == 0 && unread_ < end_; unread_ += 32) {
        const int own = unread_ + lane_index();
        const Cover cover = own >= end_ ? Cover::kHidden : (covers_ ? covers_[own] : Cover::kVisible);
        shown_ = __ballot_sync(ptx::kWholeWarp, cover != Cover::kHidden);
        mixed_ = __ballot_sync(ptx::kWholeWarp, cover == Cover::kMixed);
      }
      const std::uint32_t first = shown_ & -shown_;
      shown_ ^= first;
      return {uniform(first != 0 ? unread_ - 1 - __clz(static_cast<int>(first)) : -1), (mixed_ & first) != 0};
    } else {
      return {unread_ < end_ ? unread_++ : -1, false};
    }
  }

 private:
  const Cover* covers_;
  int unread_;
  int end_;
  // A bit for each of the 32 tiles before `unread_`.
  std::uint32_t shown_ = 0;
  std::uint32_t mixed_ = 0;
};

}  // namespace keel
