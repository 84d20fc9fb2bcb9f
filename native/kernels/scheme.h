// The decisions of the quantisation scheme, made by the kernels and the CPU reference alike.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/params.h"

namespace keel {

constexpr float kLog2E = 1.44269504089F;
constexpr float kLn2 = 0.69314718056F;
constexpr float kInfinity = INFINITY;
constexpr float kNaN = NAN;
constexpr float kLowestLogit = -3e38F;  // The maximum of a row that has seen no key.

constexpr float kLargestCode = 127;                   // Of Q, K and V.
constexpr float kLog2LargestWeight = 7.99435343686F;  // A row's largest weight in each tile is 255.
constexpr float kUnitFraction = 128;                  // Also what is added to the codes of V.
constexpr float kLargestGain = 32768;

// Q and K are cut to 11 bits as they are rotated, which shrinks each by 2^-12 / ln 2 on average. This undoes both. It
// matters for a sink: 0.07% of its large logit is about 1% of its weight.
constexpr float kRotationGain = 1 + 0x1p-11F / kLn2;

// From a dot product of codes to a logit in log2 units, but for the key's scale.
KEEL_SHARED float scale_of_query(float peak, float softmax_scale, int padded_dim) {
  return peak * fabsf(softmax_scale) * (kRotationGain * kLog2E / kLargestCode / static_cast<float>(padded_dim));
}

template <class To, class From>
KEEL_SHARED To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

KEEL_SHARED bool is_finite(float x) { return fabsf(x) < kInfinity; }

// The factor that takes `peak` to `code`. What is too small to invert becomes zero.
KEEL_SHARED float factor_for(float peak, float code) { return peak > 1e-36F ? code / peak : 0; }

// An additive mask's entry in log2 units. Fill values, the type's lowest number or a quarter of it, hide the key.
KEEL_SHARED float mask_bias(float entry, DType dtype) {
  const bool half_fill = dtype == DType::kFloat16 && (entry == -65504.F || entry == -16376.F);
  return half_fill || entry <= -1e30F ? -kInfinity : entry * kLog2E;
}

// A key's own scale as a fraction of its tile's. The margin keeps it large enough once it is rounded to float16.
KEEL_SHARED float relative_scale(float peak, float largest) { return peak * factor_for(largest, 1.001F) + 0x1p-24F; }

// What the kernels add to scores after each key's own scale. It keeps a row's largest positive nearly always, so that
// they order as integers, and is so small that even the smallest key's lose no precision.
KEEL_SHARED float scaled_origin(float smallest_peak, float largest_peak) {
  return 0x1p22F * relative_scale(fminf(smallest_peak, largest_peak), largest_peak);
}

// Only the masked kernels read folded biases.
KEEL_SHARED bool folds_biases(const Params& p) { return p.mask_form == MaskForm::kPerKey && !p.sparsity.wanted(); }

// A tile's biases are float16, relative to its largest. A causal row may see only keys that are far below that one, so
// a tile with such a bias keeps only which keys are hidden.
KEEL_SHARED bool steep(float bias) { return fabsf(bias) > 16 && is_finite(bias); }

// Biases within a factor of two can be folded into V, at the cost of at most one of its bits for the lightest keys.
KEEL_SHARED bool gentle(float lowest_bias, float highest_bias) {
  return lowest_bias < highest_bias && highest_bias - lowest_bias <= 1;
}
KEEL_SHARED float fraction_for(float relative_bias) {
  return rintf(kUnitFraction * exp2f(relative_bias)) / kUnitFraction;
}

// V's largest code. Times the fractions from a half to 1, 126 rounds up as often as down, and 127 always down.
KEEL_SHARED float value_code(bool fractions) { return fractions ? 126 : kLargestCode; }

// Statistics come from a sample. Any values give exact attention, so only the rounding error depends on them.
KEEL_SHARED constexpr int sample_size(int padded_dim) { return padded_dim > 128 ? 128 : 256; }

// The `index`th of `count` rows spread over `rows`, jittered so that a video's frame period cannot line up with them.
// Row 0, the usual attention sink, is always one.
KEEL_SHARED std::int64_t sampled_row(int index, int count, std::int64_t rows) {
  if (rows <= count) return index;
  const auto jitter = static_cast<std::int64_t>((static_cast<std::uint32_t>(index) * 0x9E3779B9U) >> 24U);
  return (index * std::int64_t{256} + jitter) * rows / (count * std::int64_t{256});
}

// A key whose bias is this low is left out of the sample, whether or not it is strictly hidden.
constexpr float kNegligibleBias = -1000;

// A channel counts as at least a quarter of the average one. The sample may have missed its large entries, such as an
// attention sink's key, and enlarging those would cost more than balancing gains.
KEEL_SHARED float floored(float magnitude, float average) {
  return average > 1e-30F ? fmaxf(magnitude, average / 4) : 1;
}

// Of one channel of the sample.
struct Moments {
  float mean;
  float deviation;

