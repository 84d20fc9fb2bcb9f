#include "runtime/sparse_stages.h"

#include <algorithm>
#include <bit>

#include "kernels/sparse/scheme.h"

namespace keel::sparse {
namespace {

std::string_view by_size(const Params& p, std::string_view for_64, std::string_view for_128) {
  return p.padded_dim == 64 ? for_64 : for_128;
}

// For nodes of up to `rows` rows.
LaunchShape halving_grid(std::int64_t nodes, int rows) {
  // Measured. A large node's axis takes so long that it is best if all of them run at once.
  const int rows_per_thread = rows > 4096 ? 18 : 9;
  const int threads = std::min(ceil_div(rows, 32 * rows_per_thread) * 32, kMostHalveThreads);
  const int sample = ceil_div(Node::sample(rows), 16) * 16 * kSampledRowBytes;
  const int joining = threads > 32 ? std::min(threads / 32, kMostAxisWarps) * kAxisStarts * kFeatures * 2 : 0;
  return grid(nodes, threads, false, std::max(sample + joining, threads / 32 * kBins * 4));
}

// The group as a call of its own, with one batch entry, for a launch whose inputs lie in scratch.
Params alone(const Params& p) {
  Params local = p;
  local.shape.batch = 1;
  local.shape.heads = heads_of(p);
  local.shape.kv_heads = p.slots;
  local.shape.dim = p.padded_dim;
  local.first_slot = 0;
  local.lse = nullptr;
  return local;
}

std::int64_t pilot_rows_per_slot(const Params& p) {
  return std::int64_t{p.shape.sharing()} * p.sparse.pilot_rounds * p.sparse.pilot_size;
}

View view_of(float* data, std::int64_t rows, std::int64_t columns) {
  return {reinterpret_cast<std::byte*>(data), 0, rows * columns * 4, columns * 4, 4, DType::kFloat32, true};
}

}  // namespace

void describe(Params& p, const Sparsity& sparsity, std::int64_t wave_blocks) {
  p.sparse.wave_blocks = static_cast<std::uint32_t>(wave_blocks);
  p.sparsity = sparsity;
  p.sparse.pilot_size = pilot_size(p.shape.queries);
  p.sparse.pilot_rounds = pilot_rounds(p.shape);
  p.slot_tiles = p.tiles + ceil_div(p.tiles * kRunsPerTile, kTileKeys);
  p.sparse.exact_tiles = ceil_div(exact_rows(sparsity, static_cast<int>(p.shape.keys)), kTileKeys);
  p.sparse.exact_blocks = ceil_div(exact_rows(sparsity, static_cast<int>(p.shape.queries)), p.block_rows);
}

void lay_out_lasting(Params& p, Arena& arena, std::int64_t slots) {
  arena.take(p.sparse.outcomes, p.shape.batch * p.shape.heads);
  arena.take(p.sparse.orders, slots * ordered_rows(p));
  arena.take(p.sparse.variances, slots * runs_of(p));
  arena.take(p.sparse.pilot_rows, slots * pilot_rows_per_slot(p));
  arena.take(p.sparse.pilots, slots * pilot_rows_per_slot(p));
}

void lay_out_grouping(Params& p, Arena& arena, std::int64_t slots) {
  arena.take(p.sparse.covariances, slots * kSides * p.padded_dim * p.padded_dim);
  arena.take(p.sparse.projections, slots * Projection::size(p.padded_dim));
  arena.take(p.sparse.features, slots * ordered_rows(p));
  arena.take(p.sparse.binned, slots * ordered_rows(p));
  arena.take(p.sparse.mean_query_logits, slots * p.shape.keys);
  arena.take(p.sparse.oddities, slots * p.shape.sharing() * p.row_blocks * (p.block_rows + 1));
}

void lay_out_routing(Params& p, Arena& arena, std::int64_t slots) {
  const std::int64_t runs = slots * runs_of(p);
  const std::int64_t heads = slots * p.shape.sharing();
  const std::int64_t blocks = heads * p.row_blocks;
  arena.take(p.sparse.risks, runs);
  arena.take(p.sparse.levels, blocks * p.tiles);
  arena.take(p.sparse.histograms, heads * kLevels);
  arena.take(p.sparse.jobs, blocks);
  arena.take(p.sparse.ladders, heads * p.sparse.pilot_size * kLevels);
  arena.take(p.sparse.visits, blocks * visit_words(p));

  // The summaries have been packed, and the means have ranked them, before the pilot writes over both.
  Arena pilot = arena;
  pilot.take(p.sparse.probes, heads * p.sparse.pilot_size * 2 * p.tiles);
  arena.take(p.sparse.summary_keys, runs * p.padded_dim);
  arena.take(p.sparse.summary_values, runs * p.padded_dim);
  arena.take(p.sparse.summary_biases, runs);
  arena.take(p.sparse.query_means, blocks * kMeansPerBlock * p.padded_dim);
  if (pilot.used() > arena.used()) arena = pilot;
}

void move_to_group(Params& p, std::int64_t slots) {
  p.sparse.outcomes += std::int64_t{p.first_slot} * p.shape.sharing();
  p.sparse.orders += slots * ordered_rows(p);
  p.sparse.variances += slots * runs_of(p);
  p.sparse.pilot_rows += slots * pilot_rows_per_slot(p);
  p.sparse.pilots += slots * pilot_rows_per_slot(p);
}

void group_rows(const Params& p, const Launcher& launch) {
  const std::int64_t lists = RowList::count(p);
  const auto chunks = ceil_div<std::int64_t>(std::max(p.shape.keys, p.shape.queries), kProjectRows);
  launch(
      {"group", by_size(p, "covariance_64", "covariance_128"), grid(std::int64_t{p.slots} * kSides, 2 * p.padded_dim)},
      p);
  launch({"group", by_size(p, "basis_64", "basis_128"), grid(p.slots, kGroupThreads)}, p);
  launch({"group", by_size(p, "project_64", "project_128"), grid(lists * chunks, kGroupThreads)}, p);

  // The first node at a depth is the largest.
  for (Params level = p;; ++level.sparse.depth) {
    const int depth = level.sparse.depth;
    const int rows = std::max(RowList(p, 0, 0).node(depth, 0).size, RowList(p, 0, 1).node(depth, 0).size);
    if (rows == 0) break;
    launch({"group", "halve", halving_grid(lists << depth, rows)}, level);
  }
  const std::int64_t units = std::max<std::int64_t>(p.tiles, p.row_blocks);
  launch({"group", "halve_unit", grid(lists * units, 32, false, kUnitSampleBytes + p.block_rows * kUnitRowBytes)}, p);
  launch({"group", "draw", grid(std::int64_t{heads_of(p)} * p.sparse.pilot_rounds, p.sparse.pilot_size)}, p);
}

void pack_tiles(const Params& p, const Launcher& launch) {
  launch({"route", by_size(p, "summarise_64", "summarise_128"), grid(std::int64_t{p.slots} * p.tiles, 2 * kTileKeys)},
         p);

  // Summaries are keys and values under a key mask.
  Params summaries = alone(p);
  summaries.packs_summaries = true;
  summaries.shape.keys = runs_of(p);
  summaries.k = view_of(p.sparse.summary_keys, runs_of(p), p.padded_dim);
  summaries.v = view_of(p.sparse.summary_values, runs_of(p), p.padded_dim);
  summaries.mask = view_of(p.sparse.summary_biases, 1, runs_of(p));
  summaries.mask_form = MaskForm::kPerKey;
  summaries.tiles = summary_tiles(p);
  summaries.packed = format_of(p).tile(p, 0, p.tiles);
  keel::pack_tiles(summaries, false, launch);
}

void route(const Params& p, const Launcher& launch) {
  const std::int64_t heads = heads_of(p);
  const auto sweep = [&](std::int64_t blocks) {
    const Variant variant = routing_variant(p.padded_dim);
    return grid(heads * blocks, variant.threads(), false, variant.shared_bytes());
  };
  launch({"route", by_size(p, "average_64", "average_128"), grid(heads * p.row_blocks, kGroupThreads)}, p);

  Params means = alone(p);
  means.shape.queries = std::int64_t{p.row_blocks} * kMeansPerBlock;
  means.q = view_of(p.sparse.query_means, means.shape.queries, p.padded_dim);
  launch({"route", by_size(p, "rank_64", "rank_128"), sweep(ceil_div<std::int64_t>(means.shape.queries, kRoutingRows))},
         means);

  Params pilot = p;
  pilot.lse = nullptr;
  const std::int64_t jobs = ceil_div(p.tiles, kPilotTiles) + summary_tiles(p);
  for (; pilot.sparse.round < p.sparse.pilot_rounds; ++pilot.sparse.round) {
    launch({"route", by_size(p, "pilot_64", "pilot_128"), sweep(jobs * (p.sparse.pilot_size / kRoutingRows))}, pilot);
    launch({"route", "ladder", grid(heads * p.sparse.pilot_size, kLevels)}, pilot);
    launch({"route", "cut", grid(heads, kCutThreads)}, pilot);
  }
  launch({"route", "select", grid(ceil_div<std::int64_t>(heads * p.row_blocks, kSelectThreads / 32), kSelectThreads)},
         p);
}

}  // namespace keel::sparse
