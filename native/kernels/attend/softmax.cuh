// The running softmax of a warp's 16 rows.
#pragma once

#include "kernels/attend/scores.cuh"

namespace keel {

// A tile's rounded weights as the PV operand, and what each row's products are worth.
template <int kKeys, bool kPrecise>
struct Weights {
  static constexpr int kSteps = kKeys / (kPrecise ? 16 : 32);
  std::uint32_t codes[kSteps][4];
  float worth[2];
};

// Each tile's weights are rounded against that tile's own maximum, so a weak tile keeps all 255 levels, and its product
// with V joins float32 sums that are relative to `reference_`.
//
// 8-bit V is stored plus 128. Its products are then never negative and under 2^24, so their bits are also the float
// `product * 2^-149`, and one multiply-add takes them in with no conversion. `offset_` tracks what the 128s add.
template <int kDim, bool kPrecise>
class Softmax {
 public:
  template <int kKeys>
  KEEL_DEVICE void weigh(Weights<kKeys, kPrecise>& weights, const Scores<kKeys>& scores, const Exponents& e,
                         const TileHeader& tile, const std::byte* terms, bool tidy) {
    const bool outgrown = e.top[0] - reference_[0] > kHeadroom || e.top[1] - reference_[1] > kHeadroom;
    if (__any_sync(ptx::kWholeWarp, outgrown) || tidy) [[unlikely]]
      rebase(e.top);
    const float share[2] = {ptx::exp2(e.top[0] - reference_[0]), ptx::exp2(e.top[1] - reference_[1])};
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) weights.worth[row] = share[row] * (tile.value_scale * kLift);
    if ((tile.flags & kValueGains) != 0) [[unlikely]] {
      round<true>(weights, scores, e, terms, share);
    } else {
      round<false>(weights, scores, e, terms, share);
    }
  }

  // Takes in the product of a tile's weights and a band of 8 of V's channels.
  KEEL_DEVICE void add(int band, const int (&product)[4], const float (&worth)[2]) {
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      float& sum = sums_[i / 2].x[2 * band + i % 2];
      sum = fmaf(__int_as_float(product[i]), worth[i / 2], sum);
    }
  }
  KEEL_DEVICE void add(int band, const std::uint32_t (&product)[2], const float (&worth)[2]) {
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      float& sum = sums_[i / 2].x[2 * band + i % 2];
      sum = fmaf(ptx::widen_float16(product[i / 2] >> (16U * (i % 2))), worth[i / 2], sum);
    }
  }

  // The last sum that `add` writes for a band.
  [[nodiscard]] KEEL_DEVICE float last_sum(int band) const { return sums_[1].x[2 * band + 1]; }

  // Writes the rows, or their partial results when the keys are split. A row that saw no key gives zeros.
  KEEL_DEVICE void finish(const Params& p, const Work& work, const float* statistics, std::int64_t first_row) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float total = quad_sum(total_[r]);
      const float offset = 128 * quad_sum(offset_[r]);
      const std::int64_t row = first_row + quad_index() + 8 * r;
      if (row >= p.shape.queries) continue;

      const float factor = total == 0 ? 0 : kDrop / total;
      sums_[r].apply(statistics + kValueScale * kDim,
                     [&](float sum, float scale) { return (sum - offset) * factor * scale; });
      const bool split = p.splits > 1;
      const std::int64_t partial = work.first_partial + row;
      std::byte* out =
          split ? reinterpret_cast<std::byte*>(p.partial_out + partial * kDim) : p.out.row(work.batch, work.head, row);
      sums_[r].store(out, split ? DType::kFloat32 : p.out.dtype, split || p.out.vectorised,
                     split ? kDim : static_cast<int>(p.shape.dim));
      if (quad_lane() != 0) continue;
      const float lse = (reference_[r] + (log2f(total) - kLog2LargestWeight)) * kLn2;
      if (split) {
        p.partial_lse[partial] = lse;
      } else if (p.lse) {
        *lse_of(p, work.batch, work.head, row) += lse;
      }
    }
  }

 private:
  // How far a tile's maximum may pass the reference before the sums are rescaled, in log2 units.
  static constexpr float kHeadroom = 16;
  // These keep the sums in float32's normal range: kLift * kDrop is 2^149.
  static constexpr float kLift = kPrecise ? 1 : 0x1p72F;
  static constexpr float kDrop = kPrecise ? 1 : 0x1p77F;

  // Moves the reference up to the new maxima, and takes the offset out of the sums before it costs them precision.
  KEEL_DEVICE void rebase(const float (&top)[2]) {
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(reference_[row], top[row]);
      const float decay = ptx::exp2(reference_[row] - raised);
      const float offset = kPrecise ? 0 : 128 * quad_sum(offset_[row]) * decay;
      KEEL_UNROLLED for (float& sum : sums_[row].x) sum = fmaf(sum, decay, -offset);
      total_[row] *= decay;
      offset_[row] = 0;
      reference_[row] = raised;
    }
  }

  // Bytes are summed after rounding, so that numerator and denominator lose the same. A value with a gain has had its
  // weight divided by that gain: `excess` puts the rest of the weight back into the total.
  template <bool kGains, int kKeys>
  KEEL_DEVICE void round(Weights<kKeys, kPrecise>& weights, const Scores<kKeys>& scores, const Exponents& e,
                         const std::byte* terms, const float (&share)[2]) {
    const Terms excess(terms, kExcessGainTerm, kKeys);
    std::uint32_t bytes[2] = {};
    float rest[2] = {};
    KEEL_UNROLLED for (int band = 0; band < kKeys / 8; band += 2) {
      const float2 first = kGains ? excess.pair(band) : float2{};
      const float2 next = kGains ? excess.pair(band + 1) : float2{};
      KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
        const float w[4] = {scores.weight(e, band, 2 * row), scores.weight(e, band, 2 * row + 1),
                            scores.weight(e, band + 1, 2 * row), scores.weight(e, band + 1, 2 * row + 1)};
        if constexpr (kGains)
          rest[row] = fmaf(w[0], first.x, fmaf(w[1], first.y, fmaf(w[2], next.x, fmaf(w[3], next.y, rest[row]))));
        if constexpr (kPrecise) {
          weights.codes[band / 2][row] = ptx::pack_float16(w[0], w[1]);
          weights.codes[band / 2][row + 2] = ptx::pack_float16(w[2], w[3]);
          rest[row] += w[0] + w[1] + w[2] + w[3];
        } else {
          const std::uint32_t word = ptx::pack_bytes<false>(w[0], w[2], w[1], w[3]);
          weights.codes[band / 4][band % 4 + row] = word;
          bytes[row] = __dp4a(word, 0x01010101U, bytes[row]);
        }
      }
    }
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      if constexpr (kGains || kPrecise) total_[row] = fmaf(rest[row], share[row], total_[row]);
      if constexpr (!kPrecise) {
        total_[row] = fmaf(static_cast<float>(bytes[row]), share[row], total_[row]);
        offset_[row] = fmaf(__uint_as_float(bytes[row]), weights.worth[row], offset_[row]);
      }
    }
  }

  Row<kDim> sums_[2] = {};
  float reference_[2] = {kLowestLogit, kLowestLogit};
  float total_[2] = {};   // This lane's part of the denominator.
  float offset_[2] = {};  // This lane's part.
};

// Whether the sums are due to have their offset taken out.
KEEL_DEVICE bool tidy_at(int tile) { return tile % 256 == 255; }

}  // namespace keel
