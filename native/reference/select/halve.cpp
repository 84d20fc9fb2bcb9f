// The twins of kernels/sparse/axis.cuh, halve.cuh and unit.cuh.
#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/sparse/grouping.h"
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
  const float* logits = p.sparse.mean_query_logits + list.slot * p.shape.keys;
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
  p.sparse.variances[list.slot * runs_of(p) + run] =
      Projection(p, list.slot).logit_variance((squares - dot(sum, sum) / total) / total);
}

void measure_block(const Params& p, const RowList& list, int block) {
  float* oddities = oddities_of(p, list, block);
  const int start = block * p.block_rows;
  const auto features = [&](int position) {
    return vector_of(p.sparse.features[list.offset + list.order(p)[position]]);
  };
  oddities[p.block_rows] = 0;
  for (int first = start; first < std::min(start + p.block_rows, list.rows); first += list.leaf) {
    const int end = std::min(first + list.leaf, list.rows);
    Vector sum{};
    for (int i = first; i < end; ++i) std::ranges::transform(sum, features(i), sum.begin(), std::plus{});
    for (int i = first; i < end; ++i) {
      Vector distance = features(i);
      for (int j = 0; j < kFeatures; ++j) distance[j] -= sum[j] / static_cast<float>(end - first);
      oddities[i - start] = start < list.fixed ? 0 : oddity_of(dot(distance, distance));
      oddities[p.block_rows] += oddities[i - start];
    }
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
      for (std::uint32_t node = 1; node < 1U << list.unit_shift; ++node) {
        split(p, list, list.node_in_unit(unit, static_cast<int>(std::bit_width(node)) - 1, node));
      }
      if (list.side == kQuerySide) measure_block(p, list, unit);
    }
    for (int run = 0; run < runs_of(p) && list.side == kKeySide; ++run) measure_run(p, list, run);
  }
}

}  // namespace keel::reference
