#include "safety/known_answer.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "kernels/select/route/routing.h"
#include "reference/rows.h"

namespace keel::safety {
namespace {

// Sound kernels stay near half of each bound, or under. One bad row in a thousand passes the first, hence the second.
constexpr double kErrorBound = 0.04;
constexpr double kRowErrorBound = 0.12;
constexpr double kLseBound = 0.2;

constexpr std::int64_t kGap = 8;  // Elements after each row.
constexpr std::byte kPoison{0xff};
constexpr double kInfinite = std::numeric_limits<double>::infinity();

void put(const View& view, std::byte* row, std::int64_t column, double value) {
  reference::store(row + column * element_bytes(view.dtype), view.dtype, static_cast<float>(value));
}

double get(const View& view, const std::byte* row, std::int64_t column) {
  return reference::load(row + column * element_bytes(view.dtype), view.dtype);
}

// `rows` rows of a head, one after the other.
std::vector<double> get_rows(const View& view, std::int64_t batch, std::int64_t head, std::int64_t rows,
                             std::int64_t dim) {
  std::vector<double> values(rows * dim);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t c = 0; c < dim; ++c) values[row * dim + c] = get(view, view.row(batch, head, row), c);
  }
  return values;
}

std::int64_t bytes_for(const Setting& setting, std::int64_t heads, std::int64_t rows) {
  const Shape& shape = setting.problem.shape;
  return ceil_div<std::int64_t>(shape.batch * rows * heads * (shape.dim + kGap) * element_bytes(setting.dtype), 256) *
         256;
}

std::int64_t blocks(const Problem& problem, std::int64_t rows) {
  return problem.block_size > 0 ? ceil_div<std::int64_t>(rows, problem.block_size) : 0;
}

// Two blocks in five, which differ between heads.
bool keeps(std::int64_t head, std::int64_t row, std::int64_t column) { return (head + row + 2 * column) % 5 < 2; }

}  // namespace

KnownAnswer::KnownAnswer(const Setting& setting)
    : setting_(setting),
      k_start_(bytes_for(setting, problem().shape.heads, problem().shape.queries)),
      v_start_(k_start_ + bytes_for(setting, problem().shape.kv_heads, problem().shape.keys)),
      out_start_(2 * v_start_ - k_start_),
      lse_start_(out_start_ + k_start_),
      mask_start_(lse_start_ + k_start_),
      keep_start_(mask_start_ + 4 * problem().mask.queries * problem().shape.keys),
      block_(static_cast<std::size_t>(keep_start_ + problem().shape.heads * blocks(problem(), problem().shape.queries) *
                                                        blocks(problem(), problem().shape.keys)),
             kPoison) {
  const Call call = at(block_.data());
  fill(call);
  fill_mask(call.mask);
  fill_blocks(call.keep);
  for (std::int64_t batch = 0; batch < problem().shape.batch; ++batch) {
    for (std::int64_t head = 0; head < problem().shape.heads; ++head) solve(call, batch, head);
  }
}

Call KnownAnswer::at(std::byte* base) const {
  const Shape& shape = problem().shape;
  const std::int64_t pitch = shape.dim + kGap;
  const auto view = [&](std::int64_t start, std::int64_t heads, std::int64_t rows) {
    return make_view(base + start, setting_.dtype, {shape.batch, heads, rows, shape.dim},
                     {rows * heads * pitch, pitch, heads * pitch, 1});
  };
  Call call;
  call.q = view(0, shape.heads, shape.queries);
  call.k = view(k_start_, shape.kv_heads, shape.keys);
  call.v = view(v_start_, shape.kv_heads, shape.keys);
  call.out = view(out_start_, shape.heads, shape.queries);
  call.lse = reinterpret_cast<float*>(base + lse_start_);
  call.scale = 1 / std::sqrt(static_cast<float>(shape.dim));
  call.tolerance = setting_.tolerance;
  call.density = setting_.density;
  if (problem().mask.batch > 0) {
    call.mask = make_view(base + mask_start_, setting_.additive ? setting_.dtype : DType::kBool,
                          {1, 1, problem().mask.queries, shape.keys}, {0, 0, shape.keys, 1});
  }
  const std::int64_t rows = blocks(problem(), shape.queries), columns = blocks(problem(), shape.keys);
  call.keep =
      make_view(base + keep_start_, DType::kBool, {1, shape.heads, rows, columns}, {0, rows * columns, columns, 1});
  return call;
}

