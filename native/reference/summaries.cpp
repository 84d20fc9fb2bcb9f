// The twins of kernels/pack/summaries.cuh and term.cuh, and of `average_queries`.
#include <algorithm>

#include "kernels/select/route/routing.h"
#include "reference/reference.h"
#include "reference/rows.h"

namespace keel::reference {
namespace {

using namespace sparse;

void summarise_run(const Params& p, const RowList& list, int run) {
  const int dim = p.padded_dim;
  const Head head(p, list.local_head);
  const float* statistics = format_of(p).statistics(p, list.local_head);
  const auto statistic = [&](Statistic which, int c) { return statistics[which * dim + c]; };

  struct Member {
    Row key{}, value{};
    float dot = 0;
    float logit = -kInfinity;
  };
  std::array<Member, kRunKeys> members;
  float top = kLowestLogit;
  for (int i = 0; i < std::min(kRunKeys, list.rows - run * kRunKeys); ++i) {
    const std::uint32_t row = list.order(p)[run * kRunKeys + i];
    const float bias = key_bias(p, head, row);
    if (bias == -kInfinity) continue;
    Member& member = members.at(i);
    member.key = load_row(list.row(p, row), p.k, p.shape.dim);
    member.value = load_row(head.row(p, p.v, row), p.v, p.shape.dim);
    for (int c = 0; c < dim; ++c) member.dot += (member.key[c] - statistic(kKeyMean, c)) * statistic(kQueryMean, c);
    member.dot *= p.scale * kLog2E;
    member.logit = member.dot + bias;
    top = std::fmax(top, member.logit);
  }
  float total = 0;
  for (const Member& member : members) total += std::exp2(member.logit - top);

  Member mean;
  float spread = 0;
  for (const Member& member : members) {
    const float weight = total == 0 ? 0 : std::exp2(member.logit - top) / total;
    mean.dot += weight * member.dot;
    for (int c = 0; c < dim; ++c) {
      mean.key[c] += weight * member.key[c];
      mean.value[c] += weight * member.value[c];
      const float distance =
          member.value[c] * statistic(kValueFactor, c) * statistic(kValueWeight, c) - statistic(kValueMean, c);
      spread += weight * distance * distance;
    }
  }
  const AddedRows added(p, list.local_head);
  std::copy_n(mean.key.begin(), dim, added.key(AddedRows::summary(run)));
  std::copy_n(mean.value.begin(), dim, added.value(AddedRows::summary(run)));
  finish_summary(p, list.local_head, run, top, total, mean.dot, spread);
}

void add_to_moment(const Params& p, const RowList& list, int position, const Moment& moment) {
  const int dim = p.padded_dim;
  const Head head(p, list.local_head);
  const std::uint32_t row = list.order(p)[position];
  const float bias = key_bias(p, head, row);
  if (bias == -kInfinity) return;
  const float* statistics = format_of(p).statistics(p, list.local_head);
  const AddedRows added(p, list.local_head);
  const int summary = AddedRows::summary(position / kRunKeys);
  Row key = load_row(list.row(p, row), p.k, p.shape.dim);
  const Row value = load_row(head.row(p, p.v, row), p.v, p.shape.dim);
  float dot = 0;
  for (int c = 0; c < dim; ++c) {
    key[c] -= added.key(summary)[c];
    dot += key[c] * statistics[kQueryMean * dim + c];
  }
  const float weight = moment_weight(dot * (p.scale * kLog2E) + bias, *added.bias(summary));
  *moment.weight += weight;
  for (int a = 0; a < dim; ++a) {
    const float own = weight * (value[a] - added.value(summary)[a]) * statistics[kValueFactor * dim + a];
    for (int b = 0; b < dim; ++b) moment.products[a * dim + b] += own * key[b];
  }
}

}  // namespace

void summarise(const Params& p) {
  pack_tiles(p);
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    for (int run = 0; run < runs_of(p); ++run) summarise_run(p, RowList(p, head, kKeySide), run);
  }
}

void gather_moments(const Params& p) {
  std::fill_n(p.sparse.moments, std::size_t{p.group_heads} * kMomentParts * Moment::size(p.padded_dim), 0.F);
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    const RowList list(p, head, kKeySide);
    for (int index = 0; index < kMomentKeys; ++index) {
      const int position = moment_position(list, index);
      if (position < list.rows) add_to_moment(p, list, position, Moment(p, head, index * kMomentParts / kMomentKeys));
    }
  }
}

void make_terms(const Params& p) {
  const int dim = p.padded_dim;
  for (std::int64_t index = 0; index < std::int64_t{p.group_heads} * dim; ++index) {
    const float* statistics = format_of(p).statistics(p, index / dim);
    const AddedRows added(p, index / dim);
    const int key = static_cast<int>(index % dim);
    Row sums{};
    float weight = 0;
    for (int part = 0; part < kMomentParts; ++part) {
      const Moment moment(p, index / dim, part);
      weight += *moment.weight;
      for (int c = 0; c < dim; ++c) sums[c] += moment.products[term_channel(key) * dim + c];
    }
    float dot = 0;
    for (int c = 0; c < dim; ++c) {
      const float x = sums[c] * factor_for(weight, kLn2);
      added.key(key)[c] = x + statistics[kKeyMean * dim + c];
      dot += x * statistics[kQueryMean * dim + c];
    }
    *added.bias(key) = -dot * p.scale;
  }
}

void average_queries(const Params& p) {
  const int dim = p.padded_dim;
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    const RowList queries(p, head, kQuerySide), keys(p, head, kKeySide);
    std::fill_n(p.sparse.histograms + std::size_t{head} * kLevels, kLevels, 0);
    const AddedRows added(p, head);
    for (int i = 0; i < kTileKeys; ++i) added.hide_padding(i);
    for (int leaf = 0; leaf < static_cast<int>(p.row_blocks) * kLeaves; ++leaf) {
      Row sum{};
      for (int i = 0; i < kAveragedRows; ++i) {
        const Row row =
            load_row(queries.row(p, queries.order(p)[averaged_position(queries, leaf, i)]), p.q, p.shape.dim);
        for (int c = 0; c < dim; ++c) sum[c] += row[c] / kAveragedRows;
      }
      float* mean =
          p.sparse.ranking_rows + (block_index(p, head, leaf / kLeaves) * kRankingRows + leaf % kLeaves) * dim;
      std::copy_n(sum.begin(), dim, mean);
      const Row witness = load_row(queries.row(p, queries.witnesses(p, 0)[leaf]), p.q, p.shape.dim);
      std::copy_n(witness.begin(), dim, mean + std::ptrdiff_t{kLeaves} * dim);
    }
    for (int run = 0; run < runs_of(p); ++run) {
      const std::uint32_t row = keys.witnesses(p, 0)[run];
      const float bias = key_bias(p, Head(p, head), row);
      const Row witness = load_row(bias != -kInfinity ? keys.row(p, row) : nullptr, p.k, p.shape.dim);
      std::copy_n(witness.begin(), dim, added.key(added.witness(run)));
      *added.bias(added.witness(run)) = bias * kLn2;
    }
  }
}

}  // namespace keel::reference
