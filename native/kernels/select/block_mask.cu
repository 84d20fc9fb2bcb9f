// Sums a mask up, a block of queries by a tile of keys at a time, so that attention can skip it or skip the tile.
#include "kernels/elements.cuh"
#include "kernels/layout.h"

namespace keel {
namespace {

struct Seen {
  bool shown = false;  // An entry does not hide its key.
  bool read = false;   // An entry is `read_by_attention`.
};

// Boolean masks whose rows allow it are read 16 entries at a time.
KEEL_DEVICE Seen scan_words(const Params& p, const MaskPatch& patch, const std::byte* corner) {
  Seen seen;
  const int runs = patch.keys / 16;
#pragma unroll 6
  for (int i = static_cast<int>(threadIdx.x); i < patch.rows * runs; i += kBlockMaskThreads) {
    const uint4 run = __ldg(reinterpret_cast<const uint4*>(corner + i / runs * p.mask.row_stride) + i % runs);
    seen.shown |= (run.x | run.y | run.z | run.w) != 0;
    seen.read |= (run.x & run.y & run.z & run.w) != 0x01010101U;
  }
  seen.read &= read_by_attention(p, -kInfinity);
  return seen;
}

KEEL_DEVICE Seen scan_entries(const Params& p, const MaskPatch& patch, const std::byte* corner) {
  Seen seen;
  const int key = static_cast<int>(threadIdx.x) % p.tile_keys;
  if (key >= patch.keys) return seen;
  with_mask_reader(p.mask.dtype, [&](auto read) {
#pragma unroll 8
    for (int row = static_cast<int>(threadIdx.x) / p.tile_keys; row < patch.rows;
         row += kBlockMaskThreads / p.tile_keys) {
      const float bias = read(corner + row * p.mask.row_stride + key * p.mask.column_stride);
      seen.shown |= bias != -kInfinity;
      seen.read |= read_by_attention(p, bias);
    }
  });
  return seen;
}

}  // namespace

extern "C" __global__ __launch_bounds__(kBlockMaskThreads) void keel_block_mask(const __grid_constant__ Params p) {
  const MaskPatch patch(p, blockIdx.x);
  const std::byte* corner =
      p.mask.row(patch.batch, patch.head, patch.first_row) + patch.first_key * p.mask.column_stride;
  const bool aligned = (reinterpret_cast<std::uint64_t>(corner) | p.mask.row_stride | patch.keys) % 16 == 0;
  const bool words = p.mask.dtype == DType::kBool && p.mask.column_stride == 1 && aligned;
  const Seen seen = words ? scan_words(p, patch, corner) : scan_entries(p, patch, corner);
  const bool shown = __syncthreads_or(seen.shown) != 0;
  const bool read = __syncthreads_or(seen.read) != 0;
  if (threadIdx.x == 0) p.block_mask[blockIdx.x] = block_mask_entry(shown, read);
}

}  // namespace keel
