// A warp's two matrix products with a tile in shared memory, by mma.sync.
#pragma once

#include <type_traits>

#include "kernels/attend/queries.cuh"
#include "kernels/attend/scores.cuh"
#include "kernels/ptx/mma.cuh"

namespace keel::portable {

// One row after the other: both at once take so many registers that the main loop's are spilled.
template <int kDim>
KEEL_DEVICE Queries<kDim> load_queries(const Params& p, const Work& work) {
  Queries<kDim> queries;
  const QueryRows rows(p, work);
  rows.prefetch<kDim>(p, work);
  queries.template load<1>(p, work, rows, Format{kDim, false}.statistics(p, work.local_head) + kQueryCentre * kDim,
                           [] {});
  return queries;
}

template <Format kFormat>
class Products {
  static constexpr int kDim = kFormat.dim;
  static constexpr int kKeys = kFormat.keys();
  static constexpr int kValuesOffset = kFormat.values_offset();
  static constexpr int kValueRowBytes = kKeys * kFormat.value_bytes();
  static constexpr int kKeyBands = 4;  // Accumulators in flight.
  static constexpr bool kCramped = kFormat.precise ? KEEL_TURING : kDim == 256;
  static constexpr int kValueBands = !kCramped ? 8 : (kDim == 128 ? 2 : 4);

 public:
  KEEL_DEVICE Products()
      : own_key_row_(own_row<kDim>()),
        own_value_row_(kValueRowBytes == kDim ? own_key_row_ : own_row<kValueRowBytes>()) {}

  KEEL_DEVICE void multiply_keys(Scores<kKeys>& scores, const Queries<kDim>& queries, std::uint32_t tile) const {
    const std::uint32_t keys = tile + own_key_row_;
    KEEL_UNROLLED for (auto& band : scores.bits) band[0] = band[1] = band[2] = band[3] = kOriginBits;
    KEEL_UNROLLED for (int first = 0; first < kKeys / 8; first += kKeyBands) {
      KEEL_UNROLLED for (int step = 0; step < kDim / 32; ++step) {
        KEEL_UNROLLED for (int band = first; band < first + kKeyBands; band += 2) {
          std::uint32_t k[4];
          load_two_bands<kDim>(k, keys, band, step);
          ptx::mma_s8(scores.bits[band], queries.codes[step], k[0], k[1]);
          ptx::mma_s8(scores.bits[band + 1], queries.codes[step], k[2], k[3]);
        }
      }
    }
  }

  // Calls `take(band, product)` for each band of 8 of V's channels. Fewer steps of weights than a tile has begin at
  // `first_step`.
  template <int kSteps, class Take>
  KEEL_DEVICE void multiply_values(const std::uint32_t (&weights)[kSteps][4], std::uint32_t tile, const Params& p,
                                   Take take, int first_step = 0) const {
    using Product = std::conditional_t<kFormat.precise, std::uint32_t[2], int[4]>;
    const std::uint32_t values = tile + own_value_row_ + kValuesOffset;
    KEEL_UNROLLED for (int first = 0; first < kDim / 8; first += kValueBands) {
      // Never taken. Where registers are short the compiler would start every band at once and spill; a branch holds it
      // back.
      if ((kCramped || kDim == 256) && first > 0 && p.shape.dim >> 32U == first) return;
      Product products[kValueBands] = {};
      KEEL_UNROLLED for (int step = 0; step < kSteps; ++step) {
        KEEL_UNROLLED for (int band = 0; band < kValueBands; band += 2) {
          std::uint32_t v[4];
          load_two_bands<kValueRowBytes>(v, values, first + band, first_step + step);
          ptx::mma_weights(products[band], weights[step], v[0], v[1]);
          ptx::mma_weights(products[band + 1], weights[step], v[2], v[3]);
        }
      }
      KEEL_UNROLLED for (int band = 0; band < kValueBands; ++band) take(first + band, products[band]);
    }
  }

 private:
  // The row that this lane names to ldmatrix, of two bands by 32 bytes.
  template <int kRowBytes>
  KEEL_DEVICE static std::uint32_t own_row() {
    const std::uint32_t offset = lane_index() / 16 * 8 * kRowBytes + lane_index() % 16 * 16;
    return kDim < 256 ? ptx::held(offset) : offset;  // The widest rows leave no register to hold it.
  }

  template <int kRowBytes>
  KEEL_DEVICE static void load_two_bands(std::uint32_t (&words)[4], std::uint32_t own, int band, int step) {
    ptx::load_matrices(words, own + band * 8 * kRowBytes + step * 256);
  }

  std::uint32_t own_key_row_;
  std::uint32_t own_value_row_;
};

}  // namespace keel::portable
