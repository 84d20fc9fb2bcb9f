#include "runtime/plan/stages.h"

#include "kernels/select/tile_list.h"

namespace keel {

LaunchShape grid(std::int64_t blocks, int threads, bool early, int shared_bytes) {
  return {static_cast<std::uint32_t>(blocks), static_cast<std::uint32_t>(threads),
          static_cast<std::uint32_t>(shared_bytes), early};
}

void make_block_mask(const Params& p, const Launcher& launch) {
  launch({"block_mask", "block_mask", grid(block_mask_size(p), kBlockMaskThreads)}, p);
}

void gather_statistics(const Params& p, const Launcher& launch) {
  const LaunchShape shape = grid(std::int64_t{kStatisticsBlocks} * p.group_heads, kStatisticsThreads);
  launch({"pack", "statistics", shape, p.padded_dim}, p);
}

void pack_tiles(const Params& p, bool early, const Launcher& launch) {
  const LaunchShape shape = grid(std::int64_t{p.group_heads} * p.tiles, format_of(p).pack_threads(), early);
  if (p.padded_dim == 128 && format_of(p).is_short) return launch({"portable_blocks", "pack_short", shape, 128}, p);
  launch({"pack", p.precise ? "pack_precise" : "pack", shape, p.padded_dim}, p);
}

void list_tiles(Params p, const View& keep, int block_size, const Launcher& launch) {
  p.mask = keep;
  p.block_rows = block_size;
  launch({"portable_blocks", "list_tiles",
          grid(ceil_div<std::int64_t>(std::int64_t{p.group_heads} * p.row_blocks, kListThreads / 32), kListThreads)},
         p);
}

void attend(const NamedVariant& kernel, const Params& p, bool early, const Launcher& launch) {
  launch({kernel.image, kernel.name, grid(p.blocks, kernel.variant.threads(), early, kernel.variant.shared_bytes())},
         p);
}

void merge_splits(const Params& p, bool early, const Launcher& launch) {
  const auto blocks = ceil_div<std::int64_t>(MergedRow::count(p), kMergeThreads / 32);
  launch({"merge", "merge", grid(blocks, kMergeThreads, early)}, p);
}

}  // namespace keel
