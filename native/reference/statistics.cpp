// The twin of kernels/pack/statistics.cuh.
#include <numeric>
#include <vector>

#include "kernels/pack/factors.h"
#include "reference/reference.h"
#include "reference/rows.h"

namespace keel::reference {
namespace {

// The sampled rows that `locate` finds, without those that are zero, not finite or outliers.
template <class Locate>
std::vector<Row> sample(const Params& p, const View& view, Locate locate) {
  std::vector<Row> rows;
  std::vector<float> peaks;
  for (int index = 0; index < sample_size(p.padded_dim); ++index) {
    const Row row = load_row(locate(index), view, p.shape.dim);
    const float size = peak(row);
    if (size > 0 && is_finite(size)) {
      rows.push_back(row);
      peaks.push_back(size);
    }
  }
  const Spread spread = spread_of(peaks);
  std::erase_if(rows, [&](const Row& row) { return spread.outlier(peak(row)); });
  return rows;
}

template <class Term>
Row mean(const std::vector<Row>& rows, Term term) {
  Row sums{};
  const float weight = 1.F / static_cast<float>(rows.size());
  for (const Row& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) sums[c] += term(row[c], c) * weight;
  }
  return sums;
}

std::vector<Moments> moments_of(const std::vector<Row>& rows) {
  float largest = 0;
  for (const Row& row : rows) largest = std::fmax(largest, peak(row));
  const float shrink = factor_for(largest, 1);  // Squares must not overflow.
  const Row centre = mean(rows, [](float x, std::size_t) { return x; });
  const Row squares = mean(rows, [&](float x, std::size_t c) {
    const float distance = (x - centre[c]) * shrink;
    return distance * distance;
  });
  std::vector<Moments> moments(centre.size());
  for (std::size_t c = 0; c < centre.size(); ++c) moments[c] = {centre[c], std::sqrt(squares[c]) * largest};
  return moments;
}

// The principal axis, and its reach. See `write_axis`.
std::pair<Row, float> find_axis(std::vector<Row> rows, const std::vector<Moments>& moments) {
  Row axis{};
  for (int c = 0; c < std::ssize(axis); ++c) {
    axis[c] = rotation_sign(c);
    for (Row& row : rows) row[c] = (row[c] - moments[c].mean) * factor_for(moments[c].deviation, 1);
  }
  const auto dot = [&](const Row& row) { return std::inner_product(row.begin(), row.end(), axis.begin(), 0.F); };
  for (int step = 0; step < kAxisSteps; ++step) {
    Row next{};
    for (const Row& row : rows) {
      const float weight = dot(row) / static_cast<float>(rows.size());
      for (std::size_t c = 0; c < row.size(); ++c) next[c] += row[c] * weight;
    }
    axis = next;
  }
  float reach = 0;
  for (const Row& row : rows) reach = std::fmax(reach, std::fabs(dot(row)));
  return {axis, reach};
}

}  // namespace

void gather_statistics(const Params& p) {
  const int count = sample_size(p.padded_dim);
  const auto average = [&](auto of_channel) {
    float sum = 0;
    for (int c = 0; c < p.padded_dim; ++c) sum += of_channel(c) / static_cast<float>(p.shape.dim);
    return sum;
  };
  for (std::uint32_t index = 0; index < p.group_heads; ++index) {
    const Head head(p, index);
    const auto by_key = [&](const View& view) {
      return moments_of(sample(p, view, [&](int i) { return sampled_key(p, head, view, i, count); }));
    };
    const std::vector<Row> rows = sample(p, p.q, [&](int i) { return head.sampled_query(p, i, count); });
    const auto queries = moments_of(rows), keys = by_key(p.k), values = by_key(p.v);
    const auto [axis, reach] = find_axis(rows, queries);
    float* statistics = format_of(p).statistics(p, index);
    for (int c = 0; c < p.padded_dim; ++c) {
      write_score_factors(p, queries.data(), keys.data(), average, statistics, c);
      write_value_factors(p, values.data(), average, statistics, c);
      write_axis(p, queries.data(), axis.data(), reach, average, statistics, c);
    }
  }
}

}  // namespace keel::reference
