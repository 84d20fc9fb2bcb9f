// The running softmax of a warp's 16 rows.
#pragma once

#include "kernels/attend/weights.cuh"

namespace keel {

// For each row, the factors that take a tile's weights and its products with V into the sums.
struct Rescale {
  float weight[2];
  float product[2];
};

// Each tile's weights are rounded against that tile's own maximum, so a weak tile keeps all 255 levels, and its product
// with V joins float32 sums that are relative to `reference_`.
//
// 8-bit V is stored plus 128. Its products are then never negative and under 2^24, so their bits are also the float
// `product * 2^-149`, and one multiply-add takes them in with no conversion. `offset_` tracks what the 128s add.
template <int kDim, bool kPrecise>
class Softmax {
 public:
  // Whether this lane, whose logits reach `top` in the `index`th tile, needs `make_room` before it.
  KEEL_DEVICE bool crowded(const float (&top)[2], int index) const {
    const bool outgrown = top[0] - reference_[0] > kHeadroom || top[1] - reference_[1] > kHeadroom;
    return outgrown | ((index & (kTidyTiles - 1)) == kTidyTiles - 1);
  }
  KEEL_DEVICE bool needs_room(const float (&top)[2], int index) const {
    return __any_sync(ptx::kWholeWarp, crowded(top, index));
  }

  // Moves the reference up to the new maxima, and takes the offset out of the sums before it costs them precision.
  KEEL_DEVICE void make_room(const float (&top)[2]) {
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(reference_[row], top[row]);
      const float decay = ptx::exp2(reference_[row] - raised);
      const float offset = kUnitFraction * quad_sum(offset_[row]) * decay;
      KEEL_UNROLLED for (float& sum : sums_[row].x) sum = fmaf(sum, decay, -offset);
      total_[row] *= decay;
      offset_[row] = 0;
      reference_[row] = raised;
    }
  }

  // What a tile whose rows reach `top` counts for in the sums.
  KEEL_DEVICE Rescale rescale_for(const float (&top)[2], float value_scale) const {
    Rescale rescale;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      rescale.weight[row] = ptx::exp2(top[row] - reference_[row]);
      rescale.product[row] = rescale.weight[row] * (value_scale * kLift);
    }
    return rescale;
  }

  // Takes a tile's weights into the denominator.
  template <int kKeys, Counting kCounting>
  KEEL_DEVICE void count(const Weights<kKeys, kCounting>& weights, const Rescale& rescale) {
    constexpr float kUnit = kCounting == Counting::kFractions ? 1 / kUnitFraction : 1;
    if constexpr (kCounting == Counting::kGains || kPrecise) count_unrounded(weights.unrounded, rescale);
    if constexpr (!kPrecise) {
      KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
        total_[row] = fmaf(static_cast<float>(weights.rounded[row]), rescale.weight[row] * kUnit, total_[row]);
        offset_[row] = fmaf(__uint_as_float(weights.rounded[row]), rescale.product[row] * kUnit, offset_[row]);
      }
    }
  }

  KEEL_DEVICE void count_unrounded(const float (&sums)[2], const Rescale& rescale) {
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) total_[row] = fmaf(sums[row], rescale.weight[row], total_[row]);
  }

  // Takes in the product of a tile's weights and a band of 8 of V's channels.
  KEEL_DEVICE void add(int band, const int (&product)[4], const Rescale& rescale) {
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      float& sum = sums_[i / 2].x[2 * band + i % 2];
      sum = fmaf(__int_as_float(product[i]), rescale.product[i / 2], sum);
    }
  }
  KEEL_DEVICE void add(int band, const std::uint32_t (&product)[2], const Rescale& rescale) {
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      float& sum = sums_[i / 2].x[2 * band + i % 2];
      sum = fmaf(ptx::widen_float16(product[i / 2] >> (16U * (i % 2))), rescale.product[i / 2], sum);
    }
  }

  // Adds `term(row, i)` to the `i`th of this lane's channels, for each unit of the weight so far.
  KEEL_DEVICE void add_to_mean(auto term) {
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float weight = quad_sum(total_[row]) / kDrop;
      KEEL_UNROLLED for (int i = 0; i < Row<kDim>::kSize; ++i) sums_[row].x[i] =
          fmaf(term(row, i), weight, sums_[row].x[i]);
    }
  }

  // Writes the rows, or their partial results when the keys are split. A row that saw no key gives zeros.
  KEEL_DEVICE void finish(const Params& p, const Work& work, const float* value_scales) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      total_[r] = quad_sum(total_[r]);
      const float offset = kUnitFraction * quad_sum(offset_[r]);
      const float factor = total_[r] == 0 ? 0 : kDrop / total_[r];
      sums_[r].apply(value_scales, [&](float sum, float scale) { return (sum - offset) * factor * scale; });
    }
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const std::int64_t position = work.first_row + warp_index() * 16 + quad_index() + 8 * r;
      if (position >= p.shape.queries) continue;
      const std::int64_t row = work.row(position);
      const bool split = p.splits > 1;
      const std::int64_t partial = work.first_partial + row;
      std::byte* out =
          split ? reinterpret_cast<std::byte*>(p.partial_out + partial * kDim) : p.out.row(work.batch, work.head, row);
      sums_[r].store(out, split ? DType::kFloat32 : p.out.dtype, split || p.out.vectorised,
                     split ? kDim : static_cast<int>(p.shape.dim));
      if (quad_lane() != 0 || !(split || p.lse)) continue;
      const float lse = (reference_[r] + (log2f(total_[r]) - kLog2LargestWeight)) * kLn2;
      if (split) {
        p.partial_lse[partial] = lse;
      } else {
        *lse_of(p, work.batch, work.head, row) += lse;
      }
    }
  }

 private:
  // How far a tile's maximum may pass the reference before the sums are rescaled, in log2 units.
  static constexpr float kHeadroom = 16;
  static constexpr int kTidyTiles = 256;  // How often the offset is taken out of the sums in any case.
  // These keep the sums in float32's normal range: kLift * kDrop is 2^149.
  static constexpr float kLift = kPrecise ? 1 : 0x1p72F;
  static constexpr float kDrop = kPrecise ? 1 : 0x1p77F;

  Row<kDim> sums_[2] = {};
  float reference_[2] = {kLowestLogit, kLowestLogit};
  float total_[2] = {};   // This lane's part of the denominator.
  float offset_[2] = {};  // This lane's part.
};

}  // namespace keel
