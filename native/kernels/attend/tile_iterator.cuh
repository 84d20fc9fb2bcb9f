// Which tiles a block visits.
#pragma once

#include <type_traits>

#include "kernels/elements.cuh"
#include "kernels/select/tile_list.h"
#include "kernels/variants.h"

namespace keel {

struct Visit {
  int tile;    // Negative after the last.
  bool mixed;  // The tile's scores need the mask, entry by entry.

  KEEL_DEVICE explicit operator bool() const { return tile >= 0; }
};

// A cursor over a block's tiles that steps over the hidden ones. A whole warp moves it together.
template <bool kMasked>
class DenseTileIterator {
 public:
  KEEL_DEVICE DenseTileIterator(const Params& p, const Work& work)
      : mask_(kMasked && p.block_mask ? work.block_mask(p) : nullptr),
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
      const BlockMask entry = own >= end_ ? BlockMask::kHidden : (mask_ ? mask_[own] : BlockMask::kVisible);
      shown_ = __ballot_sync(ptx::kWholeWarp, entry != BlockMask::kHidden);
      mixed_ = __ballot_sync(ptx::kWholeWarp, entry == BlockMask::kMixed);
    }
    const int hidden = max(__ffs(static_cast<int>(shown_)) - 1, 0);
    tile_ = uniform(tile_ + hidden);
    shown_ >>= hidden;
    mixed_ >>= hidden;
  }

  const BlockMask* mask_;
  int tile_;
  int unread_;  // The first tile whose entry is not in the bits below.
  int end_;
  // A bit for each tile from `tile_` on.
  std::uint32_t shown_ = 0;
  std::uint32_t mixed_ = 0;
};

// A cursor over a block's list of tiles, from the last: any of summaries, their term, and the kept ones.
class SparseTileIterator {
 public:
  KEEL_DEVICE SparseTileIterator(const Params& p, const Work& work)
      : p_(p), first_word_(work.first_word), first_(32 * p.visit_words) {}

  KEEL_DEVICE Visit next() {
    while (bits_ == 0 && first_ > 0) {
      first_ -= 32;
      bits_ = uniform(static_cast<int>(__ldg(p_.sparse.visits + (first_word_ + (first_ >> 5)))));
    }
    const int bit = 31 - __clz(bits_);  // -1 after the last, where `first_` is 0.
    bits_ &= ~(1U << (bit & 31));
    return {first_ + bit, false};
  }

 private:
  const Params& p_;
  std::uint32_t first_word_;
  int first_;
  std::uint32_t bits_ = 0;  // The tiles from `first_` on that are still to come.
};

template <Variant kVariant>
using TileIterator =
    std::conditional_t<kVariant.sparse || kVariant.listed(), SparseTileIterator, DenseTileIterator<kVariant.masked>>;

// What the `block`th block of the group does.
template <Variant kVariant>
KEEL_DEVICE Work work_of(const Params& p, std::uint32_t block) {
  if constexpr (kVariant.sparse) {
    const auto* words = reinterpret_cast<const int*>(p.sparse.jobs + block);
    const auto word = [&](int index) { return static_cast<std::uint32_t>(uniform(__ldg(words + index))); };
    return sparse::Job{word(0), word(1), word(2), word(3), word(4), word(5)}.work(p);
  }
  return kVariant.listed() ? listed_work(p, block) : Work::of_block(p, block);
}

// That of a sparse block which will start about when this one ends.
KEEL_DEVICE Work later_work(const Params& p) {
  return p.sparse.jobs[p.first_block + min(blockIdx.x + p.sparse.wave_blocks, gridDim.x - 1)].work(p);
}

}  // namespace keel
