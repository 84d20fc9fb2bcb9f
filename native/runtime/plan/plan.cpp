#include "runtime/plan/plan.h"

#include <tuple>

#include "kernels/select/tile_list.h"

namespace keel {
namespace {

constexpr std::int64_t kIndexLimit = std::int64_t{1} << 31;  // Of a grid, and of the kernels' 32-bit counters.

void require_indexable(std::initializer_list<std::int64_t> factors) {
  double count = 1;
  for (const std::int64_t factor : factors) count *= static_cast<double>(factor);
  if (count >= kIndexLimit) throw Unsupported("the call has 2^31 or more rows, heads or tiles");
}

}  // namespace

View make_view(void* data, DType dtype, const std::array<std::int64_t, 4>& sizes,
               const std::array<std::int64_t, 4>& strides) {
  // A dimension of size one can report any stride.
  const auto bytes = [&](std::size_t axis) {
    return sizes.at(axis) == 1 ? 0 : strides.at(axis) * element_bytes(dtype);
  };
  View view{static_cast<std::byte*>(data), bytes(0), bytes(1), bytes(2), bytes(3), dtype};
  const std::int64_t offsets =
      view.batch_stride | view.head_stride | view.row_stride | reinterpret_cast<std::intptr_t>(data);
  view.vectorised = strides[3] == 1 && sizes[3] % 8 == 0 && offsets % 16 == 0;
  return view;
}

Plan::Plan(const Problem& problem, const NamedVariant& kernel, const Schedule& schedule)
    : kernel_(&kernel - kVariants.data()), schedule_(schedule), block_size_(problem.block_size) {
  const Shape& shape = problem.shape;
  const Format& format = kernel.variant.format;
  require_indexable({shape.batch, shape.heads});
  require_indexable({std::max(shape.queries, shape.keys) + kernel.variant.block_rows() + format.keys()});

  Params& p = params_;
  p.shape = shape;
  p.causal = problem.causal;
  p.mask_form = problem.mask_form();
  p.folds_biases = p.mask_form == MaskForm::kPerKey && kernel.variant.masked && !format.precise;
  p.gqa_ratio = static_cast<std::uint32_t>(shape.heads / shape.kv_heads);
  p.mask_shape = problem.mask;
  p.padded_dim = format.dim;
  p.precise = format.precise;
  p.tile_keys = format.keys();
  p.tiles = static_cast<std::int32_t>(ceil_div<std::int64_t>(shape.keys, p.tile_keys));
  p.head_tiles = p.tiles;
  p.visit_words = ceil_div(p.tiles, 32);
  p.splits = static_cast<std::int32_t>(schedule.splits);
  p.block_rows = kernel.variant.block_rows();
  p.row_blocks = static_cast<std::uint32_t>(ceil_div<std::int64_t>(shape.queries, p.block_rows));

  const std::int64_t mask_bands = problem.mask.queries > 1 ? p.row_blocks : 1;
  const std::int64_t partial_rows = schedule.splits > 1 ? shape.queries : 0;
  require_indexable({problem.mask.batch, problem.mask.heads, mask_bands, p.tiles});
  require_indexable({schedule.group_heads, kStatisticsBlocks, p.tiles});
  require_indexable({schedule.group_heads, schedule.splits, std::max<std::int64_t>(p.row_blocks, partial_rows)});

  const bool packs = problem.part != Part::kAttend, attends = problem.part != Part::kPack;
  const auto add = [&](Stage stage, bool needed) {
    if (needed) stages_.at(stage_count_++) = stage;
  };
  add(Stage::kBlockMask, packs && p.mask_form != MaskForm::kNone && !problem.sparse);
  add(Stage::kStatistics, packs);
  add(Stage::kOrder, problem.sparse.has_value());
  add(Stage::kPack, packs);
  add(Stage::kRoute, problem.sparse.has_value());
  add(Stage::kList, block_size_ > 0);
  add(Stage::kAttend, attends);
  add(Stage::kMerge, p.splits > 1);

  if (block_size_ > 0) require_indexable({schedule.group_heads, p.row_blocks, p.visit_words});
  if (problem.sparse) sparse::describe(p, *problem.sparse, schedule.wave_blocks);
  Params unused = p;
  scratch_bytes_ = lay_out(unused, nullptr);
}

std::int64_t Plan::surveyed_heads() const {
  return std::min(schedule_.group_heads * schedule_.statistics_groups, params_.shape.all_heads());
}

std::int64_t Plan::lay_out(Params& p, std::byte* scratch) const {
  const Format& format = kernel().variant.format;
  const bool is_sparse = kernel().variant.sparse;
  Arena arena(scratch);
  if (is_sparse) sparse::lay_out_order(p, arena, surveyed_heads());
  if (!is_sparse && block_mask_size(p) > 0) arena.take(p.block_mask, block_mask_size(p));
  arena.take(p.statistics, surveyed_heads() * format.statistics_size());

  // Ordering is over before anything is packed, so the two use the same bytes.
  Arena grouping = arena;
  if (is_sparse) sparse::lay_out_grouping(p, grouping, surveyed_heads());
  arena.take(p.packed, schedule_.group_heads * p.head_tiles * format.tile_bytes());
  if (is_sparse) sparse::lay_out_routing(p, arena, schedule_.group_heads);
  if (has(Stage::kList)) arena.take(p.sparse.visits, schedule_.group_heads * p.row_blocks * p.visit_words);
  if (p.splits > 1) {
    const std::int64_t partials = schedule_.group_heads * p.splits * p.shape.queries;
    arena.take(p.partial_out, partials * format.dim);
    arena.take(p.partial_lse, partials);
  }
  return std::max(arena.used(), grouping.used());
}

std::int64_t Plan::steps_for(std::int64_t heads) const {
  return ceil_div(heads * blocks_per_head(), schedule_.step_blocks);
}

std::int64_t Plan::steps() const {
  if (!has(Stage::kAttend)) return 1;
  const std::int64_t heads = params_.shape.all_heads();
  return heads / schedule_.group_heads * steps_for(schedule_.group_heads) + steps_for(heads % schedule_.group_heads);
}

Plan::PartialWave Plan::partial_wave(std::int64_t group_heads) const {
  const std::int64_t wave = schedule_.wave_blocks;
  const std::int64_t blocks = std::min(group_heads * blocks_per_head(), schedule_.step_blocks) % wave;
  const std::int64_t heads = ceil_div(blocks, blocks_per_head());
  const bool equal_blocks = !params_.causal && params_.mask_form != MaskForm::kPerScore;
  const bool pays = 4 * blocks <= 3 * wave && (group_heads - heads) * tiles() >= 2 * wave;
  const bool whole = has(Stage::kPack) && has(Stage::kAttend);
  return overlaps() && whole && equal_blocks && pays ? PartialWave{blocks, heads} : PartialWave{};
}

// `follows` is whether the piece has had a launch before this stage.
void Plan::run(Stage stage, Params p, const View& keep, bool follows, const Launcher& launch) const {
  const bool starts_group = p.first_block == 0;
  const bool early = overlaps() && follows;
  const PartialWave first = starts_group ? partial_wave(p.group_heads) : PartialWave{};
  switch (stage) {
    case Stage::kBlockMask:
      if (starts_group && p.first_head == 0) make_block_mask(p, launch);
      return;
    case Stage::kStatistics:
    case Stage::kOrder:
      if (!starts_group || p.first_head % surveyed_heads() != 0) return;
      p.group_heads = static_cast<std::uint32_t>(std::min(surveyed_heads(), p.shape.all_heads() - p.first_head));
      return stage == Stage::kOrder ? sparse::order_rows(p, schedule_.largest_launches, launch)
                                    : gather_statistics(p, launch);
    case Stage::kPack:
      if (!starts_group) return;
      if (first.blocks > 0) p.group_heads = static_cast<std::uint32_t>(first.heads);
      return has(Stage::kOrder) ? sparse::pack_tiles(p, launch) : pack_tiles(p, early, launch);
    case Stage::kRoute:
      if (starts_group) sparse::route(p, launch);
      return;
    case Stage::kList:
      if (starts_group) list_tiles(p, keep, block_size_, launch);
      return;
    case Stage::kAttend:
      if (first.blocks > 0) {
        Params part = p;
        part.blocks = static_cast<std::uint32_t>(first.blocks);
        attend(kernel(), part, early, launch);
        part.beside_attention = true;
        part.first_head += first.heads;
        part.group_heads -= first.heads;
        part.statistics = format_of(p).statistics(p, first.heads);
        part.packed = format_of(p).tile(p, first.heads, 0);
        pack_tiles(part, early, launch);
        p.first_block = part.blocks;
        p.blocks -= part.blocks;
      }
      return attend(kernel(), p, early, launch);
    case Stage::kMerge:
      if (p.first_block + p.blocks == p.group_heads * blocks_per_head()) merge_splits(p, overlaps(), launch);
  }
}

void Plan::launches(const Call& call, std::int64_t piece, const Launcher& launch) const {
  Params bound = params_;
  std::tie(bound.q, bound.k, bound.v, bound.mask, bound.out) = std::tie(call.q, call.k, call.v, call.mask, call.out);
  bound.lse = call.lse;
  bound.scale = call.scale;
  bound.query_gain = call.query_gain;
  bound.sparse.tolerance = call.tolerance;
  bound.sparse.density = call.density;
  lay_out(bound, call.scratch);

  const std::int64_t group_steps = steps_for(schedule_.group_heads), first = piece * schedule_.piece_steps;
  for (std::int64_t step = first; step < std::min(first + schedule_.piece_steps, steps()); ++step) {
    Params p = bound;
    p.first_head = static_cast<std::uint32_t>(step / group_steps * schedule_.group_heads);
    p.group_heads = static_cast<std::uint32_t>(std::min(schedule_.group_heads, p.shape.all_heads() - p.first_head));
    p.first_block = static_cast<std::uint32_t>(step % group_steps * schedule_.step_blocks);
    p.blocks =
        static_cast<std::uint32_t>(std::min(schedule_.step_blocks, p.group_heads * blocks_per_head() - p.first_block));
    p.statistics = format_of(p).statistics(p, p.first_head % surveyed_heads());
    if (has(Stage::kOrder)) sparse::move_to_group(p, p.first_head % surveyed_heads());
    const bool follows = step > first || (p.first_block == 0 && has(Stage::kPack));
    for (const Stage stage : stages()) run(stage, p, call.keep, follows, launch);
  }
}

}  // namespace keel
