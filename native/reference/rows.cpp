#include "reference/rows.h"

#include <algorithm>

namespace keel::reference {
namespace {

constexpr std::uint32_t kMagnitudeBits = 0x7FFFFFFFU;

template <class T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Multiplying by a power of two moves float16's exponent range, subnormals included, onto float32's.
float widen_float16(std::uint16_t half) {
  const std::uint32_t magnitude = (half & 0x7FFFU) << 13U;
  const bool special = (half & 0x7C00U) == 0x7C00U;
  const float value = special ? same_bits<float>(magnitude | 0x7F800000U) : same_bits<float>(magnitude) * 0x1p112F;
  return (half & 0x8000U) != 0 ? -value : value;
}

std::uint32_t round_off(std::uint32_t bits, std::uint32_t dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U)) >> dropped;
}

std::uint16_t narrow_float16(float x) {
  if (std::isnan(x)) return 0x7FFF;
  const float size = std::fabs(x);
  const std::uint32_t magnitude = size < 0x1p-14F
                                      ? static_cast<std::uint32_t>(rounded(size * 0x1p24F))
                                      : std::min(round_off(same_bits<std::uint32_t>(size * 0x1p-112F), 13), 0x7C00U);
  return static_cast<std::uint16_t>(magnitude | (std::signbit(x) ? 0x8000U : 0));
}

std::uint16_t narrow_bfloat16(float x) {
  return std::isnan(x) ? 0x7FFF : static_cast<std::uint16_t>(round_off(same_bits<std::uint32_t>(x), 16));
}

}  // namespace

float load(const std::byte* at, DType dtype) {
  if (dtype == DType::kFloat32) return read<float>(at);
  const auto half = read<std::uint16_t>(at);
  return dtype == DType::kFloat16 ? widen_float16(half) : same_bits<float>(std::uint32_t{half} << 16U);
}

void store(std::byte* at, DType dtype, float x) {
  if (dtype == DType::kFloat32) {
    std::memcpy(at, &x, sizeof x);
  } else {
    const std::uint16_t half = dtype == DType::kFloat16 ? narrow_float16(x) : narrow_bfloat16(x);
    std::memcpy(at, &half, sizeof half);
  }
}

float as_float16(float x) { return widen_float16(narrow_float16(x)); }

Row load_row(const std::byte* source, const View& view, std::int64_t dim) {
  Row row{};
  if (source == nullptr) return row;
  for (std::int64_t c = 0; c < dim; ++c) row[c] = load(source + c * view.column_stride, view.dtype);
  return row;
}

float read_mask(const Params& p, std::int64_t batch, std::int64_t head, std::int64_t query, std::int64_t key) {
  const std::byte* at = p.mask.row(batch, head, query) + key * p.mask.column_stride;
  if (p.mask.dtype == DType::kBool) return *at != std::byte{0} ? 0 : -kInfinity;
  return mask_bias(load(at, p.mask.dtype), p.mask.dtype);
}

float key_bias(const Params& p, const Head& head, std::int64_t key) {
  if (key >= p.shape.keys) return -kInfinity;
  return p.mask_form == MaskForm::kPerKey ? read_mask(p, head.batch, head.index, 0, key) : 0;
}

const std::byte* sampled_key(const Params& p, const Head& head, const View& view, int which, int count) {
  const std::int64_t key = sampled_row(which, count, p.shape.keys);
  return key_bias(p, head, key) > kNegligibleBias ? head.row(p, view, key) : nullptr;
}

void rotate(std::span<float> row) {
  for (float& x : row) x = same_bits<float>(same_bits<std::uint32_t>(x) & 0xFFFFE000U);  // As the tensor cores cut it.
  // Every level pairs neighbours and parts sums from differences, which vectorises well and ends in the natural order.
  Row spare;
  const std::size_t half = row.size() / 2;
  for (std::size_t span = 1; span < row.size(); span *= 2) {
    for (std::size_t i = 0; i < half; ++i) {
      spare[i] = row[2 * i] + row[2 * i + 1];
      spare[half + i] = row[2 * i] - row[2 * i + 1];
    }
    std::copy_n(spare.begin(), row.size(), row.begin());
  }
}

float peak(std::span<const float> row) {
  std::int32_t largest = 0;
  for (const float x : row)
    largest = std::max(largest, static_cast<std::int32_t>(same_bits<std::uint32_t>(x) & kMagnitudeBits));
  return same_bits<float>(largest);
}

Spread spread_of(std::span<const float> peaks) {
  Spread spread{.smallest = kInfinity, .typical = 0, .largest = 0};
  std::uint32_t levels = 0;
  std::uint32_t count = 0;
  for (const float size : peaks) {
    if (size < 0) continue;
    spread.smallest = std::min(spread.smallest, size);
    spread.largest = std::max(spread.largest, size);
    levels += Spread::level(size);
    count += size > 0 ? 1 : 0;
  }
  spread.typical = Spread::mean_of_levels(levels, count);
  return spread;
}

}  // namespace keel::reference
