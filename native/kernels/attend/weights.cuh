// A tile's softmax weights, rounded into the operand of the product with V.
#pragma once

#include "kernels/attend/scores.cuh"

namespace keel {

// Bytes are summed after rounding, so that numerator and denominator lose the same. With kGains, a value that was
// enlarged has had its weight divided by as much, and the rest of that weight joins the denominator unrounded.
template <int kKeys, bool kPrecise, bool kGains>
class Weights {
 public:
  static constexpr bool kHasGains = kGains;
  static constexpr int kSteps = kKeys / (kPrecise ? 16 : 32);
  std::uint32_t codes[kSteps][4];
  // This lane's part of each row's sum.
  std::uint32_t rounded[2] = {};
  float unrounded[2] = {};

  KEEL_DEVICE Weights(const Scores<kKeys>& scores, const Exponents& exponents, const std::byte* terms)
      : scores_(scores), exponents_(exponents), excess_(terms, kExcessGainTerm, kKeys) {}

  // Keeps the compiler from sharing these exponents with another Weights', which would hold them all in registers.
  KEEL_DEVICE void keep_apart() {
    KEEL_UNROLLED for (float& slope : exponents_.slope) slope = __uint_as_float(ptx::held(__float_as_uint(slope)));
  }

  // Left alone, the compiler takes the keys in any order and works so far ahead that no product starts until nearly all
  // are done. So each 16 keys wait for a weight from 32 keys before.
  KEEL_DEVICE void round() {
    float last[kKeys / 16][2];
    KEEL_UNROLLED for (int band = 0; band < kKeys / 8; band += 2) {
      const float2 low = kGains ? excess_.pair(band) : float2{};
      const float2 high = kGains ? excess_.pair(band + 1) : float2{};
      KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
        float& intercept = exponents_.intercept[row];
        if (band >= 4) intercept = fmaf(0.F, last[band / 2 - 2][row], intercept);
        float w[4];
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
          w[i] = ptx::exp2(fmaf(scores_.at(band + i / 2, 2 * row + i % 2), exponents_.slope[row], intercept));
        }
        last[band / 2][row] = w[3];
        float& sum = unrounded[row];
        if constexpr (kGains) sum = fmaf(w[0], low.x, fmaf(w[1], low.y, fmaf(w[2], high.x, fmaf(w[3], high.y, sum))));
        if constexpr (kPrecise) {
          codes[band / 2][row] = ptx::pack_float16(w[0], w[1]);
          codes[band / 2][row + 2] = ptx::pack_float16(w[2], w[3]);
          sum += w[0] + w[1] + w[2] + w[3];
        } else {
          std::uint32_t& word = codes[band / 4][band % 4 + row];
          word = ptx::pack_bytes<false>(w[0], w[2], w[1], w[3]);
          rounded[row] = __dp4a(word, 0x01010101U, rounded[row]);
        }
      }
    }
  }

  // What the rounded weights of a row lose to the keys' shortfalls, in 256ths. This lane's part.
  [[nodiscard]] KEEL_DEVICE float shortfall(int row) const {
    std::uint32_t sum = 0;
    KEEL_UNROLLED for (int step = 0; step < kSteps; ++step) {
      const uint2 bytes = excess_.bytes(step);
      sum = __dp4a(codes[step][row], bytes.x, __dp4a(codes[step][row + 2], bytes.y, sum));
    }
    return static_cast<float>(sum);
  }

 private:
  const Scores<kKeys>& scores_;
  Exponents exponents_;
  Terms excess_;
};

}  // namespace keel
