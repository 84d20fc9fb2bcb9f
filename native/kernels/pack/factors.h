// A head's statistics, from the moments of its channels. Shared by the kernel and the CPU reference.
#pragma once

#include "kernels/layout.h"

namespace keel {

// Each writes channel `c`'s. `average(of_channel)` gives the average of a function over the head's channels.

KEEL_HOST_DEVICE void write_score_factors(const Params& p, const Moments* queries, const Moments* keys, auto average,
                                          float* statistics, int c) {
  // An offset that all queries share takes up Q's range, and magnifies K's rounding. It can be subtracted, and its
  // exact product with each key added as a bias, but then every tile takes the slower branch. For noise, `logits` is 1.
  const float whole = average([=](int i) { return queries[i].rms() * keys[i].deviation; });
  const float centred = average([=](int i) { return queries[i].deviation * keys[i].deviation; });
  const float logits = whole * fabsf(p.scale) * sqrtf(static_cast<float>(p.shape.dim));
  const bool centre = whole > 2 * centred && logits > 2.5F && logits < 2000;  // Biases are float16.

  // A sink's key lies along the mean query, and magnifies Q's rounding. So balancing leaves that mean at least 4 times
  // as long as a typical element.
  const float key = floored(keys[c].deviation, average([=](int i) { return keys[i].deviation; }));
  const float mean_square = average([=](int i) { return queries[i].mean * queries[i].mean; });
  const float most = centre ? 0 : key / whole * mean_square * static_cast<float>(p.shape.dim) / 16;
  const float query = floored(fminf(fmaxf(queries[c].deviation, most), queries[c].rms()),
                              average([=](int i) { return centre ? queries[i].deviation : queries[i].rms(); }));

  const auto put = [&](Statistic which, float value) { statistics[which * p.padded_dim + c] = value; };
  put(kKeyMean, keys[c].mean);
  put(kQueryMean, queries[c].mean);
  put(kQueryCentre, centre ? queries[c].mean : 0);
  put(kCentred, centre ? 1 : 0);
  const float query_factor = rotation_sign(c) * sqrtf(key) / sqrtf(query);
  const float key_factor = rotation_sign(c) * sqrtf(query) / sqrtf(key);
  put(kQueryFactor, query_factor);
  put(kKeyFactor, key_factor);
  put(kKeyShift, -keys[c].mean * key_factor);
  put(kKeyLogit, queries[c].mean * query_factor * (p.scale * kLog2E));
  put(kQuerySize, sqrtf(centre ? centred : whole));
  put(kQueryRoot, sqrtf(query));
  put(kKeyRoot, sqrtf(key));
}

KEEL_HOST_DEVICE void write_value_factors(const Params& p, const Moments* values, auto average, float* statistics,
                                          int c) {
  const float usual = average([=](int i) { return values[i].rms(); });
  const float size = floored(values[c].rms(), usual);
  const auto put = [&](Statistic which, float value) { statistics[which * p.padded_dim + c] = value; };
  put(kValueScale, size);
  put(kValueFactor, 1 / size);
  put(kValueMean, values[c].mean / floored(usual, usual));
  put(kValueWeight, size / floored(usual, usual));
}

// `axis` is in units of each channel's deviation, and `reach` is its largest product with a sampled row in those units.
KEEL_HOST_DEVICE void write_axis(const Params& p, const Moments* queries, const float* axis, float reach, auto average,
                                 float* statistics, int c) {
  const float square = average([=](int i) { return axis[i] * axis[i]; });
  const float factor = factor_for(square * static_cast<float>(p.shape.dim), 1) * reach;
  statistics[kQueryAxis * p.padded_dim + c] = axis[c] * factor * queries[c].deviation;
  statistics[kAxisSize * p.padded_dim + c] = sqrtf(square) * factor;
}

}  // namespace keel
