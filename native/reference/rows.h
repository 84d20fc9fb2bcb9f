// Element types, and what the reference does to one row.
#pragma once

#include <array>
#include <span>

#include "kernels/layout.h"

namespace keel::reference {

// Room for the widest row. Channels past the head size are zero.
using Row = std::array<float, 256>;

// One element of a floating type. Stores round to nearest, ties to even.
float load(const std::byte* at, DType dtype);
void store(std::byte* at, DType dtype, float x);
float as_float16(float x);

// A null source gives zeros.
Row load_row(const std::byte* source, const View& view, std::int64_t dim);

// A mask's entry as a bias in log2 units.
float read_mask(const Params& p, std::int64_t batch, std::int64_t head, std::int64_t query, std::int64_t key);
// The bias that a head's key gets from a per-key mask. Padding is hidden.
float key_bias(const Params& p, const Head& head, std::int64_t key);
// As `Head::sampled_query`, for a row of `p.k` or `p.v`.
const std::byte* sampled_key(const Params& p, const Head& head, const View& view, int which, int count);

// The Walsh-Hadamard transform, not normalised.
void rotate(std::span<float> row);
// The largest magnitude, or NaN.
float peak(std::span<const float> row);
// Negative peaks are left out, and zeros do not count towards the typical one.
Spread spread_of(std::span<const float> peaks);

// Rounds to nearest, ties to even, for magnitudes under 2^22.
inline float rounded(float x) { return (x + 12582912.F) - 12582912.F; }

}  // namespace keel::reference
