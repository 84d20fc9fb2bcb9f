// The tile list of a caller's block mask: a bit for each pair of 64 queries and 64 keys, as routing leaves them.
#pragma once

#include "kernels/select/route/routing.h"

namespace keel {

constexpr int kListThreads = 256;  // A warp for each block of queries.

// What the group's `block`th block does.
KEEL_HOST_DEVICE Work listed_work(const Params& p, std::uint32_t block) {
  Work work = Work::of_block(p, block);
  work.first_word = block * p.visit_words;
  return work;
}

// For the launch that makes the list, whose `p.mask` is the caller's, in blocks of `p.block_rows`. A tile that the key
// mask hides is left out, since attention needs a key in each.
KEEL_HOST_DEVICE bool is_listed(const Params& p, const Work& work, int tile) {
  if (tile >= p.tiles || (p.block_mask != nullptr && work.block_mask(p)[tile] == BlockMask::kHidden)) return false;
  const int shift = p.block_rows > p.tile_keys ? 1 : 0;
  return p.mask.row(work.batch, work.head, work.row_block >> shift)[(tile >> shift) * p.mask.column_stride] !=
         std::byte{0};
}

}  // namespace keel
