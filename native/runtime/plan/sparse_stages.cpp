#include <algorithm>

#include "kernels/select/route/routing.h"
#include "runtime/plan/stages.h"

namespace keel::sparse {
namespace {

// For nodes of up to `rows` rows.
LaunchShape halving_grid(std::int64_t nodes, int rows) {
  // Measured. A large node's axis takes so long that it is best if all of them run at once.
  const int rows_per_thread = rows > 4096 ? 18 : 9;
  const int warps = std::min(ceil_div(rows, 32 * rows_per_thread), kMostHalveThreads / 32);
  const Sample sample = Sample::above_subtrees(Node::of(0, rows, kTileKeys));
  return grid(nodes, 32 * warps, false, std::max(sample.count * kFeatures, warps * kBins * 4));
}

LaunchShape subtree_grid(std::int64_t subtrees, const Node& keys, const Node& queries) {
  const auto bytes = [](const Node& node) { return node.pieces * (kBins * 4 + node.piece * (kFeatures + 2)); };
  return grid(subtrees, 32 * std::max(keys.pieces, queries.pieces), false, std::max(bytes(keys), bytes(queries)));
}

// The group as a call of its own, with one batch entry, for a launch whose inputs lie in scratch.
Params alone(const Params& p) {
  Params local = p;
  local.shape.batch = 1;
  local.shape.heads = p.group_heads;
  local.gqa_ratio = 1;
  local.shape.dim = p.padded_dim;
  local.first_head = 0;
  local.lse = nullptr;
  return local;
}

View view_of(float* data, std::int64_t head_size, std::int64_t row_size) {
  return {reinterpret_cast<std::byte*>(data), 0, head_size * 4, row_size * 4, 4, DType::kFloat32, true};
}

std::int64_t units_of(const Params& p) { return std::max<std::int64_t>(p.tiles, p.row_blocks); }

// As the keys of a dense call under a key mask.
void pack_added_tiles(const Params& p, const Launcher& launch) {
  const AddedRows added(p, 0);
  Params local = alone(p);
  local.packs_summaries = true;
  local.sparse.orders = nullptr;
  local.shape.keys = AddedRows::keys(p);
  local.k = view_of(added.key(0), AddedRows::size(p), p.padded_dim);
  local.v = view_of(added.value(0), AddedRows::size(p), p.padded_dim);
  local.mask = view_of(added.bias(0), AddedRows::size(p), 0);
  local.mask_form = MaskForm::kPerKey;
  local.tiles = p.head_tiles - p.tiles;
  local.packed = format_of(p).tile(p, 0, term_tile(p));
  keel::pack_tiles(local, false, launch);
}

}  // namespace

void describe(Params& p, const ExactRows& exact, std::int64_t wave_blocks) {
  p.sparse.wave_blocks = static_cast<std::uint32_t>(wave_blocks);
  p.sparse.exact = exact;
  p.sparse.pilot_size = pilot_size(p.shape.queries);
  p.sparse.pilot_rounds = pilot_rounds(p.shape);
  p.head_tiles = first_witness_tile(p) + summary_tiles(p);
  p.visit_words = ceil_div(first_witness_tile(p), 32);
  p.sparse.exact_tiles = ceil_div(exact_rows(exact, static_cast<int>(p.shape.keys)), kTileKeys);
  p.sparse.exact_blocks = ceil_div(exact_rows(exact, static_cast<int>(p.shape.queries)), p.block_rows);
}

void lay_out_order(Params& p, Arena& arena, std::int64_t heads) {
  arena.take(p.sparse.outcomes, p.shape.batch * p.shape.heads);
  arena.take(p.sparse.orders, heads * ordered_rows(p));
  arena.take(p.sparse.variances, heads * runs_of(p));
  arena.take(p.sparse.witness_rows, heads * leaves_of(p));
  arena.take(p.sparse.pilot_rows, heads * p.sparse.pilot_rounds * p.sparse.pilot_size);
  arena.take(p.sparse.pilots, heads * p.sparse.pilot_rounds * p.sparse.pilot_size);
}

void lay_out_grouping(Params& p, Arena& arena, std::int64_t heads) {
  arena.take(p.sparse.covariances, heads * kSides * p.padded_dim * p.padded_dim);
  arena.take(p.sparse.projections, heads * Projection::size(p.padded_dim));
  arena.take(p.sparse.features, heads * ordered_rows(p));
  arena.take(p.sparse.sketches, heads * ordered_rows(p));
  arena.take(p.sparse.binned, heads * ordered_rows(p));
  arena.take(p.sparse.mean_query_logits, heads * p.shape.keys);
  arena.take(p.sparse.outlier_scores, heads * p.row_blocks * (p.block_rows + 1));
}

void lay_out_routing(Params& p, Arena& arena, std::int64_t heads) {
  const std::int64_t blocks = heads * p.row_blocks;
  arena.take(p.sparse.risks, heads * runs_of(p));
  arena.take(p.sparse.levels, blocks * p.tiles);
  arena.take(p.sparse.histograms, heads * kLevels);
  arena.take(p.sparse.jobs, blocks);
  arena.take(p.sparse.ladders, heads * p.sparse.pilot_size * 2 * kLevels);
  arena.take(p.sparse.visits, blocks * p.visit_words);

  // The rest has been packed, and the tiles have been ranked, before the pilot writes over it.
  Arena pilot = arena;
  const std::int64_t probes = heads * p.sparse.pilot_size * probes_in_row(p);
  pilot.take(p.sparse.probe_masses, probes);
  pilot.take(p.sparse.probe_sketches, probes);
  arena.take(p.sparse.added_rows, heads * AddedRows::size(p));
  arena.take(p.sparse.moments, heads * kMomentParts * Moment::size(p.padded_dim));
  arena.take(p.sparse.ranking_rows, blocks * kRankingRows * p.padded_dim);
  if (pilot.used() > arena.used()) arena = pilot;
}

void move_to_group(Params& p, std::int64_t heads) {
  p.sparse.outcomes += p.first_head;
  p.sparse.orders += heads * ordered_rows(p);
  p.sparse.variances += heads * runs_of(p);
  p.sparse.witness_rows += heads * leaves_of(p);
  p.sparse.pilot_rows += heads * p.sparse.pilot_rounds * p.sparse.pilot_size;
  p.sparse.pilots += heads * p.sparse.pilot_rounds * p.sparse.pilot_size;
}

void order_rows(const Params& p, bool largest_launches, const Launcher& launch) {
  const std::int64_t lists = RowList::count(p);
  const auto chunks = ceil_div<std::int64_t>(std::max(p.shape.keys, p.shape.queries), kProjectRows);
  launch({"group", "covariance", grid(std::int64_t{p.group_heads} * kSides, 2 * p.padded_dim), p.padded_dim}, p);
  launch({"group", "basis", grid(p.group_heads, kGroupThreads), p.padded_dim}, p);
  launch({"group", "project", grid(lists * chunks, kGroupThreads), p.padded_dim}, p);

  // The first node at a depth is the largest.
  const RowList keys(p, 0, kKeySide), queries(p, 0, kQuerySide);
  const int levels = std::max(keys.subtree_depth(), queries.subtree_depth());
  for (Params level = p; level.sparse.depth < levels; ++level.sparse.depth) {
    const int depth = level.sparse.depth;
    const int rows = std::max(keys.root().descend(depth, 0).size, queries.root().descend(depth, 0).size);
    launch({"group", "halve", halving_grid(lists << depth, largest_launches ? kMostRows : rows)}, level);
  }
  const Node held = largest_launches ? Node::of(0, kSubtreeRows, kTileKeys) : keys.subtree(0);
  launch({"group", "subtree",
          subtree_grid(lists * std::max(keys.subtrees(), queries.subtrees()), held, queries.subtree(0))},
         p);
  launch({"group", "draw", grid(std::int64_t{p.group_heads} * p.sparse.pilot_rounds, p.sparse.pilot_size)}, p);
}

void pack_tiles(const Params& p, const Launcher& launch) {
  launch({"pack", "summarise", grid(std::int64_t{p.group_heads} * p.tiles, 2 * kTileKeys), p.padded_dim}, p);
  launch({"pack", "moments", grid(std::int64_t{p.group_heads} * kMomentParts, 2 * p.padded_dim), p.padded_dim}, p);
  launch({"pack", "term", grid(std::int64_t{p.group_heads} * p.padded_dim / (kTermThreads / 32), kTermThreads),
          p.padded_dim},
         p);
}

void route(const Params& p, const Launcher& launch) {
  const std::int64_t heads = p.group_heads;
  const auto sweep = [&](std::int64_t blocks) {
    const Variant variant = routing_variant(p.padded_dim);
    return grid(heads * blocks, variant.threads(), false, variant.shared_bytes());
  };
  launch({"route", "average", grid(heads * units_of(p), kAverageThreads), p.padded_dim}, p);
  pack_added_tiles(p, launch);

  Params means = alone(p);
  means.shape.queries = std::int64_t{p.row_blocks} * kRankingRows;
  means.q = view_of(p.sparse.ranking_rows, means.shape.queries * p.padded_dim, p.padded_dim);
  launch({"route", "rank", sweep(ceil_div<std::int64_t>(means.shape.queries, kRoutingRows)), p.padded_dim}, means);

  Params pilot = p;
  pilot.lse = nullptr;
  const std::int64_t jobs = ceil_div(p.tiles, kPilotTiles) + 1 + summary_tiles(p);
  for (; pilot.sparse.round < p.sparse.pilot_rounds; ++pilot.sparse.round) {
    launch({"route", "pilot", sweep(jobs * (p.sparse.pilot_size / kRoutingRows)), p.padded_dim}, pilot);
    launch({"route", "ladder", grid(heads * p.sparse.pilot_size / (kLadderThreads / 32), kLadderThreads)}, pilot);
    launch({"route", "cut", grid(heads, kCutThreads)}, pilot);
  }
  launch({"route", "select", grid(ceil_div<std::int64_t>(heads * p.row_blocks, kSelectThreads / 32), kSelectThreads)},
         p);
}

}  // namespace keel::sparse
