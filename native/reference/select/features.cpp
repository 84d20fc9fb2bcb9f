// The twins of kernels/select/group/basis.cuh and project.cuh.
#include <algorithm>
#include <vector>

#include "kernels/select/group/grouping.h"
#include "reference/reference.h"
#include "reference/rows.h"

namespace keel::reference {
namespace {

using namespace sparse;
using Columns = std::vector<std::array<float, kFeatures>>;

// left^T right, where `left(k, i)` has `right.size()` rows and `columns` columns.
template <class Left>
Columns multiply(int columns, Left left, const Columns& right) {
  Columns out(columns);
  for (int i = 0; i < columns; ++i) {
    for (int k = 0; k < std::ssize(right); ++k) {
      for (int j = 0; j < kFeatures; ++j) out[i][j] += left(k, i) * right[k][j];
    }
  }
  return out;
}

void orthonormalise(Columns& columns, Columns gram) {
  std::array<float, kFeatures> shifts{};
  for (int j = 0; j < kFeatures; ++j) shifts[j] = kPivotShift * gram[j][j];
  for (int j = 0; j < kFeatures; ++j) {
    const float pivot = gram[j][j] + shifts[j];
    const bool usable = pivot > std::fmax(shifts[j] / 2, 1e-30F);
    for (int later = j + 1; later < kFeatures && usable; ++later) {
      const float part = gram[j][later] / pivot;
      for (auto& row : columns) row[later] -= part * row[j];
      for (int i = j + 1; i < kFeatures; ++i) gram[i][later] -= part * gram[j][i];
    }
    for (auto& row : columns) row[j] *= usable ? 1 / std::sqrt(pivot) : 0;
  }
}

Row centred_row(const Params& p, const std::byte* source, const float* statistics, int side) {
  Row row = load_row(source, side == kKeySide ? p.k : p.q, p.shape.dim);
  for (int c = 0; c < p.padded_dim; ++c) row[c] -= mean_row(p, statistics, side)[c];
  return row;
}

void gather_covariance(const Params& p, std::uint32_t index, int side) {
  const int dim = p.padded_dim;
  const Head head(p, index);
  const float* statistics = format_of(p).statistics(p, index);
  float* covariance = covariance_of(p, index, side);
  std::fill_n(covariance, dim * dim, 0.F);
  int count = 0;
  for (int i = 0; i < kCovarianceRows; ++i) {
    const std::byte* source =
        side == kKeySide ? sampled_key(p, head, p.k, i, kCovarianceRows) : head.sampled_query(p, i, kCovarianceRows);
    Row row = centred_row(p, source, statistics, side);
    for (int c = 0; c < dim; ++c) row[c] *= inverse_size(p, statistics, side, c);
    if (source == nullptr || !(peak(row) <= kLargestSampled)) continue;
    ++count;
    for (int c = 0; c < dim; ++c)
      row[c] += kept_mean(side) * mean_row(p, statistics, side)[c] * inverse_size(p, statistics, side, c);
    for (int a = 0; a < dim; ++a) {
      const float own = row[a];
      for (int b = 0; b < dim; ++b) covariance[a * dim + b] += own * row[b];
    }
  }
  for (int i = 0; i < dim * dim; ++i) {
    covariance[i] *= balance_of(p, statistics, i / dim) / static_cast<float>(std::max(count, 1));
    covariance[i] *= balance_of(p, statistics, i % dim);
  }
}

void find_basis(const Params& p, std::uint32_t head) {
  const int dim = p.padded_dim;
  std::array<Columns, kSides> sides{Columns(dim), Columns(dim)};
  for (int i = 0; i < dim * kFeatures; ++i)
    sides[kKeySide][i / kFeatures][i % kFeatures] = random_sign(i / kFeatures, i % kFeatures);
  float captured = 0;
  for (int step = 0; step < kBasisSteps; ++step) {
    const float* covariance = covariance_of(p, head, step % 2);
    Columns& next = sides.at(1 - step % 2);
    next = multiply(
        dim, [&](int k, int i) { return covariance[k * dim + i]; }, sides.at(step % 2));
    const Columns gram = multiply(
        kFeatures, [&](int k, int i) { return next[k][i]; }, sides.at(step % 2));
    captured = 0;
    for (int j = 0; j < kFeatures; ++j) captured += gram[j][j];
    orthonormalise(next, gram);
  }

  const float* statistics = format_of(p).statistics(p, head);
  const Projection projection(p, head);
  const float factor = feature_factor(captured);
  for (int side = 0; side < kSides; ++side) {
    for (int c = 0; c < dim; ++c) {
      rotate(sides.at(side)[c]);
      const float scale = factor * balance_of(p, statistics, c) * inverse_size(p, statistics, side, c);
      for (int j = 0; j < kFeatures; ++j) projection.matrix(side)[c * kFeatures + j] = sides.at(side)[c][j] * scale;
    }
  }
  float total = 0;
  for (int i = 0; i < dim * dim; ++i)
    total += covariance_of(p, head, kKeySide)[i] * covariance_of(p, head, kQuerySide)[i];
  projection.describe(captured, total);
}

}  // namespace

void gather_covariances(const Params& p) {
  for (std::uint32_t index = 0; index < p.group_heads * kSides; ++index)
    gather_covariance(p, index / kSides, static_cast<int>(index % kSides));
}

void find_bases(const Params& p) {
  for (std::uint32_t head = 0; head < p.group_heads; ++head) find_basis(p, head);
}

void project(const Params& p) {
  for (std::uint32_t index = 0; index < RowList::count(p); ++index) {
    const RowList list(p, index);
    const float* statistics = format_of(p).statistics(p, list.local_head);
    const float* matrix = Projection(p, list.local_head).matrix(list.side);
    Row factors{};
    for (int c = 0; c < p.padded_dim; ++c) factors[c] = sketch_factor(p, statistics, list.side, c);
    for (int row = 0; row < list.rows; ++row) {
      list.order(p)[first_position(p.sparse.exact, row, list.rows)] = row;
      const float bias = list.side == kKeySide ? key_bias(p, Head(p, list.local_head), row) : 0;
      const Row centred = bias == -kInfinity ? Row{} : centred_row(p, list.row(p, row), statistics, list.side);
      std::array<float, kFeatures> sums{}, sketch{};
      float dot = 0;
      for (int c = 0; c < p.padded_dim; ++c) {
        for (int j = 0; j < kFeatures; ++j) sums[j] += centred[c] * matrix[c * kFeatures + j];
        sketch[c % kFeatures] += centred[c] * factors[c];
        dot += centred[c] * mean_row(p, statistics, kQuerySide)[c];
      }
      const auto code = [](float sum) {
        return static_cast<std::int8_t>(std::isnan(sum) ? 0 : rounded(std::clamp(sum, -128.F, 127.F)));
      };
      std::ranges::transform(sums, p.sparse.features[list.offset + row].codes, code);
      std::ranges::transform(sketch, p.sparse.sketches[list.offset + row].codes, code);
      if (list.side == kKeySide)
        p.sparse.mean_query_logits[list.local_head * p.shape.keys + row] = dot * (p.scale * kLog2E) + bias;
    }
  }
}

}  // namespace keel::reference
