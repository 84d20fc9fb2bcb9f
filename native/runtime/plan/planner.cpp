#include "runtime/planner.h"

#include <algorithm>
#include <limits>

#include "kernels/sparse/grouping.h"

namespace keel {
namespace {

constexpr double kLongestLaunch = 0.25;  // Seconds.
constexpr std::int64_t kMostStatisticsSlots = 256;
constexpr std::int64_t kFewestSparseRows = 4096;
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
  return block_cost(plan) * tile * (variant.masked ? 2 : 1) / machine.operations_per_second;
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

class Search {
 public:
  Search(const Problem& problem, const NamedVariant& kernel, const Machine& machine)
      : problem_(problem), kernel_(kernel), machine_(machine), slots_(problem.shape.slots()) {}

  [[nodiscard]] Plan plan(const Schedule& schedule) const { return {problem_, kernel_, schedule}; }

  // Splits are chosen as if the limit were the default, so that the result's bits never depend on the limit.
  [[nodiscard]] std::int64_t best_splits() const {
    if (kernel_.variant.sparse) return 1;
    const Plan whole = plan({});
    const auto fewest = static_cast<std::int64_t>(wave_seconds(whole, machine_) / kLongestLaunch) + 1;
    std::int64_t best = std::min(fewest, whole.tiles());
    double lowest = best_group(best, kDefaultScratchLimit).cost;
    const double partial_bytes =
        4.0 * problem_.shape.sharing() * static_cast<double>(problem_.shape.queries) * kernel_.variant.format.dim;
    // A mask that differs between queries leaves the splits unequal, so the estimate flatters them.
    const double worthwhile = problem_.mask.queries > 1 ? 0.75 : 0.98;
    for (std::int64_t splits = best + 1; splits <= std::min(whole.tiles() / 4, 2 * machine_.multiprocessors);
         ++splits) {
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
    std::int64_t slots = 1;
    double cost = std::numeric_limits<double>::infinity();
  };

  // A group's last wave may leave multiprocessors idle, so the largest group that fits is not always the best.
  [[nodiscard]] Group best_group(std::int64_t splits, std::int64_t limit) const {
    const Plan one = plan({.splits = splits});
    const std::int64_t bound =
        std::min({slots_, std::min(limit, kMostGroupBytes) / kernel_.variant.format.tile_bytes() / one.tiles(),
                  std::numeric_limits<std::int32_t>::max() / (one.blocks_per_slot() * kernel_.variant.block_rows())});
    const std::int64_t most = largest(bound, [&](std::int64_t slots) {
      return plan({.splits = splits, .group_slots = slots}).scratch_bytes() <= limit;
    });
    if (kernel_.variant.sparse) return {ceil_div(slots_, ceil_div(slots_, most))};  // Its blocks make no waves.
    const auto cost = [&](std::int64_t slots) {
      const std::int64_t waves = ceil_div(slots * one.blocks_per_slot(), machine_.multiprocessors);
      return slots == 0 ? 0 : static_cast<double>(waves) * block_cost(one) + kGroupOverhead;
    };
    Group best;
    for (std::int64_t slots = most; slots >= 1 && slots > most - machine_.multiprocessors; --slots) {
      const std::int64_t whole_groups = slots_ / slots;
      const double total = static_cast<double>(whole_groups) * cost(slots) + cost(slots_ % slots);
      if (total < best.cost) best = {slots, total};
    }
    return best;
  }

 private:
  const Problem& problem_;
  const NamedVariant& kernel_;
  const Machine& machine_;
  std::int64_t slots_;
};

std::int64_t waves_per_launch(const Plan& plan, const Machine& machine) {
  return std::max<std::int64_t>(static_cast<std::int64_t>(kLongestLaunch / wave_seconds(plan, machine)), 1);
}

}  // namespace

Machine Machine::of(const DeviceInfo& card) {
  // INT8 operations in a clock. Datacentre cards have twice a GeForce card's mma.sync rate or more.
  const bool datacentre = card.capability == 80 || (card.capability >= 90 && card.capability < 110);
  const double peak = (datacentre ? 4096.0 : 2048.0) * card.clock_khz * 1e3;
  return {card.multiprocessors, 0.6 * peak};
}

Machine Machine::cpu() { return {2, 5e9}; }

Plan make_plan(const Problem& problem, const NamedVariant& kernel, const Machine& machine, std::int64_t scratch_limit) {
  const Search search(problem, kernel, machine);
  Schedule schedule{.splits = search.best_splits()};
  schedule.group_slots = search.best_group(schedule.splits, scratch_limit).slots;
  schedule.statistics_groups = largest(kMostStatisticsSlots / schedule.group_slots, [&](std::int64_t groups) {
    return search.plan({schedule.splits, schedule.group_slots, groups}).scratch_bytes() <= scratch_limit;
  });
  schedule.step_blocks = waves_per_launch(search.plan(schedule), machine) * machine.multiprocessors;
  schedule.wave_blocks = machine.multiprocessors;
  return search.plan(schedule);
}

Plan make_held_plan(const Problem& problem, const NamedVariant& kernel, const Machine& machine) {
  Schedule schedule{.group_slots = problem.shape.slots(), .wave_blocks = machine.multiprocessors};
  schedule.step_blocks = waves_per_launch({problem, kernel, schedule}, machine) * machine.multiprocessors;
  return {problem, kernel, schedule};
}

std::string_view sparse_obstacle(const Problem& problem, bool precise) {
  const Shape& shape = problem.shape;
  if (precise) return "the precise backend has no sparse kernel";
  if (shape.dim > 128) return "head sizes over 128 have no sparse kernel";
  if (problem.causal) return "the call is causal";
  if (form_of(problem) == MaskForm::kPerScore) return "the mask differs between queries";
  if (std::min(shape.queries, shape.keys) < kFewestSparseRows) return "the call has fewer than 4,096 queries or keys";
  if (std::max(shape.queries, shape.keys) > sparse::kMostRows)
    return "the call has more than 2,097,152 queries or keys";
  for (const std::int64_t rows : {shape.queries, shape.keys}) {
    // Exact rows are rounded up to whole blocks and tiles.
    if (rows - sparse::exact_rows(problem.sparsity, static_cast<int>(rows)) < 256) return "nearly every row is exact";
  }
  return {};
}

std::int64_t steps_per_piece(const Plan& plan, const Machine& machine) {
  const Schedule& schedule = plan.schedule();
  const std::int64_t step_blocks = std::min(schedule.step_blocks, schedule.group_slots * plan.blocks_per_slot());
  return std::max<std::int64_t>(waves_per_launch(plan, machine) / ceil_div(step_blocks, machine.multiprocessors), 1);
}

}  // namespace keel
