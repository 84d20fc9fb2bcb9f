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
KEEL_HOST_DEVICE float scale_of_query(float peak, float softmax_scale, int padded_dim) {
  return peak * fabsf(softmax_scale) * (kRotationGain * kLog2E / kLargestCode / static_cast<float>(padded_dim));
}

template <class To, class From>
KEEL_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

KEEL_HOST_DEVICE bool is_finite(float x) { return fabsf(x) < kInfinity; }

// The factor that takes `peak` to `code`. What is too small to invert becomes zero.
KEEL_HOST_DEVICE float factor_for(float peak, float code) {
#if defined(__CUDACC__) && defined(__CUDA_ARCH__)
  return peak > 1e-36F ? __fdividef(code / 4, peak / 4) : 0;  // Within two ulps, for divisors up to 2^126.
#else
  return peak > 1e-36F ? code / peak : 0;
#endif
}

// An additive mask's entry in log2 units. Fill values, the type's lowest number or a quarter of it, hide the key.
KEEL_HOST_DEVICE float mask_bias(float entry, DType dtype) {
  const bool half_fill = dtype == DType::kFloat16 && (entry == -65504.F || entry == -16376.F);
  return half_fill || entry <= -1e30F ? -kInfinity : entry * kLog2E;
}

// A key's own scale as a fraction of its tile's. The margin keeps it large enough once it is rounded to float16. A
// hidden key has no part in `largest`, and centring may have left it far beyond that.
KEEL_HOST_DEVICE float relative_scale(float peak, float largest) {
  return fminf(peak, largest) * factor_for(largest, 1.001F) + 0x1p-24F;
}

// What the kernels add to scores after each key's own scale. It keeps a row's largest positive nearly always, so that
// they order as integers, and is so small that even the smallest key's lose no precision.
KEEL_HOST_DEVICE float scaled_origin(float smallest_peak, float largest_peak) {
  return 0x1p22F * relative_scale(smallest_peak, largest_peak);
}

// A key's bias as its tile stores it, in float16.
KEEL_HOST_DEVICE float bias_term(float relative) { return relative > 65504 ? 65504 : relative; }

// A tile's biases are float16, relative to its largest. A causal row may see only keys that are far below that one, so
// a tile with such a bias keeps only which keys are hidden.
KEEL_HOST_DEVICE bool steep(float bias) { return fabsf(bias) > 16 && is_finite(bias); }

// Biases within a factor of two can be folded into V, at the cost of at most one of its bits for the lightest keys.
KEEL_HOST_DEVICE bool foldable(float lowest_bias, float highest_bias) {
  return lowest_bias < highest_bias && highest_bias - lowest_bias <= 1;
}
KEEL_HOST_DEVICE float fraction_for(float relative_bias) {
  return rintf(kUnitFraction * exp2f(relative_bias)) / kUnitFraction;
}

// V's largest code. Times the fractions from a half to 1, 126 rounds up as often as down, and 127 always down.
KEEL_HOST_DEVICE float value_code(bool fractions) { return fractions ? 126 : kLargestCode; }

// Statistics come from a sample. Any values give exact attention, so only the rounding error depends on them.
KEEL_HOST_DEVICE constexpr int sample_size(int padded_dim) { return padded_dim > 128 ? 128 : 256; }

// The `index`th of `count` rows spread over `rows`, jittered so that a video's frame period cannot line up with them.
// Row 0, the usual attention sink, is always one.
KEEL_HOST_DEVICE std::int64_t sampled_row(int index, int count, std::int64_t rows) {
  if (rows <= count) return index;
  const auto jitter = static_cast<std::int64_t>((static_cast<std::uint32_t>(index) * 0x9E3779B9U) >> 24U);
  return (index * std::int64_t{256} + jitter) * rows / (count * std::int64_t{256});
}

constexpr int kAxisSteps = 3;  // Of power iteration, for Q's principal axis.

// A key whose bias is this low is left out of the sample, whether or not it is strictly hidden.
constexpr float kNegligibleBias = -1000;

// A channel counts as at least a quarter of the average one. The sample may have missed its large entries, such as an
// attention sink's key, and enlarging those would cost more than balancing gains.
KEEL_HOST_DEVICE float floored(float magnitude, float average) {
  return average > 1e-30F ? fmaxf(magnitude, average / 4) : 1;
}

// Of one channel of the sample.
struct Moments {
  float mean;
  float deviation;

  KEEL_HOST_DEVICE float rms() const { return hypotf(mean, deviation); }
};

