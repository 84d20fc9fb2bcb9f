// Attention with mma.sync, for every card from sm_80 on.
#pragma once

#include <type_traits>

#include "kernels/attend/warp_rows.cuh"
#include "kernels/ptx/mma.cuh"

namespace keel::portable {

template <Variant kVariant>
class Block {
  static_assert(kVariant.shared_bytes() <= 99 * 1024, "GeForce cards have 99 KB for a block");
  static_assert(kVariant.stages >= 3, "a tile is loaded while warps still read the two before it");

  using Rows = WarpRows<kVariant>;
  static constexpr int kDim = Rows::kDim;
  static constexpr int kKeys = Rows::kKeys;
  static constexpr bool kPrecise = kVariant.format.precise;
  static constexpr int kValuesOffset = kVariant.format.values_offset();
  static constexpr int kValueRowBytes = kKeys * kVariant.format.value_bytes();
  static constexpr int kBandsAtOnce = 4;  // Independent accumulators in flight.

 public:
  KEEL_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) std::byte shared[];
    const typename Rows::TileRing ring(shared);
    __syncthreads();

    const Work work(p, p.first_block + blockIdx.x);
    const Walk<kVariant.masked> walk(p, work);
    const std::byte* tiles = Format(kVariant.format).tile(p, work.slot, 0);
    const bool loads = !kVariant.bulk || uniform_warp_index() == 0;
    typename Rows::TileTurn turn;
    int tile = walk.from(work.first_tile);
    if (loads && walk.includes(tile)) ring.fill(turn, tiles + std::int64_t{tile} * Rows::kTileBytes);
    Rows rows(p, work);
    const std::uint32_t own_key_row = own_row<kDim>();
    const std::uint32_t own_value_row = kValueRowBytes == kDim ? own_key_row : own_row<kValueRowBytes>();

    while (walk.includes(tile)) {
      const int next = walk.from(tile + 1);
      if (loads && walk.includes(next)) ring.fill(turn.next(), tiles + std::int64_t{next} * Rows::kTileBytes);
      ring.acquire(turn);

      Scores<kKeys> scores;
      Weights<kKeys, kPrecise> weights;
      multiply_keys(scores, rows.queries, ring.address(turn) + own_key_row);
      rows.weigh(weights, scores, p, work, walk, tile, ring.pointer(turn));
      multiply_values(rows.softmax, weights, ring.address(turn) + own_value_row + kValuesOffset, p.first_slot >> 31U);

      ring.release(turn);
      turn = turn.next();
      tile = next;
    }
    rows.finish(p);
  }

 private:
  // The row that this lane names to ldmatrix, of two bands by 32 bytes.
  template <int kRowBytes>
  KEEL_DEVICE static std::uint32_t own_row() {
    return ptx::held(lane_index() / 16 * 8 * kRowBytes + lane_index() % 16 * 16);
  }

  template <int kRowBytes>
  KEEL_DEVICE static void load_two_bands(std::uint32_t (&words)[4], std::uint32_t own, int band, int step) {
    ptx::load_matrices(words, own + band * 8 * kRowBytes + step * 256);
  }

  KEEL_DEVICE static void multiply_keys(Scores<kKeys>& scores, const Queries<kDim>& queries, std::uint32_t keys) {
    KEEL_UNROLLED for (auto& band : scores.bits) band[0] = band[1] = band[2] = band[3] = kOriginBits;
    KEEL_UNROLLED for (int first = 0; first < kKeys / 8; first += kBandsAtOnce) {
      KEEL_UNROLLED for (int step = 0; step < kDim / 32; ++step) {
        KEEL_UNROLLED for (int band = first; band < first + kBandsAtOnce; band += 2) {
          std::uint32_t k[4];
          load_two_bands<kDim>(k, keys, band, step);
          ptx::mma_s8(scores.bits[band], queries.codes[step], k[0], k[1]);
          ptx::mma_s8(scores.bits[band + 1], queries.codes[step], k[2], k[3]);
        }
      }
    }
  }

  // Left alone, ptxas starts every band at once and spills. So each group's address is made to depend on the sums of
  // the group before last, through a `zero` that it cannot see through.
  KEEL_DEVICE static void multiply_values(Softmax<kDim, kPrecise>& softmax, const Weights<kKeys, kPrecise>& weights,
                                          std::uint32_t values, std::uint32_t zero) {
    using Product = std::conditional_t<kPrecise, std::uint32_t[2], int[4]>;
    KEEL_UNROLLED for (int first = 0; first < kDim / 8; first += kBandsAtOnce) {
      if (first >= 2 * kBandsAtOnce) values += __float_as_uint(softmax.last_sum(first - kBandsAtOnce - 1)) * zero;
      Product products[kBandsAtOnce] = {};
      KEEL_UNROLLED for (int step = 0; step < weights.kSteps; ++step) {
        KEEL_UNROLLED for (int band = 0; band < kBandsAtOnce; band += 2) {
          std::uint32_t v[4];
          load_two_bands<kValueRowBytes>(v, values, first + band, step);
          ptx::mma_weights(products[band], weights.codes[step], v[0], v[1]);
          ptx::mma_weights(products[band + 1], weights.codes[step], v[2], v[3]);
        }
      }
      KEEL_UNROLLED for (int band = 0; band < kBandsAtOnce; ++band)
          softmax.add(first + band, products[band], weights.worth);
    }
  }
};

}  // namespace keel::portable
