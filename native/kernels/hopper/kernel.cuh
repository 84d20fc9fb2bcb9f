// Attention with wgmma and the copy engine, for sm_90a. One warp loads tiles; three warpgroups take 64 rows each, and
// while one runs its softmax the others use the tensor cores.
#pragma once

#include "kernels/attend/warp_rows.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace keel::hopper {

template <Variant kVariant>
class Block {
  static_assert(kVariant.bulk && !kVariant.format.precise && kVariant.format.keys() == 128);
  static_assert(kVariant.warps == 12, "the register counts below share 65,536 among four warpgroups");

  using Rows = WarpRows<kVariant>;
  using Ring = typename Rows::TileRing;
  using Turn = typename Rows::TileTurn;
  static constexpr int kDim = Rows::kDim;
  static constexpr int kKeys = Rows::kKeys;
  static constexpr int kValuesOffset = kVariant.format.values_offset();
  static constexpr int kRingOffset = kVariant.ring_offset();
  static constexpr int kSeedOffset = kRingOffset - Variant::kSeedBytes;

 public:
  KEEL_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) std::byte shared[];
    const Ring ring(shared + kRingOffset);
    write_seeds(shared);
    __syncthreads();

    const int warp = uniform_warp_index();
    if (warp >= kVariant.warps) {
      ptx::shrink_registers<32>();
      if (warp == kVariant.warps) produce(p, ring);
    } else {
      ptx::grow_registers<160>();
      consume(p, ring, shared, warp / 4);
    }
  }

 private:
  // wgmma has no separate addend, so kOrigin comes from a bfloat16 product in the same registers: 16 * 768 * 1024.
  KEEL_DEVICE static void write_seeds(std::byte* shared) {
    if (threadIdx.x >= Variant::kSeedBytes / 4) return;
    const float seed = threadIdx.x < 32 ? 768 : 1024;
    reinterpret_cast<std::uint32_t*>(shared + kSeedOffset)[threadIdx.x] = ptx::pack_bfloat16(seed, seed);
    ptx::fence_async_proxy();
  }

  KEEL_DEVICE static void produce(const Params& p, const Ring& ring) {
    const Work work(p, p.first_block + blockIdx.x);
    const Walk<kVariant.masked> walk(p, work);
    Turn turn;
    for (int tile = walk.from(work.first_tile); walk.includes(tile); tile = walk.from(tile + 1), turn = turn.next()) {
      ring.fill(turn, Format(kVariant.format).tile(p, work.slot, tile));
    }
  }

  KEEL_DEVICE static void consume(const Params& p, const Ring& ring, std::byte* shared, int group) {
    const Work work(p, p.first_block + blockIdx.x);
    const Walk<kVariant.masked> walk(p, work);
    Rows rows(p, work);
    share_queries(rows.queries, shared, group);
    const std::uint32_t base = ptx::shared_address(shared);

    Turn turn;
    for (int tile = walk.from(work.first_tile); walk.includes(tile); tile = walk.from(tile + 1), turn = turn.next()) {
      Scores<kKeys> scores;
      Weights<kKeys, false> weights;
      ring.acquire(turn);
      multiply_keys(scores, base + kSeedOffset, base + group * 64 * kDim, ring.address(turn));
      rows.weigh(weights, scores, p, work, walk, tile, ring.pointer(turn));
      multiply_values(rows.softmax, weights, ring.address(turn) + kValuesOffset);
      ring.release(turn);
    }
    rows.finish(p);
  }

  KEEL_DEVICE static void share_queries(const Queries<kDim>& queries, std::byte* shared, int group) {
    auto* words = reinterpret_cast<std::uint32_t*>(shared + warp_index() * 16 * kDim) + lane_index();
    KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) {
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) words[r * 2 * kDim + i * 32] = queries.codes[i / 2][i % 2 * 2 + r];
    }
    ptx::fence_async_proxy();
    ptx::named_sync(1 + group, 128);
  }

  KEEL_DEVICE static void multiply_keys(Scores<kKeys>& scores, std::uint32_t seeds, std::uint32_t queries,
                                        std::uint32_t keys) {
    ptx::wgmma_begin();
    ptx::wgmma_bf16(scores.bits, ptx::matrix_descriptor(seeds, 0, 0), ptx::matrix_descriptor(seeds + 128, 0, 0));
    KEEL_UNROLLED for (int step = 0; step < kDim / 32; ++step) {
      ptx::wgmma_s8(scores.bits, ptx::matrix_descriptor(queries, 8 * kDim) + 16 * step,
                    ptx::matrix_descriptor(keys, 8 * kDim) + 16 * step);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(scores.bits);
  }

  // 64 channels at a time, so that the first half is added while the second is multiplied.
  KEEL_DEVICE static void multiply_values(Softmax<kDim, false>& softmax, Weights<kKeys, false>& weights,
                                          std::uint32_t values) {
    constexpr int kHalves = kDim / 64;
    int products[kHalves][8][4];
    ptx::pin(weights.codes);
    ptx::wgmma_begin();
    KEEL_UNROLLED for (int half = 0; half < kHalves; ++half) {
      const std::uint64_t v = ptx::matrix_descriptor(values + half * 64 * kKeys, 8 * kKeys);
      ptx::wgmma_u8<false>(products[half], weights.codes[0], v);
      KEEL_UNROLLED for (int step = 1; step < weights.kSteps; ++step)
          ptx::wgmma_u8<true>(products[half], weights.codes[step], v + 16 * step);
      ptx::wgmma_commit();
    }
    KEEL_UNROLLED for (int half = 0; half < kHalves; ++half) {
      half + 1 < kHalves ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
      ptx::pin(products[half]);
      KEEL_UNROLLED for (int band = 0; band < 8; ++band)
          softmax.add(half * 8 + band, products[half][band], weights.worth);
    }
  }
};

}  // namespace keel::hopper
