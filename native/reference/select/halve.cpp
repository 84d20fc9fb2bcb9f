// The twins of kernels/select/group/halve.cuh and subtree.cuh.
#include <algorithm>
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

void split(const Params& p, const RowList& list, const Node& node, const Sample& drawn) {
  const Features* features = p.sparse.features + list.offset;
  std::vector<Vector> sample(drawn.count);
  Vector mean{};
  for (int i = 0; i < std::ssize(sample); ++i) {
    sample[i] = vector_of(features[list.order(p)[drawn.position(i)]]);
    for (int j = 0; j < kFeatures; ++j) mean[j] += sample[i][j] / static_cast<float>(sample.size());
  }
  for (Vector& row : sample) std::ranges::transform(row, mean, row.begin(), std::minus{});

  Vector axis = widest_direction(sample, drawn.rounds);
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
  int ties = node.left();
  while (ties > histogram.at(median)) ties -= histogram.at(median++);
  std::array<std::vector<std::uint32_t>, 2> sides;
  for (const std::uint32_t row : rows) {
    const std::uint32_t own = bin(row);
    sides.at(own < median || (own == median && ties-- > 0) ? 0 : 1).push_back(row);
  }
  std::ranges::copy(sides[1], std::ranges::copy(sides[0], rows.begin()).out);
}

void split_all(const Params& p, const RowList& list, const Node& node) {  // NOLINT(misc-no-recursion)
  if (!node.splits()) return;
  split(p, list, node, node.piece == list.leaf ? Sample::in_unit(node) : Sample::in_subtree(node));
  for (const bool right : {false, true}) split_all(p, list, node.half(right));
}

float square_distance(const Features& row, Vector from) {
  std::ranges::transform(from, row.codes, from.begin(), std::minus{});
  return dot(from, from);
}

// A leaf's rows as ranking weighs them: keys as in their summary, and queries by a sample.
std::vector<float> weights_of(const Params& p, const RowList& list, std::span<const std::uint32_t> rows) {
  std::vector<float> weights(rows.size());
  float top = kLowestLogit;
  for (int i = 0; i < std::ssize(rows); ++i) {
    const float sampled = i % (list.leaf / kAveragedRows) == 0 ? 0 : -kInfinity;
    weights[i] = list.side == kKeySide ? p.sparse.mean_query_logits[list.local_head * p.shape.keys + rows[i]] : sampled;
    top = std::fmax(top, weights[i]);
  }
  for (float& weight : weights) weight = std::exp2(weight - top);
  return weights;
}

std::span<const std::uint32_t> rows_of(const Params& p, const RowList& list, int first, int count) {
  return {list.order(p) + std::min(first, list.rows), list.order(p) + std::min(first + count, list.rows)};
}

// Of a unit's rows from their leaves' means.
std::vector<float> square_distances(const Params& p, const RowList& list, const Features* by_row, int unit) {
  std::vector<float> squares;
  for (int leaf = unit * kLeaves; leaf < (unit + 1) * kLeaves; ++leaf) {
    const auto rows = rows_of(p, list, leaf * list.leaf, list.leaf);
    const std::vector<float> weights = weights_of(p, list, rows);
    Vector mean{};
    float total = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const float weight = rounded(kLargestCode * weights[i]);
      for (int j = 0; j < kFeatures; ++j) mean[j] += weight * static_cast<float>(by_row[rows[i]].codes[j]);
      total += weight;
    }
    for (float& x : mean) x = total > 0 ? rounded(x / total) : 0;
    for (const std::uint32_t row : rows) squares.push_back(square_distance(by_row[row], mean));
  }
  return squares;
}

void measure_unit(const Params& p, const RowList& list, int unit) {
  const auto rows = rows_of(p, list, unit * list.unit(), list.unit());
  std::vector<float> squares = square_distances(p, list, p.sparse.features + list.offset, unit);
  if (list.side == kQuerySide) {
    float* scores = outlier_scores_of(p, list, unit);
    std::ranges::transform(squares, scores,
                           [&](float square) { return unit * list.unit() < list.fixed ? 0 : outlier_score(square); });
    scores[p.block_rows] = std::accumulate(scores, scores + rows.size(), 0.F);
  }
  auto square = squares.begin();
  for (int run = unit * kRunsPerTile; run < (unit + 1) * kRunsPerTile && list.side == kKeySide; ++run) {
    float sum = 0, total = 0;
    for (const float weight : weights_of(p, list, rows_of(p, list, run * kRunKeys, kRunKeys))) {
      sum += weight * *square++;
      total += weight;
    }
    p.sparse.variances[list.local_head * runs_of(p) + run] = Projection(p, list.local_head).logit_variance(sum / total);
  }
  const Features* sketches = p.sparse.sketches + list.offset;
  squares = square_distances(p, list, sketches, unit);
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
    const Node node = list.root().descend(p.sparse.depth, index);
    if (p.sparse.depth < list.subtree_depth()) split(p, list, node, Sample::above_subtrees(node));
  }
}

void halve_subtrees(const Params& p) {
  for (std::uint32_t index = 0; index < RowList::count(p); ++index) {
    const RowList list(p, index);
    for (std::uint32_t which = 0; which < 1U << list.subtree_depth(); ++which) split_all(p, list, list.subtree(which));
    for (int first = 0; first < list.rows; first += list.unit()) {
      if (first >= list.fixed) split_all(p, list, Node::of(first, std::min(first + list.unit(), list.rows), list.leaf));
      measure_unit(p, list, first / list.unit());
    }
  }
}

}  // namespace keel::reference
