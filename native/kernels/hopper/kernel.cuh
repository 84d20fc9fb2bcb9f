// Attention with wgmma and TMA, for sm_90a. Three warpgroups take 64 rows each, and while one runs its
// softmax the others use the tensor cores. The warps take turns as the producer: a warpgroup of its own would leave
// the others 160 registers, and they need 168.
#pragma once

#include "kernels/attend/queries.cuh"
#include "kernels/attend/warp_rows.cuh"
#include "kernels/ptx/launch.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace keel::hopper {

template <Variant kVariant>
class Block {
  static_assert(kVariant.bulk && !kVariant.format.precise && kVariant.format.keys() == 128);

  using Rows = WarpRows<kVariant>;
  static constexpr int kDim = Rows::kDim;
  static constexpr int kKeys = Rows::kKeys;
  static constexpr int kValuesOffset = kVariant.format.values_offset();
  static constexpr int kScalesOffset = kVariant.block_rows() * kDim;
  static constexpr int kFactorsOffset = kScalesOffset + 4 * kVariant.block_rows();
  static constexpr int kSeedOffset = kVariant.ring_offset() - Variant::kSeedBytes;

  static constexpr int kQueriesReady = 1;  // The first of the named barriers, one for each warpgroup.

 public:
  KEEL_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) std::byte shared[];
    ptx::release_next_launch();
    const Ring<kVariant> ring(shared);
    write_seeds(shared);
    const Work work = work_of<kVariant>(p, p.first_block + blockIdx.x);
    const Work later = kVariant.sparse ? later_work(p) : work;
    const QueryRows own(p, work), coming(p, later);
    own.prefetch<kDim>(p, work);
    stage_factors(p, work, shared);
    __syncthreads();

    TileIterator<kVariant> iterator(p, work);
    const std::byte* tiles = Format(kVariant.format).tile(p, work.local_head, 0);
    const int warp = uniform_warp_index();
    PipelineState<kVariant.stages> state;
    Visit visit = iterator.next();
    Visit next = iterator.next();
    if (warp == 0) {
      ptx::await_previous_launch();
      if (visit) ring.fill(state, tiles, visit.tile);
      if (next) ring.fill(state.next(), tiles, next.tile);
    }
    Rows rows(p, work);
    stage_queries(p, work, own, shared, warp / 4);
    if constexpr (kVariant.sparse) coming.prefetch<kDim>(p, later);
    const std::uint32_t base = ptx::shared_address(shared);

    bool arrived = false;
    const auto step = [&](auto kind) {
      if (!arrived) ring.acquire(state);
      Scores<kKeys> scores;
      start_keys(scores, base + kSeedOffset, base + warp / 4 * 64 * kDim, ring.address(state));
      const Visit third = iterator.next();
      if (third && ring.fills(warp, third.tile)) ring.fill(state.next().next(), tiles, third.tile);
      const float2 scale = own_scales(shared);
      const Tile tile(kVariant.format, ring.pointer(state), {scale.x, scale.y});
      ptx::wgmma_wait();
      ptx::pin(scores.bits);
      rows.attend(kind, scores, tile, p, visit, [&](auto& weights, const Rescale& rescale) {
        int products[kDim / 8][4];
        start_values(products, weights.codes, ring.address(state) + kValuesOffset);
        arrived = ring.arrived(state.next());
        ptx::wgmma_wait();
        ptx::pin(products);
        KEEL_UNROLLED for (int band = 0; band < kDim / 8; ++band) rows.softmax.add(band, products[band], rescale);
      });
      ring.release(state);
      state = state.next();
      visit = next;
      next = third;
    };
    if constexpr (kVariant.sparse) {
      while (visit.tile > sparse::term_tile(p)) step(OfSummaries{});
      if (visit.tile == sparse::term_tile(p)) step(OfTerm{});
      arrived = false;
    }
    while (visit) step(OfKeys{});
    rows.softmax.finish(p, work_of<kVariant>(p, p.first_block + ptx::block_index_again()), factors(shared) + 2 * kDim);
  }

 private:
  // wgmma has no separate addend, so kOrigin comes from a bfloat16 product in the same registers: 16 * 768 * 1024.
  KEEL_DEVICE static void write_seeds(std::byte* shared) {
    if (threadIdx.x >= Variant::kSeedBytes / 4) return;
    const float seed = threadIdx.x < 32 ? 768 : 1024;
    reinterpret_cast<std::uint32_t*>(shared + kSeedOffset)[threadIdx.x] = ptx::pack_bfloat16(seed, seed);
    ptx::fence_async_proxy();
  }

  KEEL_DEVICE static float2& own_scales(std::byte* shared) {
    return reinterpret_cast<float2*>(shared + kScalesOffset)[threadIdx.x / 4];
  }

  // `kQueryCentre`, `kQueryFactor` and `kValueScale`.
  KEEL_DEVICE static float* factors(std::byte* shared) { return reinterpret_cast<float*>(shared + kFactorsOffset); }

  // By the last threads, since the first are busy with the ring and the seeds.
  KEEL_DEVICE static void stage_factors(const Params& p, const Work& work, std::byte* shared) {
    const int c = static_cast<int>(threadIdx.x) - (kVariant.threads() - kDim);
    if (c < 0) return;
    const float* statistics = Format(kVariant.format).statistics(p, work.local_head) + c;
    const float terms[3] = {statistics[kQueryCentre * kDim], statistics[kQueryFactor * kDim],
                            statistics[kValueScale * kDim]};
    KEEL_UNROLLED for (int i = 0; i < 3; ++i) factors(shared)[i * kDim + c] = terms[i];
  }

  KEEL_DEVICE static void stage_queries(const Params& p, const Work& work, const QueryRows& own, std::byte* shared,
                                        int group) {
    Queries<kDim> queries;
    queries.template load<2>(p, work, own, factors(shared), [] {});
    auto* words = reinterpret_cast<std::uint32_t*>(shared + warp_index() * 16 * kDim) + lane_index();
    KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) {
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) words[r * 2 * kDim + i * 32] = queries.codes[i / 2][i % 2 * 2 + r];
    }
    if (quad_lane() == 0) own_scales(shared) = {queries.scale[0], queries.scale[1]};
    ptx::fence_async_proxy();
    ptx::named_sync(kQueriesReady + group, 128);
  }

  // The `step`th 32 bytes of each row of a matrix.
  template <int kRowBytes>
  KEEL_DEVICE static std::uint64_t operand(std::uint32_t address, int step) {
    return ptx::matrix_descriptor(address, 256 * step, 8 * kRowBytes, 128);
  }

  KEEL_DEVICE static void start_keys(Scores<kKeys>& scores, std::uint32_t seeds, std::uint32_t queries,
                                     std::uint32_t keys) {
    ptx::wgmma_begin();
    ptx::wgmma_bf16(scores.bits, ptx::matrix_descriptor(seeds, 0, 0, 0), ptx::matrix_descriptor(seeds, 128, 0, 0));
    KEEL_UNROLLED for (int step = 0; step < kDim / 32; ++step) {
      ptx::wgmma_s8(scores.bits, operand<kDim>(queries, step), operand<kDim>(keys, step));
    }
    ptx::wgmma_commit();
  }

  KEEL_DEVICE static void start_values(int (&products)[kDim / 8][4], std::uint32_t (&weights)[kKeys / 32][4],
                                       std::uint32_t values) {
    ptx::pin(weights);
    ptx::wgmma_begin();
    ptx::wgmma_u8<false>(products, weights[0], operand<kKeys>(values, 0));
    KEEL_UNROLLED for (int step = 1; step < kKeys / 32; ++step) {
      ptx::wgmma_u8<true>(products, weights[step], operand<kKeys>(values, step));
    }
    ptx::wgmma_commit();
  }
};

}  // namespace keel::hopper
