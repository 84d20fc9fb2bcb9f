#include "runtime/plan/planner.h"

#include <algorithm>
#include <limits>

#include "kernels/select/group/grouping.h"

namespace keel {
namespace {

constexpr double kLongestLaunch = 0.25;  // Seconds.
constexpr std::int64_t kMostStatisticsHeads = 256;
constexpr std::int64_t kDefaultScratchLimit = std::int64_t{128} << 20;
// Every group of a sparse call ends on blocks of unequal length, so it does better with fewer and larger groups.
constexpr std::int64_t kDefaultSparseScratchLimit = std::int64_t{224} << 20;
constexpr std::int64_t kMostGroupBytes = std::int64_t{4} << 30;  // Keeps a group's quantisation short too.

// Costs, in the time that one block takes for one tile.
constexpr double kBlockOverhead = 3;  // Loading Q and writing the output.
constexpr double kSplitOverhead = 5;  // A block's partial result, written and merged.
constexpr double kGroupOverhead = 6;  // The gaps around a group's launches.

// A sparse block counts as if it kept nearly every tile, and visited every summary too.
double block_cost(const Plan& plan) {
  const std::int64_t splits = plan.schedule().splits;
  return static_cast<double>(ceil_div(plan.tiles() + (plan.kernel().variant.sparse ? plan.tiles() / 16 : 0), splits)) +
         kBlockOverhead + (splits > 1 ? kSplitOverhead : 0);
}

// One block for each multiprocessor is a wave.
double wave_seconds(const Plan& plan, const Machine& machine) {
  const Variant& variant = plan.kernel().variant;
  const double tile = 4.0 * variant.block_rows() * variant.format.keys() * std::max(variant.format.dim, 128);
  // Masked kernels, the precise ones among them, may take twice as long for a tile.
  return block_cost(plan) * tile * (variant.masked ? 2 : 1) / machine.int8_rate;
}

// The largest `count` in [1, most] that `fits`, or 1.
template <class Fits>
std::int64_t largest(std::int64_t most, Fits fits) {
  std::int64_t low = 1;
  while (low < most) {
    const std::int64_t middle = (low + most + 1) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      most = middle - 1;
    }
  }
  return low;
}

struct Search {
  const Problem& problem;
  const NamedVariant& kernel;
  const Machine& machine;

  Plan plan(const Schedule& schedule) const { return {problem, kernel, schedule}; }

  // Splits are chosen as if the limit were the default, so that the result's bits never depend on the limit.
  std::int64_t best_splits() const {
    if (kernel.variant.sparse || kernel.variant.listed()) return 1;
    const Plan whole = plan({});
    const auto fewest = static_cast<std::int64_t>(wave_seconds(whole, machine) / kLongestLaunch) + 1;
    std::int64_t best = std::min(fewest, whole.tiles());
    double lowest = best_group(best, kDefaultScratchLimit).cost;
    const double partial_bytes = 4.0 * static_cast<double>(problem.shape.queries) * kernel.variant.format.dim;
    // A mask that differs between queries leaves the splits unequal, so the estimate flatters them.
    const double worthwhile = problem.mask.queries > 1 ? 0.75 : 0.98;
    for (std::int64_t splits = best + 1; splits <= std::min(whole.tiles() / 4, 2 * machine.multiprocessors); ++splits) {
      if (partial_bytes * static_cast<double>(splits) > kDefaultScratchLimit) break;
      if (plan({.splits = splits}).scratch_bytes() > kDefaultScratchLimit) break;
      const double cost = best_group(splits, kDefaultScratchLimit).cost;
      if (cost < worthwhile * lowest) {
        best = splits;
        lowest = cost;
      }
    }
    return best;
  }

  struct Group {
    std::int64_t heads = 1;
    double cost = std::numeric_limits<double>::infinity();
  };

