// From a tile's integer dot products to the exponents of its softmax weights.
#pragma once

#include "kernels/attend/mask.cuh"
#include "kernels/variants.h"

namespace keel {

// Dot products are summed on top of the bits of this float. They stay under 2^22, so the result is the float
// `kOrigin + dot` with no conversion, and it still orders as an integer.
constexpr float kOrigin = 12582912.F;
constexpr int kOriginBits = 0x4B400000;

// A weight is 2^(score * slope + intercept), which puts each row's largest at 255.
struct Exponents {
  float slope[2];
  float intercept[2];
  float top[2];  // The logit that 255 stands for, in log2 units.
};

// One array of a tile's key terms, as this lane's scores need it.
class Terms {
 public:
  KEEL_DEVICE Terms(const std::byte* terms, KeyTerm which, int keys)
      : runs_(reinterpret_cast<const uint4*>(terms + which * keys * 2) + quad_lane()) {}

  // For this lane's two keys in a band of 8.
  [[nodiscard]] KEEL_DEVICE float2 pair(int band) const {
    const uint4 run = runs_[band / 4 * 4];
    const std::uint32_t words[4] = {run.x, run.y, run.z, run.w};
    return {ptx::widen_float16(words[band % 4]), ptx::widen_float16(words[band % 4] >> 16U)};
  }

  // In a tile with shortfalls, the bytes of this lane's 8 keys in a part of 32.
  [[nodiscard]] KEEL_DEVICE uint2 bytes(int part) const { return *reinterpret_cast<const uint2*>(runs_ + part * 4); }

 private:
  const uint4* runs_;
};

// A warp's scores for 16 rows by kKeys. Of every 8 keys, a lane has two neighbours in each of its two rows.
template <int kKeys>
struct Scores {
  static constexpr int kBands = kKeys / 8;
  int bits[kBands][4];
  float largest[2];

  [[nodiscard]] KEEL_DEVICE float at(int band, int i) const { return __int_as_float(bits[band][i]); }

  // Calls `change(score, row, key term)` on each score and keeps the result.
  template <class Change>
  KEEL_DEVICE void update(const Terms& terms, Change change) {
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const float2 pair = terms.pair(band);
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        bits[band][i] = __float_as_int(change(at(band, i), i / 2, i % 2 == 0 ? pair.x : pair.y));
      }
    }
  }

  // Needs each row's largest score to be positive.
  KEEL_DEVICE void find_largest() {
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      int own = max(bits[0][2 * row], bits[0][2 * row + 1]);
      KEEL_UNROLLED for (int band = 1; band < kBands; ++band) own =
          __vimax3_s32(own, bits[band][2 * row], bits[band][2 * row + 1]);
      largest[row] = __int_as_float(across_quad(own, [](int a, int b) { return max(a, b); }));
    }
  }

  template <Variant kVariant>
  KEEL_DEVICE Exponents exponents(const float (&query_scale)[2], const TileHeader& tile, const std::byte* terms,
                                  const ScoreMask<kKeys>& mask) {
    // The portable kernel takes the maxima before it tests the flags, where they overlap its last products.
    constexpr bool kEarly = kVariant.family == Family::kPortable;
    Exponents result;
    const bool masked = kVariant.masked && mask.matters();
    const float unit[2] = {query_scale[0] * tile.key_scale, query_scale[1] * tile.key_scale};
    if constexpr (kEarly) find_largest();

    if (kVariant.format.precise || (tile.flags & (kKeyBiases | kKeyScales)) != 0 || masked) [[unlikely]] {
      if (kVariant.format.precise || (tile.flags & kKeyScales) != 0 || masked) {
        update(Terms(terms, kScaleTerm, kKeys),
               [](float score, int, float scale) { return (score - kOrigin) * scale; });
        update(Terms(terms, kBiasTerm, kKeys),
               [&](float dot, int row, float bias) { return fmaf(dot, unit[row], bias); });
        if (masked) mask.apply(bits);
        return of_logits(tile.bias);
      }
      // Biases alone are cheaper in the scores' own units. One of them is zero, so the largest score stays positive.
      const float per_unit[2] = {__fdividef(1, fmaxf(unit[0], kFlattest)), __fdividef(1, fmaxf(unit[1], kFlattest))};
      update(Terms(terms, kBiasTerm, kKeys),
             [&](float score, int row, float bias) { return fmaf(bias, per_unit[row], score); });
      if constexpr (kEarly) find_largest();
    }
    if constexpr (!kEarly) find_largest();
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      result.slope[row] = slope_for(unit[row]);
      result.intercept[row] = fmaf(-largest[row], result.slope[row], kLog2LargestWeight);
      result.top[row] = fmaf(largest[row] - kOrigin, unit[row], tile.bias);
    }
    return result;
  }

 private:
  static constexpr float kFlattest = 1e-20F;

  // The intercept is rounded at the size of kOrigin * slope, so a steep slope could push a whole tile out of range.
  // At the upper limit, rounding Q and K has already moved the logits by tens.
  KEEL_DEVICE static float slope_for(float unit) { return fminf(fmaxf(unit, kFlattest), 0.25F); }

  // For scores that are already logits. They are made relative to the largest, which is exact however large it is.
  KEEL_DEVICE Exponents of_logits(float tile_bias) {
    Exponents result;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      float top = kLowestLogit;
      KEEL_UNROLLED for (int i = 0; i < 2 * kBands; ++i) top = ptx::max_or_nan(top, at(i / 2, 2 * row + i % 2));
      top = across_quad(top, [](float a, float b) { return ptx::max_or_nan(a, b); });
      KEEL_UNROLLED for (int i = 0; i < 2 * kBands; ++i) {
        bits[i / 2][2 * row + i % 2] = __float_as_int(at(i / 2, 2 * row + i % 2) - top);
      }
      result.slope[row] = 1;
      result.intercept[row] = kLog2LargestWeight;
      result.top[row] = top + tile_bias;
    }
    return result;
  }
};

}  // namespace keel