// A mask leaves keys 0 to 127 whole, hides 128 to 255, and thins the rest. If it is additive, its biases are within a
// factor of two on the first 128 keys and steep on the last. Every type holds them exactly. A causal call's
// first rows see only keys whose bias is very low.
double KnownAnswer::bias(std::int64_t query, std::int64_t key) const {
  if (problem().mask.batch == 0) return 0;
  if (problem().causal && setting_.additive && key < 9) return -512;
  const std::int64_t phase = key + query % problem().mask.queries;
  if (key >= 128 && (key < 256 || phase % 3 == 0)) return -kInfinite;
  return setting_.additive ? static_cast<double>(phase % 5) * (key < 128 ? -0.125 : -0.75) : 0;
}

void KnownAnswer::fill_mask(const View& mask) const {
  for (std::int64_t query = 0; query < problem().mask.queries; ++query) {
    for (std::int64_t key = 0; key < problem().shape.keys; ++key) {
      if (setting_.additive) {
        put(mask, mask.row(0, 0, query), key, bias(query, key));
      } else {
        mask.row(0, 0, query)[key] = std::byte{bias(query, key) == 0};
      }
    }
  }
}

void KnownAnswer::fill_blocks(const View& keep) const {
  const Shape& shape = problem().shape;
  for (std::int64_t i = 0; i < shape.heads * blocks(problem(), shape.queries); ++i) {
    for (std::int64_t column = 0; column < blocks(problem(), shape.keys); ++column)
      keep.row(0, i % shape.heads, i / shape.heads)[column] =
          std::byte{keeps(i % shape.heads, i / shape.heads, column)};
  }
}

// Keys share an offset, a few channels are large in K and small in Q, and every seventh query looks for the last key,
// so that a lost tail shows.
void KnownAnswer::fill(const Call& call) const {
  const bool spikes = setting_.rows == Rows::kSpikes;
  const Shape& shape = problem().shape;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run must set the same problem.
  const auto noise = [&] { return (static_cast<double>(random() % 2001) - 1000) / 577; };  // Of variance 1.
  const auto gain = [](std::int64_t c) { return c % 32 == 5 ? 16.0 : 1.0; };
  const auto pattern = [](std::int64_t c) { return c % 3 == 0 ? 1.0 : -1.0; };
  const auto shared = [&](std::int64_t head, std::int64_t c) {
    return setting_.rows == Rows::kOffset ? 6 * std::cos(static_cast<double>(c * c + 2 * head)) : 0;
  };
  const bool scene = setting_.rows == Rows::kScene;
  const auto scattered = [](std::int64_t row) { return static_cast<double>(row * 618 % 1001) / 1000; };
  const auto wave = [](double along, std::int64_t c) {
    return std::cos(along * static_cast<double>(3 + 3 * c) + static_cast<double>(c * c));
  };
  const double pull = 6 / std::sqrt(static_cast<double>(shape.dim));
  for (std::int64_t batch = 0; batch < shape.batch; ++batch) {
    for (std::int64_t c = 0; c < shape.dim; ++c) {
      for (std::int64_t i = 0; i < shape.heads * shape.queries; ++i) {
        double value = noise() + (i / shape.heads % 7 == 0 ? pull * pattern(c) : 0) + shared(i % shape.heads, c);
        if (scene) value = 3 * wave(0.4 + scattered(i) / 10, c);
        put(call.q, call.q.row(batch, i % shape.heads, i / shape.heads), c, value / gain(c));
      }
      const double offset = 3 * noise();
      for (std::int64_t i = 0; i < shape.kv_heads * shape.keys; ++i) {
        const std::int64_t key = i / shape.kv_heads;
        double k = key == shape.keys - 1 ? pattern(c) : noise() * (spikes && key == 70 ? 3 : 1);
        double v = noise() * (spikes && key == 40 ? 40 : 1);
        if (setting_.rows == Rows::kCurve) {
          const double along = 2 * scattered(key);
          k = std::cos(along + static_cast<double>(c * c)) + k / 50;
          v = std::cos(along * 2 + static_cast<double>(c)) + v / 4;
        }
        if (scene) k = wave(scattered(key), c) + v / 4;
        put(call.k, call.k.row(batch, i % shape.kv_heads, key), c, (k + offset) * gain(c));
        put(call.v, call.v.row(batch, i % shape.kv_heads, key), c, v);
      }
    }
  }
}