  [[nodiscard]] KEEL_SHARED float rms() const { return hypotf(mean, deviation); }
};

// An offset that all queries share takes up Q's range, and magnifies K's rounding. It can be subtracted, and its exact
// product with each key added as a bias, but then every tile takes the slower branch. `whole` and `centred` are the
// channels' average of Q's size times K's, without that and with it. For noise, logits have a deviation of 1.
KEEL_SHARED bool worth_centring(const Params& p, float whole, float centred) {
  const float logits = whole * fabsf(p.scale) * sqrtf(static_cast<float>(p.shape.dim));
  return p.may_centre_queries && whole > 2 * centred && logits > 2.5F && logits < 2000;  // Biases are float16.
}

// Random signs ahead of the Hadamard rotation, so that no regular pattern lands on one channel.
KEEL_SHARED float rotation_sign(int channel) {
  std::uint32_t hash = (static_cast<std::uint32_t>(channel) + 1) * 0x9E3779B9U;
  hash = (hash ^ (hash >> 15U)) * 0x85EBCA6BU;
  return (hash >> 31U) != 0 ? -1.F : 1.F;
}

// How the peaks (largest magnitudes) of a set of rows compare.
struct Spread {
  float smallest;
  float typical;  // Roughly the geometric mean.
  float largest;

  // A float's bits are close to its logarithm, and integer sums do not depend on their order.
  KEEL_SHARED static std::uint32_t level(float peak) { return same_bits<std::uint32_t>(peak) >> 8U; }
  KEEL_SHARED static float mean_of_levels(std::uint32_t sum, std::uint32_t count) {
    return count == 0 ? 0 : same_bits<float>((sum / count) << 8U);
  }

  // Gaussian rows have `largest` near 1.5 times `typical`.
  [[nodiscard]] KEEL_SHARED bool outlier(float peak) const { return peak > 8 * typical; }
  // Summaries err by far more than their rounding does, so they are seldom worth the slower branch.
  [[nodiscard]] KEEL_SHARED bool uneven_keys(bool summaries) const {
    return summaries ? outlier(largest) : largest > 2.25F * typical;
  }
  // Rounding errors grow with the logits. Where their deviation passes 5.5, as it may in the louder of two modalities,
  // one scale for the tile would cost about 4%. A rotated row's peak is 2.7 times its RMS.
  [[nodiscard]] KEEL_SHARED bool loud_keys(const Params& p, float query_size) const {
    return typical * query_size * fabsf(p.scale) > 5.5F * 2.7F;
  }
  // A value far smaller than the rest marks an attention sink, whose weight would leave the others no resolution.
  [[nodiscard]] KEEL_SHARED bool uneven_values(bool summaries) const {
    return summaries ? outlier(largest) : largest > 3 * typical || 8 * smallest < typical;
  }
};

// How the mean query weighs a tile's keys. Weights are relative to the largest.
struct Focus {
  float total = 0;
  float faint = 0;    // The part that bytes would all but lose.
  float loudest = 0;  // The largest product of a weight and its value's peak.

  KEEL_SHARED void add(float weight, float peak) {
    total += weight;
    faint += weight * 255 < 1 ? weight : 0;
    loudest = fmaxf(loudest, weight * peak);
  }

  // A sink does harm in two ways: its small value is rounded at the others' scale, and their weights at its own.
  // Short of these thresholds the error stays under 3%, and a tile past them takes the slower branch.
  [[nodiscard]] KEEL_SHARED bool has_sink(const Spread& values) const {
    return total > 0 && (loudest < 0.55F * values.typical || faint > 0.018F * total);
  }

  // A sink's value is enlarged this much beyond the others', and its weight lowered to match. That leaves their weights
  // more levels and their values fewer, and this makes the sum of the two errors least.
  [[nodiscard]] KEEL_SHARED float headroom(const Spread& values) const {
    if (!has_sink(values)) return 1;
    return fminf(fmaxf(sqrtf(13.6F * loudest / (values.largest * fmaxf(total - 1, 1e-6F))), 1), 8);
  }
};

// What a value is enlarged by in a tile with gains.
KEEL_SHARED float value_gain(const Spread& values, float peak, float headroom, float weight) {
  const float wanted = values.largest * fmaxf(headroom * weight, 1);
  return peak * kLargestGain > wanted ? wanted / peak : kLargestGain;
}

}  // namespace keel
