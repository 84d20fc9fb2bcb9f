// From a tile's integer dot products to the exponents of its softmax weights.
#pragma once

#include "kernels/attend/mask.cuh"
#include "kernels/attend/tile.cuh"
#include "kernels/variants.h"

namespace keel {

// A weight is 2^(score * slope + intercept), which puts each row's largest at 255.
struct Exponents {
  float slope[2];
  float intercept[2];
  float top[2];  // The logit that 255 stands for, in log2 units.
};

// A warp's scores for 16 rows by kKeys. Of every 8 keys, a lane has two neighbours in each of its two rows.
template <int kKeys>
struct Scores {
  static constexpr int kBands = kKeys / 8;
  int bits[kBands][4];

  KEEL_DEVICE float at(int band, int i) const { return __int_as_float(bits[band][i]); }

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

  // In log2 units, and relative to the bias in the tile's header.
  KEEL_DEVICE void to_logits(const Tile& tile) {
    update(Terms(tile.terms, kScaleTerm, kKeys),
           [](float score, int, float scale) { return (score - kOrigin) * scale; });
    update(Terms(tile.terms, kBiasTerm, kKeys),
           [&](float dot, int row, float bias) { return fmaf(dot, tile.unit[row], bias); });
  }

  // Of this lane's scores in a row, if it is positive. Two chains of maxima halve the wait for them.
  KEEL_DEVICE float own_largest(int row) const {
    int chains[2];
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const int a = bits[band][2 * row], b = bits[band][2 * row + 1];
      chains[band % 2] = band < 2 ? max(a, b) : __vimax3_s32(chains[band % 2], a, b);
    }
    return __int_as_float(max(chains[0], chains[1]));
  }

  // These two keep the scores' own units and an origin, which is cheaper than `to_logits`. The tile is `after_scales`.
  KEEL_DEVICE void take_scales(const Tile& tile) {
    update(Terms(tile.terms, kScaleTerm, kKeys),
           [&](float score, int, float scale) { return fmaf(score, scale, fmaf(-kOrigin, scale, tile.origin)); });
  }
  // One bias is zero, so `kOrigin` keeps a row's largest score positive.
  KEEL_DEVICE void take_biases(const Tile& tile) {
    const float per_unit[2] = {ptx::reciprocal(fmaxf(tile.unit[0], kFlattest)),
                               ptx::reciprocal(fmaxf(tile.unit[1], kFlattest))};
    update(Terms(tile.terms, kBiasTerm, kKeys),
           [&](float score, int row, float bias) { return fmaf(bias, per_unit[row], score); });
  }

  // Whether `plain_exponents` might fail this lane after `take_scales`: its largest is negative, or a key is huge.
  KEEL_DEVICE static bool beyond_plain(const float (&own)[2], const Tile& tile) {
    return (__float_as_int(own[0]) | __float_as_int(own[1])) < 0 || fmaxf(tile.unit[0], tile.unit[1]) > kSteepest;
  }

