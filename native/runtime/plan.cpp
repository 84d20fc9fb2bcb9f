#include "runtime/plan.h"

#include <algorithm>

namespace keel {
namespace {

constexpr std::int64_t kIndexLimit = std::int64_t{1} << 31;  // Of a grid, and of the kernels' 32-bit counters.

using ByHeadSize = std::array<std::string_view, 3>;
constexpr ByHeadSize kStatisticsKernels = {"statistics_64", "statistics_128", "statistics_256"};
constexpr ByHeadSize kPackKernels = {"pack_64", "pack_128", "pack_256"};
constexpr ByHeadSize kPrecisePackKernels = {"pack_64_precise", "pack_128_precise", "pack_256_precise"};

std::int64_t aligned(std::int64_t bytes) { return ceil_div<std::int64_t>(bytes, 128) * 128; }

MaskForm form_of(const Problem& problem) {
  if (problem.mask.batch == 0) return MaskForm::kNone;
  const bool same_for_slot = problem.mask.heads == 1 || problem.shape.sharing() == 1;
  return problem.mask.queries == 1 && same_for_slot ? MaskForm::kPerKey : MaskForm::kPerScore;
}

void require_indexable(std::initializer_list<std::int64_t> factors) {
  double count = 1;
  for (const std::int64_t factor : factors) count *= static_cast<double>(factor);
  if (count >= kIndexLimit) throw Unsupported("the call has 2^31 or more rows, heads or tiles");
}

LaunchShape grid(std::int64_t blocks, int threads, bool early = false, int shared_bytes = 0) {
  return {static_cast<std::uint32_t>(blocks), static_cast<std::uint32_t>(threads),
          static_cast<std::uint32_t>(shared_bytes), early};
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
    : kernel_(&kernel), schedule_(schedule) {
  const Shape& shape = problem.shape;
  const Format& format = kernel.variant.format;
  if (std::min({schedule.splits, schedule.group_slots, schedule.statistics_groups, schedule.step_blocks,
                schedule.wave_blocks}) < 1 ||
      shape.dim > format.dim) {
    throw std::invalid_argument("the schedule or the kernel does not fit the call");
  }
  require_indexable({shape.batch, shape.heads});
  require_indexable({std::max(shape.queries, shape.keys) + kernel.variant.block_rows() + format.keys()});

  Params& p = params_;
  p.shape = shape;
  p.causal = problem.causal;
  p.mask_form = form_of(problem);
  p.mask_shape = problem.mask;
  p.padded_dim = format.dim;
  p.precise = format.precise;
  p.tile_keys = format.keys();
  p.tiles = static_cast<std::int32_t>(ceil_div<std::int64_t>(shape.keys, p.tile_keys));
  p.splits = static_cast<std::int32_t>(schedule.splits);
  p.block_rows = kernel.variant.block_rows();
  p.row_blocks = static_cast<std::uint32_t>(ceil_div<std::int64_t>(shape.queries, p.block_rows));

  const std::int64_t mask_bands = problem.mask.queries > 1 ? p.row_blocks : 1;
  const std::int64_t partial_rows = schedule.splits > 1 ? shape.queries : 0;
  require_indexable({problem.mask.batch, problem.mask.heads, mask_bands, p.tiles});
  require_indexable({schedule.group_slots, kStatisticsBlocks, p.tiles});
  require_indexable(
      {schedule.group_slots, shape.sharing(), schedule.splits, std::max<std::int64_t>(p.row_blocks, partial_rows)});

  covers_ = cover_count(p);
  const std::int64_t partials = schedule.group_slots * shape.sharing() * schedule.splits * partial_rows;
  statistics_ = aligned(covers_);
  packed_ = statistics_ +
            std::min(schedule.group_slots * schedule.statistics_groups, shape.slots()) * format.statistics_size() * 4;
  partial_out_ = packed_ + schedule.group_slots * p.tiles * format.tile_bytes();
  partial_lse_ = partial_out_ + partials * format.dim * 4;
  end_ = partial_lse_ + partials * 4;
}

std::int64_t Plan::blocks_per_slot() const { return schedule_.splits * params_.shape.sharing() * params_.row_blocks; }

std::int64_t Plan::steps_for(std::int64_t slots) const {
  return ceil_div(slots * blocks_per_slot(), schedule_.step_blocks);
}

std::int64_t Plan::steps() const {
  const std::int64_t slots = params_.shape.slots();
  return slots / schedule_.group_slots * steps_for(schedule_.group_slots) + steps_for(slots % schedule_.group_slots);
}

Params Plan::bind(const Call& call) const {
  Params p = params_;
  p.q = call.q;
  p.k = call.k;
  p.v = call.v;
  p.mask = call.mask;
  p.out = call.out;
  p.lse = call.lse;
  p.scale = call.scale;
  p.covers = covers_ > 0 ? reinterpret_cast<Cover*>(call.scratch) : nullptr;
  p.statistics = reinterpret_cast<float*>(call.scratch + statistics_);
  p.packed = call.scratch + packed_;
  p.partial_out = reinterpret_cast<float*>(call.scratch + partial_out_);
  p.partial_lse = reinterpret_cast<float*>(call.scratch + partial_lse_);
  return p;
}

void Plan::survey(const Params& p, std::int64_t group, const Launcher& launch) const {
  if (group == 0 && covers_ > 0) launch({"cover", "cover", grid(covers_, kCoverThreads)}, p);
  if (group % schedule_.statistics_groups == 0) {
    Params wider = p;
    wider.slots = static_cast<std::uint32_t>(
        std::min(schedule_.group_slots * schedule_.statistics_groups, p.shape.slots() - p.first_slot));
    launch({"quantise", kStatisticsKernels.at(p.padded_dim / 128),
            grid(std::int64_t{kStatisticsBlocks} * wider.slots, kStatisticsThreads)},
           wider);
  }
}

void Plan::pack(const Params& p, const Launcher& launch) const {
  const std::string_view name = (p.precise ? kPrecisePackKernels : kPackKernels).at(p.padded_dim / 128);
  launch({"quantise", name, grid(std::int64_t{p.slots} * p.tiles, format_of(p).pack_threads(), overlaps())}, p);
}

void Plan::attend(const Params& p, const Launcher& launch) const {
  const Variant& variant = kernel_->variant;
  const LaunchShape shape = grid(p.blocks, variant.threads(), overlaps(), variant.shared_bytes());
  launch({kernel_->image, kernel_->name, shape}, p);
}

Plan::Lead Plan::lead(std::int64_t group_slots) const {
  const std::int64_t wave = schedule_.wave_blocks;
  const std::int64_t blocks = std::min(group_slots * blocks_per_slot(), schedule_.step_blocks) % wave;
  const std::int64_t slots = ceil_div(blocks, blocks_per_slot());
  const bool equal_blocks = !params_.causal && params_.mask_form != MaskForm::kPerScore;
  const bool pays = 4 * blocks <= 3 * wave && (group_slots - slots) * tiles() >= 2 * wave;
  return overlaps() && equal_blocks && pays ? Lead{blocks, slots} : Lead{};
}

void Plan::pack_and_attend(const Params& p, const Launcher& launch) const {
  const Lead ahead = lead(p.slots);
  if (ahead.blocks == 0) {
    pack(p, launch);
    attend(p, launch);
    return;
  }
  Params first = p;
  first.blocks = static_cast<std::uint32_t>(ahead.blocks);
  first.slots = static_cast<std::uint32_t>(ahead.slots);
  pack(first, launch);
  attend(first, launch);

  Params others = p;
  others.beside_attention = true;
  others.first_slot += first.slots;
  others.slots -= first.slots;
  others.statistics = format_of(p).statistics(p, first.slots);
  others.packed = format_of(p).tile(p, first.slots, 0);
  pack(others, launch);

  Params rest = p;
  rest.first_block = first.blocks;
  rest.blocks -= first.blocks;
  attend(rest, launch);
}

void Plan::launches(const Call& call, std::int64_t first, std::int64_t end, const Launcher& launch) const {
  const Variant& variant = kernel_->variant;
  const Params bound = bind(call);
  const std::int64_t group_steps = steps_for(schedule_.group_slots);
  for (std::int64_t step = first; step < std::min(end, steps()); ++step) {
    const std::int64_t group = step / group_steps;
    Params p = bound;
    p.first_slot = static_cast<std::uint32_t>(group * schedule_.group_slots);
    p.slots = static_cast<std::uint32_t>(std::min(schedule_.group_slots, p.shape.slots() - p.first_slot));
    p.statistics += group % schedule_.statistics_groups * schedule_.group_slots * variant.format.statistics_size();
    const std::int64_t blocks = p.slots * blocks_per_slot();
    p.first_block = static_cast<std::uint32_t>(step % group_steps * schedule_.step_blocks);
    p.blocks = static_cast<std::uint32_t>(std::min(schedule_.step_blocks, blocks - p.first_block));

    if (p.first_block == 0) {
      survey(p, group, launch);
      pack_and_attend(p, launch);
    } else {
      attend(p, launch);
    }
    if (p.splits > 1 && p.first_block + p.blocks == blocks) {
      launch({"merge", "merge",
              grid(ceil_div<std::int64_t>(merged_rows(p), kMergeThreads / 32), kMergeThreads, overlaps())},
             p);
    }
  }
}

}  // namespace keel
