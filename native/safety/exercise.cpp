#include "safety/exercise.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

namespace keel::safety {
namespace {

// Sound kernels stay under half of each bound. One bad row in a thousand passes the first, hence the second.
constexpr double kErrorBound = 0.04;
constexpr double kRowErrorBound = 0.12;
constexpr double kLseBound = 0.2;

constexpr std::int64_t kGap = 8;  // Elements after each row.
constexpr std::byte kPoison{0xff};
constexpr double kInfinite = std::numeric_limits<double>::infinity();

int fraction_bits(DType dtype) { return dtype == DType::kBFloat16 ? 7 : 10; }
int exponent_bias(DType dtype) { return dtype == DType::kBFloat16 ? 127 : 15; }

// Rounds towards zero, and flushes small values.
void put(const View& view, std::byte* row, std::int64_t column, double value) {
  int exponent = 0;
  const double fraction = std::frexp(std::abs(value), &exponent);
  const int bits = fraction_bits(view.dtype);
  const int magnitude =
      ((exponent - 1 + exponent_bias(view.dtype)) << bits) + static_cast<int>(std::ldexp(2 * fraction - 1, bits));
  const auto code = static_cast<std::uint16_t>(std::abs(value) < 1e-3 ? 0 : magnitude + (value < 0 ? 0x8000 : 0));
  std::memcpy(row + 2 * column, &code, 2);
}

std::vector<double> get(const View& view, const std::byte* row, std::int64_t columns) {
  const int bits = fraction_bits(view.dtype);
  const int bias = exponent_bias(view.dtype);
  std::vector<double> values;
  for (std::int64_t column = 0; column < columns; ++column) {
    std::uint16_t code = 0;
    std::memcpy(&code, row + 2 * column, 2);
    const int exponent = (code & 0x7fff) >> bits;
    const int significand = (code & ((1 << bits) - 1)) + (exponent > 0 ? 1 << bits : 0);
    const double magnitude =
        exponent > 2 * bias ? kInfinite : std::ldexp(significand, std::max(exponent, 1) - bias - bits);
    values.push_back(code < 0x8000 ? magnitude : -magnitude);
  }
  return values;
}

std::int64_t bytes_for(const Shape& shape, std::int64_t heads, std::int64_t rows) {
  return ceil_div<std::int64_t>(shape.batch * rows * heads * (shape.dim + kGap) * 2, 256) * 256;
}

}  // namespace

Exercise::Exercise(const Problem& problem, DType dtype, bool spikes)
    : problem_(problem),
      dtype_(dtype),
      k_start_(bytes_for(problem.shape, problem.shape.heads, problem.shape.queries)),
      v_start_(k_start_ + bytes_for(problem.shape, problem.shape.kv_heads, problem.shape.keys)),
      out_start_(2 * v_start_ - k_start_),
      lse_start_(out_start_ + k_start_),
      mask_start_(lse_start_ + k_start_),
      block_(static_cast<std::size_t>(mask_start_ + problem.mask.queries * problem.shape.keys), kPoison) {
  const Call call = at(block_.data());
  fill(call, spikes);
  for (std::int64_t batch = 0; batch < problem.shape.batch; ++batch) {
    for (std::int64_t head = 0; head < problem.shape.heads; ++head) solve(call, batch, head);
  }
}

Call Exercise::at(std::byte* base) const {
  const Shape& shape = problem_.shape;
  const std::int64_t pitch = shape.dim + kGap;
  const auto view = [&](std::int64_t start, std::int64_t heads, std::int64_t rows) {
    return make_view(base + start, dtype_, {shape.batch, heads, rows, shape.dim},
                     {rows * heads * pitch, pitch, heads * pitch, 1});
  };
  Call call;
  call.q = view(0, shape.heads, shape.queries);
  call.k = view(k_start_, shape.kv_heads, shape.keys);
  call.v = view(v_start_, shape.kv_heads, shape.keys);
  call.out = view(out_start_, shape.heads, shape.queries);
  call.lse = reinterpret_cast<float*>(base + lse_start_);
  call.scale = 1 / std::sqrt(static_cast<float>(shape.dim));
  if (problem_.mask.batch > 0) {
    call.mask =
        make_view(base + mask_start_, DType::kBool, {1, 1, problem_.mask.queries, shape.keys}, {0, 0, shape.keys, 1});
  }
  return call;
}

// A mask leaves keys 0 to 127 whole, hides 128 to 255, and thins the rest.
bool Exercise::visible(std::int64_t query, std::int64_t key) const {
  if (problem_.causal && key > query) return false;
  if (problem_.mask.batch == 0 || key < 128) return true;
  return key >= 256 && (key + query % problem_.mask.queries) % 3 != 0;
}

// Keys share an offset, a few channels are large in K and small in Q, and every seventh query looks for the last key,
// so that a lost tail shows.
void Exercise::fill(const Call& call, bool spikes) const {
  const Shape& shape = problem_.shape;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run must set the same problem.
  const auto noise = [&] { return (static_cast<double>(random() % 2001) - 1000) / 577; };  // Of variance 1.
  const auto gain = [](std::int64_t c) { return c % 32 == 5 ? 16.0 : 1.0; };
  const auto pattern = [](std::int64_t c) { return c % 3 == 0 ? 1.0 : -1.0; };
  const double pull = 6 / std::sqrt(static_cast<double>(shape.dim));
  for (std::int64_t batch = 0; batch < shape.batch; ++batch) {
    for (std::int64_t c = 0; c < shape.dim; ++c) {
      for (std::int64_t i = 0; i < shape.heads * shape.queries; ++i) {
        const double value = noise() + (i / shape.heads % 7 == 0 ? pull * pattern(c) : 0);
        put(call.q, call.q.row(batch, i % shape.heads, i / shape.heads), c, value / gain(c));
      }
      const double offset = 3 * noise();
      for (std::int64_t i = 0; i < shape.kv_heads * shape.keys; ++i) {
        const std::int64_t key = i / shape.kv_heads;
        const double value = key == shape.keys - 1 ? pattern(c) : noise() * (spikes && key == 70 ? 3 : 1);
        put(call.k, call.k.row(batch, i % shape.kv_heads, key), c, (value + offset) * gain(c));
        put(call.v, call.v.row(batch, i % shape.kv_heads, key), c, noise() * (spikes && key == 40 ? 40 : 1));
      }
    }
  }
  for (std::int64_t query = 0; query < problem_.mask.queries; ++query) {
    for (std::int64_t key = 0; key < shape.keys; ++key)
      call.mask.row(0, 0, query)[key] = std::byte{visible(query, key)};
  }
}

void Exercise::solve(const Call& call, std::int64_t batch, std::int64_t head) {
  const Shape& shape = problem_.shape;
  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
  for (std::int64_t key = 0; key < shape.keys; ++key) {
    keys.push_back(get(call.k, call.k.row(batch, head / shape.sharing(), key), shape.dim));
    values.push_back(get(call.v, call.v.row(batch, head / shape.sharing(), key), shape.dim));
  }
  for (std::int64_t query = 0; query < shape.queries; ++query) {
    const std::vector<double> q = get(call.q, call.q.row(batch, head, query), shape.dim);
    std::vector<double> sums(q.size());
    double total = 0;
    for (std::size_t key = 0; key < keys.size(); ++key) {
      if (!visible(query, static_cast<std::int64_t>(key))) continue;
      // These logits are far too small to overflow a double, so no maximum is taken off.
      const double weight = std::exp(call.scale * std::inner_product(q.begin(), q.end(), keys[key].begin(), 0.0));
      total += weight;
      for (std::size_t c = 0; c < sums.size(); ++c) sums[c] += weight * values[key][c];
    }
    for (const double sum : sums) expected_.push_back(sum / total);
    expected_lse_.push_back(std::log(total));
  }
}

Grade Exercise::grade(std::vector<std::byte> after) const {
  const Shape& shape = problem_.shape;
  const Call call = at(after.data());
  auto expected = expected_.begin();
  double squared_error = 0;
  double squared_size = 0;
  double worst_row = 0;
  double worst_lse = 0;
  for (std::int64_t i = 0; i < std::ssize(expected_lse_); ++i) {
    std::byte* row = call.out.row(i / shape.queries / shape.heads, i / shape.queries % shape.heads, i % shape.queries);
    double row_error = 0;
    double row_size = 0;
    for (const double value : get(call.out, row, shape.dim)) {
      row_error += (value - *expected) * (value - *expected);
      row_size += *expected * *expected;
      ++expected;
    }
    if (!std::isfinite(row_error + call.lse[i])) return {0, "its output is not finite"};
    squared_error += row_error;
    squared_size += row_size;
    worst_row = std::max(worst_row, std::sqrt(row_error / row_size));
    worst_lse = std::max(worst_lse, std::abs(call.lse[i] - expected_lse_[static_cast<std::size_t>(i)]));
    std::fill_n(row, 2 * shape.dim, kPoison);
    std::fill_n(reinterpret_cast<std::byte*>(call.lse + i), sizeof(float), kPoison);
  }
  const double error = std::sqrt(squared_error / squared_size);
  if (after != block_) return {error, "it wrote outside its output"};
  if (error <= kErrorBound && worst_row <= kRowErrorBound && worst_lse <= kLseBound) return {error, ""};
  return {error,
          fmt::format("it gave a wrong result (off by {:.1f}% in all, {:.0f}% in one row, and {:.2f} in log-sum-exp)",
                      100 * error, 100 * worst_row, worst_lse)};
}

}  // namespace keel::safety