  // A group's last wave may leave multiprocessors idle, so the largest group that fits is not always the best.
  Group best_group(std::int64_t splits, std::int64_t limit) const {
    const std::int64_t all_heads = problem.shape.all_heads();
    const Plan one = plan({.splits = splits});
    const std::int64_t bound =
        std::min({all_heads, std::min(limit, kMostGroupBytes) / kernel.variant.format.tile_bytes() / one.tiles(),
                  std::numeric_limits<std::int32_t>::max() / (one.blocks_per_head() * kernel.variant.block_rows())});
    const std::int64_t most = largest(bound, [&](std::int64_t heads) {
      return plan({.splits = splits, .group_heads = heads}).scratch_bytes() <= limit;
    });
    if (kernel.variant.sparse || kernel.variant.listed())
      return {ceil_div(all_heads, ceil_div(all_heads, most))};  // Its blocks make no waves.
    const auto cost = [&](std::int64_t heads) {
      const std::int64_t waves = ceil_div(heads * one.blocks_per_head(), machine.multiprocessors);
      return heads == 0 ? 0 : static_cast<double>(waves) * block_cost(one) + kGroupOverhead;
    };
    Group best;
    for (std::int64_t heads = most; heads >= 1 && heads > most - machine.multiprocessors; --heads) {
      const std::int64_t whole_groups = all_heads / heads;
      const double total = static_cast<double>(whole_groups) * cost(heads) + cost(all_heads % heads);
      if (total < best.cost) best = {heads, total};
    }
    return best;
  }
};

void require_sparse(const Problem& problem, const ExactRows& exact, bool precise) {
  const Shape& shape = problem.shape;
  if (precise) throw Unsupported("the precise backend has no sparse kernel");
  if (shape.dim > 128) throw Unsupported("head sizes over 128 have no sparse kernel");
  if (problem.causal) throw Unsupported("the call is causal");
  if (problem.mask_form() == MaskForm::kPerScore) throw Unsupported("the mask differs between queries");
  for (const std::int64_t rows : {shape.queries, shape.keys}) {
    if (rows > sparse::kMostRows) throw Unsupported("the call has more than 2,097,152 queries or keys");
    // Exact rows are rounded up to whole blocks and tiles.
    if (rows - sparse::exact_rows(exact, static_cast<int>(rows)) < 256) throw Unsupported("nearly every row is exact");
  }
}

}  // namespace

Machine Machine::of(const DeviceInfo* card) {
  if (card == nullptr) return {2, 5e9, 0};
  // Operations in a clock. Datacentre cards have twice a GeForce card's mma.sync rate or more.
  const int major = card->capability / 10;
  const bool datacentre = card->capability == 80 || major == 9 || major == 10;
  const double int8 = datacentre ? 4096 : 2048, float16 = datacentre ? 2048 << (major - 8) : 512;
  return {card->multiprocessors, 0.6 * int8 * card->clock_khz * 1e3, float16 * card->clock_khz * 1e3};
}

Plan make_plan(const Problem& problem, const Options& options, const DeviceInfo* card) {
  if (problem.sparse) require_sparse(problem, *problem.sparse, options.precise);
  if (problem.block_size > 0 &&
      (options.precise || problem.shape.dim > 128 || problem.causal || problem.mask_form() == MaskForm::kPerScore)) {
    throw Unsupported(
        "a BlockMask has no kernel with precise, is_causal, a mask that differs between queries, or a head size over "
        "128");
  }
  const Machine machine = Machine::of(card);
  const Search search{problem, choose_kernel(problem, options, card), machine};
  Schedule schedule{.group_heads = problem.shape.all_heads(), .wave_blocks = machine.multiprocessors};
  if (problem.part == Part::kWhole) {
    const std::int64_t limit =
        options.scratch_limit.value_or(problem.sparse ? kDefaultSparseScratchLimit : kDefaultScratchLimit);
    schedule.splits = search.best_splits();
    schedule.group_heads = search.best_group(schedule.splits, limit).heads;
    schedule.statistics_groups = largest(kMostStatisticsHeads / schedule.group_heads, [&](std::int64_t groups) {
      return search.plan({schedule.splits, schedule.group_heads, groups}).scratch_bytes() <= limit;
    });
  }
  const Plan draft = search.plan(schedule);
  const auto waves =
      std::max<std::int64_t>(static_cast<std::int64_t>(kLongestLaunch / wave_seconds(draft, machine)), 1);
  schedule.step_blocks = waves * machine.multiprocessors;
  const std::int64_t group_waves = ceil_div(schedule.group_heads * draft.blocks_per_head(), machine.multiprocessors);
  schedule.piece_steps = std::max<std::int64_t>(waves / group_waves, 1);
  return search.plan(schedule);
}

}  // namespace keel
