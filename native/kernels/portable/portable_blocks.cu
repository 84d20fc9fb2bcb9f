// All that only a call with the caller's block mask runs: its tiles have 64 keys.
#include "kernels/pack/tiles.cuh"
#include "kernels/portable/kernel.cuh"

namespace keel {

KEEL_DEVICE void list_tiles(const Params& p) {
  const std::uint32_t block = blockIdx.x * (kListThreads / 32) + warp_index();
  if (block >= p.group_heads * p.row_blocks) return;
  const Work work = listed_work(p, block);
  for (int word = 0; word < p.visit_words; ++word) {
    const std::uint32_t bits = __ballot_sync(ptx::kWholeWarp, is_listed(p, work, word * 32 + lane_index()));
    if (lane_index() == 0) p.sparse.visits[work.first_word + word] = bits;
  }
}

}  // namespace keel

KEEL_KERNEL(pack_short_128, 128, 4, keel::pack::TilePacker<128, false, keel::pack::InOrder, true>(p).pack())
KEEL_KERNEL(list_tiles, keel::kListThreads, 1, keel::list_tiles(p))
#if __CUDA_ARCH__ >= 900
// A GeForce multiprocessor has shared memory for two of these blocks. An H100's has registers for three, but not with
// NVRTC's 64-bit shared addresses.
#if __CUDA_ARCH__ == 900 && !defined(__CUDACC_RTC__)
constexpr int kResidentBlocks = 3;
#else
constexpr int kResidentBlocks = 2;
#endif
constexpr keel::Variant kWithTma = keel::variant_named("portable_128_tma_blocks");
KEEL_KERNEL(portable_128_tma_blocks, kWithTma.threads(), kResidentBlocks, keel::portable::Block<kWithTma>::run(p))
#endif
KEEL_ATTENTION_KERNEL(portable, portable_128_blocks)
