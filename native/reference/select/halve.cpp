// The twins of kernels/select/group/axis.cuh, halve.cuh and unit.cuh.
#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "kernels/select/group/grouping.h"
#include "reference/reference.h"
#include "reference/rows.h"

namespace keel::reference {
namespace {

using namespace sparse;
using Vector = std::array<float, kFeatures>;

Vector vector_of(const Features& features) {
  Vector vector{};
  std::ranges::copy(features.codes, vector.begin());
  return vector;
}

// In 8 sums, which the compiler may then keep side by side.
float dot(const Vector& a, const Vector& b) {
  std::array<float, 8> sums{};
  for (int i = 0; i < kFeatures; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

// Two-means on centred rows, from several starts. The length is the mean absolute deviation along the direction.
Vector widest_direction(const std::vector<Vector>& sample, int rounds) {
  const float weight = 1 / static_cast<float>(sample.size());
  Vector best{};
  for (std::size_t start = 0; start < kAxisStarts; ++start) {
    Vector direction = sample[start * sample.size() / kAxisStarts];
    for (int round = 0; round < rounds; ++round) {
      Vector sum{};
      for (const Vector& row : sample) {
        const float signed_weight = std::copysign(weight, dot(row, direction));
        for (int j = 0; j < kFeatures; ++j) sum[j] += signed_weight * row[j];
      }
      direction = sum;
    }
    if (dot(direction, direction) >= dot(best, best)) best = direction;
  }
  return best;
}

void split(const Params& p, const RowList& list, const Node& node) {
  if (node.left == 0) return;
  const Features* features = p.sparse.features + list.offset;
  std::vector<Vector> sample(Node::sample(node.size));
  Vector mean{};
  for (int i = 0; i < std::ssize(sample); ++i) {
    sample[i] = vector_of(features[list.order(p)[node.sampled(i)]]);
    for (int j = 0; j < kFeatures; ++j) mean[j] += sample[i][j] / static_cast<float>(sample.size());
  }
  for (Vector& row : sample) std::ranges::transform(row, mean, row.begin(), std::minus{});

  Vector axis = widest_direction(sample, node.rounds());
  const float inverse = factor_for(std::sqrt(dot(axis, axis)), 1);
  for (float& x : axis) x = rounded(x * inverse * kLargestCode);
  const float centre = dot(axis, mean);
  const auto bin = [&](std::uint32_t row) {
    return bin_of(dot(vector_of(features[row]), axis) - centre, inverse * (kBinsPerDeviation / kLargestCode));
  };

  const std::span<std::uint32_t> rows(list.order(p) + node.first, node.size);
  std::array<int, kBins> histogram{};
  for (const std::uint32_t row : rows) ++histogram.at(bin(row));
  std::uint32_t median = 0;
  int ties = node.left;
  while (ties > histogram.at(median)) ties -= histogram.at(median++);
  std::array<std::vector<std::uint32_t>, 2> sides;
  for (const std::uint32_t row : rows) {
    const std::uint32_t own = bin(row);
    sides.at(own < median || (own == median && ties-- > 0) ? 0 : 1).push_back(row);
  }
  std::ranges::copy(sides[1], std::ranges::copy(sides[0], rows.begin()).out);
}

void measure_run(const Params& p, const RowList& list, int run) {
  const int first = std::min(run * kRunKeys, list.rows);
  const std::span<const std::uint32_t> rows(list.order(p) + first, std::min(kRunKeys, list.rows - first));
  const float* logits = p.sparse.mean_query_logits + list.local_head * p.shape.keys;
  float top = kLowestLogit;
  for (const std::uint32_t row : rows) top = std::fmax(top, logits[row]);
  Vector sum{};
  float squares = 0;
  float total = 0;
  for (const std::uint32_t row : rows) {
    const float weight = std::exp2(logits[row] - top);
    const Vector features = vector_of(p.sparse.features[list.offset + row]);
    for (int j = 0; j < kFeatures; ++j) sum[j] += weight * features[j];
    squares += weight * dot(features, features);
    total += weight;
  }
  p.sparse.variances[list.local_head * runs_of(p) + run] =
      Projection(p, list.local_head).logit_variance((squares - dot(sum, sum) / total) / total);
}

float square_distance(const Features& row, Vector from) {
  std::ranges::transform(from, row.codes, from.begin(), std::minus{});
  return dot(from, from);
}

// A leaf's mean as ranking sees it: keys are weighted as in their summary, and queries sampled.
Vector leaf_mean(const Params& p, const RowList& list, const Features* by_row, int leaf) {
  std::vector<std::pair<std::uint32_t, float>> members;  // Rows, and the logs of their weights.
  for (int i = 0; list.side == kQuerySide && i < kAveragedRows; ++i)
    members.emplace_back(list.order(p)[averaged_position(list, leaf, i)], 0);
  for (int i = leaf * kRunKeys; list.side == kKeySide && i < std::min((leaf + 1) * kRunKeys, list.rows); ++i)
    members.emplace_back(list.order(p)[i],
                         p.sparse.mean_query_logits[list.local_head * p.shape.keys + list.order(p)[i]]);
  float top = kLowestLogit, total = 0;
  for (const auto& [row, logit] : members) top = std::fmax(top, logit);
  Vector mean{};
  for (const auto& [row, logit] : members) {
    const float weight = rounded(kLargestCode * std::exp2(logit - top));
    for (int j = 0; j < kFeatures; ++j) mean[j] += weight * static_cast<float>(by_row[row].codes[j]);
    total += weight;
  }
  for (float& x : mean) x = total > 0 ? rounded(x / total) : 0;
  return mean;
}

// Of a unit's rows from their leaves' means.
std::vector<float> square_distances(const Params& p, const RowList& list, const Features* by_row, int unit) {
  std::vector<float> squares;
  Vector mean{};
  for (int i = unit * list.unit(); i < std::min((unit + 1) * list.unit(), list.rows); ++i) {
    if (i % list.leaf == 0) mean = leaf_mean(p, list, by_row, i / list.leaf);
    squares.push_back(square_distance(by_row[list.order(p)[i]], mean));
  }
  return squares;
}

void measure_unit(const Params& p, const RowList& list, int unit) {
  const int first = unit * list.unit();
  const std::span<const std::uint32_t> rows(list.order(p) + first, std::min(list.unit(), list.rows - first));
  if (list.side == kQuerySide) {
    float* scores = outlier_scores_of(p, list, unit);
    std::ranges::transform(square_distances(p, list, p.sparse.features + list.offset, unit), scores,
                           [&](float square) { return first < list.fixed ? 0 : outlier_score(square); });
    scores[p.block_rows] = std::accumulate(scores, scores + rows.size(), 0.F);
  }
  const Features* sketches = p.sparse.sketches + list.offset;
  std::vector<float> squares = square_distances(p, list, sketches, unit);
  for (std::uint32_t& witness : std::span(list.witnesses(p, unit), kLeaves)) {
    witness = rows[std::ranges::max_element(squares) - squares.begin()];
    for (std::size_t i = 0; i < rows.size(); ++i)
      squares[i] = std::min(squares[i], square_distance(sketches[rows[i]], vector_of(sketches[witness])));
  }
}

}  // namespace

void halve(const Params& p) {
  for (std::uint32_t index = 0; index < RowList::count(p) << p.sparse.depth; ++index) {
    const RowList list(p, index >> p.sparse.depth);
    split(p, list, list.node(p.sparse.depth, index));
  }
}

void halve_units(const Params& p) {
  for (std::uint32_t index = 0; index < RowList::count(p); ++index) {
    const RowList list(p, index);
    for (int unit = 0; unit < ceil_div(list.rows, list.unit()); ++unit) {
      for (std::uint32_t node = 1; node < kLeaves; ++node) {
        split(p, list, list.node_in_unit(unit, static_cast<int>(std::bit_width(node)) - 1, node));
      }
      measure_unit(p, list, unit);
    }
    for (int run = 0; run < runs_of(p) && list.side == kKeySide; ++run) measure_run(p, list, run);
  }
}

}  // namespace keel::reference