// Random signs ahead of the Hadamard rotation, so that no regular pattern lands on one channel.
KEEL_HOST_DEVICE float rotation_sign(int channel) {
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
  KEEL_HOST_DEVICE static std::uint32_t level(float peak) { return same_bits<std::uint32_t>(peak) >> 8U; }
  KEEL_HOST_DEVICE static float mean_of_levels(std::uint32_t sum, std::uint32_t count) {
    return count == 0 ? 0 : same_bits<float>((sum / count) << 8U);
  }

  // Gaussian rows have `largest` near 1.5 times `typical`.
  KEEL_HOST_DEVICE bool outlier(float peak) const { return peak > 8 * typical; }
  // Rounding errors grow with the logits. Where their deviation passes 5.5, one scale for the tile would cost about 4%.
  // A rotated row's peak is 2.7 times its RMS. Summaries err by far more than their rounding does, so they are seldom
  // worth the slower branch.
  KEEL_HOST_DEVICE bool uneven_keys(const Params& p, float query_size) const {
    if (p.packs_summaries) return outlier(largest);
    return largest > 2.25F * typical || typical * query_size * fabsf(p.scale) > 5.5F * 2.7F;
  }
  // Biases are stored relative to their tile's largest. A huge key that only some queries see must not set that.
  KEEL_HOST_DEVICE bool bias_apart(const Params& p, float peak) const {
    return (p.causal || p.mask_form == MaskForm::kPerScore) && outlier(peak);
  }
  // A small value may be that of a sink which only some queries attend to, so that `SinkTest` misses it.
  KEEL_HOST_DEVICE bool uneven_values(bool summaries) const {
    return summaries ? outlier(largest) : largest > 3 * typical || 2.5F * smallest < typical;
  }
};

// Rounds a key's channels in turn, so that their errors cancel along two axes: Q's mean and its principal axis. The
// rows of another modality lie far out along those, and would magnify the errors.
struct ErrorFeedback {
  float carried[2] = {};

  // Whether the logits of the rows that lie farthest out have a deviation over 3.
  KEEL_HOST_DEVICE static bool pays(const Params& p, float query_size, float axis_size) {
    return query_size * query_size * fabsf(p.scale) * sqrtf(static_cast<float>(p.shape.dim)) * fmaxf(axis_size, 1) > 3;
  }
  // What the rotated axes are multiplied by, if the mean squares of their elements add up to `squares`. Noise has a
  // principal axis too, which is not worth following.
  KEEL_HOST_DEVICE static float gain(const Params& p, float squares, float query_size) {
    const float typical = static_cast<float>(p.shape.dim) * query_size * query_size;
    return sqrtf(fmaxf(1 - 0.3F * typical / squares, 0) * factor_for(squares + typical / 2, 1));
  }

  KEEL_HOST_DEVICE float round(float x, float first_axis, float second_axis) {
    const float step = 1 / (1 + first_axis * first_axis + second_axis * second_axis);
    const float wanted = x + (carried[0] * first_axis + carried[1] * second_axis) * step;
    const float code = rintf(fminf(fmaxf(wanted, -kLargestCode), kLargestCode));
    carried[0] = fmaf(x - code, first_axis, carried[0]);
    carried[1] = fmaf(x - code, second_axis, carried[1]);
    return code;
  }
};

// How the mean query weighs a tile's keys. Weights are relative to the largest.
struct SinkTest {
  float total = 0;
  float faint = 0;    // The part that bytes would all but lose.
  float loudest = 0;  // The largest product of a weight and its value's peak.

  KEEL_HOST_DEVICE void add(float weight, float peak) {
    total += weight;
    faint += weight * 255 < 1 ? weight : 0;
    loudest = fmaxf(loudest, weight * peak);
  }

  // A sink does harm in two ways: its small value is rounded at the others' scale, and their weights at its own.
  // Short of these thresholds the error stays under 3%, and a tile past them takes the slower branch. An order gathers
  // like keys. So sinks may set the typical value, and a few keys that stand out coarsen most of the other heavy ones.
  KEEL_HOST_DEVICE bool has_sink(const Params& p, const Spread& values) const {
    const float usual = 4.5F * values.smallest < values.largest ? 0.9F * values.largest : values.typical;
    return total > 0 &&
           (loudest < 0.55F * usual || faint > 0.018F * total || (p.sparse.orders != nullptr && total < 10));
  }

  // A sink's value is enlarged this much beyond the others', and its weight lowered to match. That leaves their weights
  // more levels and their values fewer, and this balances the two errors.
  KEEL_HOST_DEVICE float headroom(const Spread& values) const {
    return fminf(fmaxf(sqrtf(25 * loudest / (values.largest * fmaxf(total - 1, 1e-6F))), 1), 8);
  }
};

// What a value is enlarged by in a tile with gains. By the root of its weight, its two roundings err about alike.
KEEL_HOST_DEVICE float value_gain(const Spread& values, float peak, float headroom, float weight) {
  const float wanted = values.largest * fmaxf(headroom * fminf(sqrtf(3 * weight), 1), 1);
  return peak * kLargestGain > wanted ? wanted / peak : kLargestGain;
}

}  // namespace keel