void KnownAnswer::solve(const Call& call, std::int64_t batch, std::int64_t head) {
  const Shape& shape = problem().shape;
  const std::vector<double> queries = get_rows(call.q, batch, head, shape.queries, shape.dim);
  const std::vector<double> keys = get_rows(call.k, batch, head * shape.kv_heads / shape.heads, shape.keys, shape.dim);
  const std::vector<double> values =
      get_rows(call.v, batch, head * shape.kv_heads / shape.heads, shape.keys, shape.dim);
  for (std::int64_t query = 0; query < shape.queries; ++query) {
    const double* q = &queries[query * shape.dim];
    std::vector<double> sums(shape.dim);
    double total = 0;
    for (std::int64_t key = 0; key < shape.keys; ++key) {
      if ((problem().causal && key > query) || bias(query, key) == -kInfinite) continue;
      if (const int size = problem().block_size; size > 0 && !keeps(head, query / size, key / size)) continue;
      // These logits are far too small to overflow a double, so no maximum is taken off.
      const double dot = std::inner_product(q, q + shape.dim, &keys[key * shape.dim], 0.0);
      const double weight = std::exp(call.scale * dot + bias(query, key));
      total += weight;
      for (std::int64_t c = 0; c < shape.dim; ++c) sums[c] += weight * values[key * shape.dim + c];
    }
    for (const double sum : sums) expected_.push_back(sum / total);
    expected_lse_.push_back(std::log(total));
  }
}

Grade KnownAnswer::grade(std::vector<std::byte> after) const {
  const Shape& shape = problem().shape;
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
    for (std::int64_t c = 0; c < shape.dim; ++c) {
      const double value = get(call.out, row, c);
      row_error += (value - *expected) * (value - *expected);
      row_size += *expected * *expected;
      ++expected;
    }
    if (!std::isfinite(row_error + call.lse[i])) return {0, "its output is not finite"};
    squared_error += row_error;
    squared_size += row_size;
    worst_row = std::max(worst_row, std::sqrt(row_error / row_size));
    worst_lse = std::max(worst_lse, std::abs(call.lse[i] - expected_lse_[static_cast<std::size_t>(i)]));
    std::fill_n(row, shape.dim * element_bytes(setting_.dtype), kPoison);
    std::fill_n(reinterpret_cast<std::byte*>(call.lse + i), sizeof(float), kPoison);
  }
  const double error = std::sqrt(squared_error / squared_size);
  if (after != block_) return {error, "it wrote outside its output"};
  const double allowed = setting_.tolerance;
  if (error <= kErrorBound + allowed && worst_row <= kRowErrorBound + 5 * allowed && worst_lse <= kLseBound + allowed)
    return {error, ""};
  return {error,
          fmt::format("it gave a wrong result (off by {:.1f}% in all, {:.0f}% in one row, and {:.2f} in log-sum-exp)",
                      100 * error, 100 * worst_row, worst_lse)};
}

// Broken routing mostly keeps every tile, which is right but slow, or misjudges the error, which nothing else shows.
std::string KnownAnswer::routing_fault(const sparse::Outcome& outcome, std::int64_t pairs, double error) const {
  if (setting_.rows != Rows::kScene) return {};
  if (outcome.kept < 0 || 5 * std::int64_t{outcome.kept} > 3 * pairs)
    return fmt::format("it kept {} of {} tiles, where few matter", outcome.kept, pairs);
  if (outcome.term != 1) return "it left out the first-order term, where keys and values vary together";
  if (outcome.error >= error / 2 - 0.01 && outcome.error <= 2 * error) return {};
  return fmt::format("it estimated an error of {:.1f}%, and made one of {:.1f}%", 100 * outcome.error, 100 * error);
}

}  // namespace keel::safety
