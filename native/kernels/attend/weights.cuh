// A tile's softmax weights, rounded into the operand of the product with V.
#pragma once

#include "kernels/attend/scores.cuh"

namespace keel {

// How a tile's weights join the denominator. Bytes are summed after rounding, so that it loses what the numerator does.
enum class Counting : std::uint8_t {
  kPlain,
  kFractions,  // Each byte times its key's fraction.
  kGains,      // An enlarged value has had its weight divided by as much. The rest of that weight counts unrounded.
  kPrecise,    // Float16 weights count unrounded.
};

template <int kKeys, Counting kCounting>
class Weights {
  static constexpr bool kGains = kCounting == Counting::kGains;
  static constexpr bool kPrecise = kCounting == Counting::kPrecise;

 public:
  static constexpr int kSteps = kKeys / (kPrecise ? 16 : 32);
  std::uint32_t codes[kSteps][4];
  // This lane's part of each row's sum.
  std::uint32_t rounded[2] = {};
  float unrounded[2] = {};

  KEEL_DEVICE Weights(const Scores<kKeys>& scores, const Exponents& exponents, const Tile& tile)
      : scores_(scores),
        exponents_(exponents),
        excess_(tile.terms, kExcessGainTerm, kKeys),
        fractions_(tile.fractions(kKeys)) {}

  // Keeps the compiler from sharing these exponents with another Weights', which would hold them all in registers.
  KEEL_DEVICE void keep_apart() {
    KEEL_UNROLLED for (float& slope : exponents_.slope) slope = __uint_as_float(ptx::held(__float_as_uint(slope)));
  }

  // Left alone, the compiler takes the keys in any order and works so far ahead that no product starts until nearly all
  // are done. So each 16 keys wait for a weight from kLag keys before.
  template <int kLag = 32>
  KEEL_DEVICE void round() {
    float last[kKeys / 16][2];
    KEEL_UNROLLED for (int band = 0; band < kKeys / 8; band += 2) {
      const float2 low = kGains ? excess_.pair(band) : float2{};
      const float2 high = kGains ? excess_.pair(band + 1) : float2{};
      KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
        float& intercept = exponents_.intercept[row];
        if (band >= kLag / 8) intercept = fmaf(0.F, last[band / 2 - kLag / 16][row], intercept);
        float w[4];
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
          w[i] = ptx::exp2(fmaf(scores_.at(band + i / 2, 2 * row + i % 2), exponents_.slope[row], intercept));
        }
        float& sum = unrounded[row];
        if constexpr (kGains) sum = fmaf(w[0], low.x, fmaf(w[1], low.y, fmaf(w[2], high.x, fmaf(w[3], high.y, sum))));
        if constexpr (kPrecise) {
          codes[band / 2][row] = ptx::pack_float16(w[0], w[1]);
          codes[band / 2][row + 2] = ptx::pack_float16(w[2], w[3]);
          sum += w[0] + w[1] + w[2] + w[3];
        } else {
          std::uint32_t& word = codes[band / 4][band % 4 + row];
          word = ptx::pack_bytes<false>(w[0], w[2], w[1], w[3]);
          rounded[row] = __dp4a(word, fractions(band / 2), rounded[row]);
        }
        last[band / 2][row] = kGains ? sum : w[3];  // Or the sum would be left to the end, and hold every weight.
      }
    }
  }

 private:
  // Of this lane's four keys in the `index`th 16.
  KEEL_DEVICE std::uint32_t fractions(int index) const {
    if constexpr (kCounting != Counting::kFractions) return 0x01010101U;
    const uint4 run = fractions_[index / 4];
    const std::uint32_t words[4] = {run.x, run.y, run.z, run.w};
    return words[index % 4];
  }

  const Scores<kKeys>& scores_;
  Exponents exponents_;
  Terms excess_;
  const uint4* fractions_;
};

}  // namespace keel