  // For a tile with no mask. Takes each row's `own_largest`.
  KEEL_DEVICE static Exponents plain_exponents(const float (&own)[2], const Tile& tile) {
    Exponents result;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float largest = __int_as_float(quad_max(__float_as_int(own[row])));
      result.slope[row] = slope_for(tile.unit[row]);
      result.intercept[row] = fmaf(-largest, result.slope[row], kLog2LargestWeight);
      result.top[row] = tile.logit(largest, row);
    }
    return result;
  }

  // What `plain_exponents` gives, bit for bit, and right also for a row that is `beyond_plain`. Past logits of a
  // million the slope is still limited: rounding Q and K has then moved them by thousands.
  KEEL_DEVICE Exponents general_exponents(const Tile& tile) const {
    Exponents result;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float top = largest(row);
      result.slope[row] = slope_for(tile.unit[row], fmaxf(kSteepest, 0x1p20F * ptx::reciprocal(fabsf(top))));
      result.intercept[row] = fmaf(-top, result.slope[row], kLog2LargestWeight);
      result.top[row] = tile.logit(top, row);
    }
    return result;
  }

  // Takes a tile's key terms too, by way of its logits. It is slower than the above, and far less code.
  KEEL_DEVICE Exponents exponents_by_logits(const Tile& tile) {
    to_logits(tile);
    return of_logits(tile.header.bias);
  }

  // Applies a mask to scores that have taken their key terms.
  KEEL_DEVICE Exponents masked_exponents(const Tile& tile, const ScoreMask<kKeys>& mask) {
    const bool as_logits = tile.has(kKeyScales | kKeyBiases) || !mask.only_hides();
    if (as_logits) {
      const float unit[2] = {ptx::max_or_nan(tile.unit[0], kFlattest), ptx::max_or_nan(tile.unit[1], kFlattest)};
      KEEL_UNROLLED for (auto& band : bits) {
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
          band[i] = __float_as_int((__int_as_float(band[i]) - tile.origin) * unit[i / 2]);
        }
      }
    }
    mask.apply(bits);
    if (as_logits) return of_logits(tile.header.bias);

    Exponents result = plain_exponents({own_largest(0), own_largest(1)}, tile);
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      if (result.intercept[row] != kInfinity) continue;
      result.intercept[row] = 0;  // The row sees no key of this tile.
      result.top[row] = kLowestLogit;
    }
    return result;
  }

  // For a tile of summaries. Biases are added in the scores' own units, and the summaries of kept tiles
  // get minus infinity. Bit 2 * band of `kept` is for this lane's two in that band.
  KEEL_DEVICE Exponents summary_exponents(const Tile& tile, std::uint32_t kept) {
    constexpr std::uint32_t kHidden = 0xFC00FC00U;
    if (tile.has(kKeyScales)) [[unlikely]] {
      update(Terms(tile.terms, kScaleTerm, kKeys),
             [](float score, int, float scale) { return fmaf(score - kOrigin, scale, kOrigin); });
    }
    const Terms biases(tile.terms, kBiasTerm, kKeys);
    const float unit[2] = {ptx::max_or_nan(tile.unit[0], kFlattest), ptx::max_or_nan(tile.unit[1], kFlattest)};
    const float per_unit[2] = {__fdividef(1, unit[0]), __fdividef(1, unit[1])};
    float own[4] = {kLowestLogit, kLowestLogit, kLowestLogit, kLowestLogit};
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const float2 bias = Terms::widen((kept >> (2 * band) & 1U) != 0 ? kHidden : biases.word(band));
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        bits[band][i] = __float_as_int(fmaf(i % 2 == 0 ? bias.x : bias.y, per_unit[i / 2], at(band, i)));
        own[i] = ptx::max_or_nan(own[i], at(band, i));
      }
    }
    Exponents result;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float largest = across_quad(ptx::max_or_nan(own[2 * row], own[2 * row + 1]), ptx::max_or_nan);
      result.slope[row] = slope_for(unit[row]);
      result.intercept[row] = fmaf(-largest, result.slope[row], kLog2LargestWeight);
      result.top[row] = largest == kLowestLogit ? kLowestLogit : fmaf(largest - kOrigin, unit[row], tile.header.bias);
    }
    return result;
  }

 private:
  static constexpr float kFlattest = 1e-20F;
  static constexpr float kSteepest = 0.25F;

  // The intercept is rounded at the size of kOrigin * slope, so a steep slope could push a whole tile out of range.
  // At the upper limit, rounding Q and K has already moved the logits by tens.
  KEEL_DEVICE static float slope_for(float unit, float steepest = kSteepest) {
    return fminf(fmaxf(unit, kFlattest), steepest);
  }

  // Of a row's scores of either sign, or NaN.
  KEEL_DEVICE float largest(int row) const {
    float top = kLowestLogit;
    KEEL_UNROLLED for (int i = 0; i < 2 * kBands; ++i) top = ptx::max_or_nan(top, at(i / 2, 2 * row + i % 2));
    return across_quad(top, [](float a, float b) { return ptx::max_or_nan(a, b); });
  }

  // For scores that are already logits. They are made relative to the largest, which is exact however large it is.
  KEEL_DEVICE Exponents of_logits(float tile_bias) {
    Exponents result;
    KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
      const float top = largest(row);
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
