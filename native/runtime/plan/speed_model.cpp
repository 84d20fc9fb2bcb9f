#include "runtime/plan/speed_model.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

namespace keel {
namespace {

using Terms = SpeedModel::Terms;
using Weights = SpeedModel::Weights;

constexpr std::int64_t kPyTorchBlockRows = 128;
constexpr std::int64_t kPackToAttendTime = 4;  // For one tile on one multiprocessor.
constexpr double kMaskPenalty = 1.4;           // What a mask costs PyTorch's kernels beyond what it costs Keel's.
constexpr double kSlowPenalty = 4;

// What benchmarks/refit.py prints for benchmarks/h100_timings.json, from an H100 SXM with torch 2.11.
// clang-format off
constexpr std::array<Weights, 3> kH100 = {{
    {{15.8, 0, 0.000178, 5.3, 0.00638, 0.000244}, {2.72, 1.25, 0.00814, 0.000261, 8.58e-06, 0}},  // 64
    {{23.7, 4.84, 0.000317, 6.46, 0.00781, 0.00036}, {3.82, 1.39, 0.0111, 0.00104, 1.27e-05, 0}},  // 128
    {{44.7, 0, 0.000668, 10.5, 0.0283, 0.000968}, {7.44, 3.94, 0.0201, 0.00179, 4.99e-06, 0}},  // 256
}};
// clang-format on

// What it costs cuDNN there, for each head size, when the keys are no multiple of 128.
constexpr std::array<double, 3> kH100RaggedPenalty = {1.14, 1.1, 1.05};

// Cautious: PyTorch runs at the card's 16-bit peak with every multiprocessor busy, Keel at the planner's low estimate,
// and it quantises at 200 GB/s.
Weights reasoned(const Machine& machine, int dim) {
  const double operations_per_key = 4.0 * kPyTorchBlockRows * dim;
  const double int8 = 1e6 * operations_per_key / machine.int8_rate;
  const double pytorch = 1e6 * operations_per_key / machine.float16_rate;
  return {{50, 20, 6.0 * dim / 200e3, 15, int8}, {10, 0, 0, pytorch, 0}};
}

std::size_t size_class(const Plan& plan) { return plan.kernel().variant.format.dim / 128; }

// The call; each group; each key quantised while no attention runs; each wave; each key that a wave attends with 128
// rows; each partial row merged.
Terms int8_terms(const Plan& plan, const Machine& machine) {
  const Shape& shape = plan.params().shape;
  const Variant& variant = plan.kernel().variant;
  const Schedule& schedule = plan.schedule();
  const std::int64_t keys = ceil_div(plan.tiles(), schedule.splits) * variant.format.keys();
  const auto over_groups = [&](auto count) {
    const std::int64_t whole_groups = shape.all_heads() / schedule.group_heads;
    return static_cast<double>(whole_groups * count(schedule.group_heads) +
                               count(shape.all_heads() % schedule.group_heads));
  };
  const double waves = over_groups(
      [&](std::int64_t heads) { return ceil_div(heads * plan.blocks_per_head(), machine.multiprocessors); });
  const double quantised = over_groups([&](std::int64_t heads) {
    const Plan::PartialWave first = plan.partial_wave(heads);
    const std::int64_t hidden =
        first.blocks == 0 ? 0 : (machine.multiprocessors - first.blocks) * keys / kPackToAttendTime;
    return std::max(heads * shape.keys - hidden, first.heads * shape.keys);
  });
  const std::int64_t merged = schedule.splits > 1 ? schedule.splits * shape.batch * shape.heads * shape.queries : 0;
  return {
      1,     static_cast<double>(ceil_div(shape.all_heads(), schedule.group_heads)),       quantised,
      waves, waves * static_cast<double>(keys) * variant.block_rows() / kPyTorchBlockRows, static_cast<double>(merged)};
}

// The call; each wave; each key that a wave attends; the same with no idle multiprocessors; each key read.
Terms pytorch_terms(const Shape& shape, const Machine& machine) {
  const std::int64_t heads = shape.batch * shape.heads;
  const auto waves =
      static_cast<double>(ceil_div(heads * ceil_div(shape.queries, kPyTorchBlockRows), machine.multiprocessors));
  const auto keys = static_cast<double>(shape.keys);
  const double full_waves =
      static_cast<double>(heads * shape.queries) / static_cast<double>(kPyTorchBlockRows * machine.multiprocessors);
  return {1, waves, waves * keys, full_waves * keys, static_cast<double>(shape.batch * shape.kv_heads) * keys};
}

double dot(const Terms& a, const Terms& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Terms divided(Terms terms, double divisor) {
  for (double& term : terms) term /= divisor;
  return terms;
}

// The weights, none negative, that bring every row's weighted sum nearest to 1: least squares by coordinate descent.
Terms fit(const std::vector<Terms>& rows) {
  Terms weights{};
  for (std::size_t step = 0; step < 2000 * weights.size(); ++step) {
    const std::size_t which = step % weights.size();
    double slope = 0;
    double curvature = 0;
    for (const Terms& row : rows) {
      slope += row.at(which) * (1 - dot(row, weights));
      curvature += row.at(which) * row.at(which);
    }
    if (curvature > 0) weights.at(which) = std::max(weights.at(which) + slope / curvature, 0.0);
  }
  return weights;
}

}  // namespace

SpeedModel::SpeedModel(const DeviceInfo& card, std::string kernel, std::span<const Timing> timings)
    : card_(card), machine_(Machine::of(&card)), options_{.preferred = std::move(kernel)} {
  std::array<std::vector<Terms>, 3> int8, pytorch;
  double shortest = std::numeric_limits<double>::infinity();
  for (const Timing& timing : timings) shortest = std::min(shortest, timing.pytorch_microseconds);
  for (const Timing& timing : timings) {
    // The shortest calls wait for the host, and say nothing of the card.
    if (std::min(timing.int8_microseconds, timing.pytorch_microseconds) < 2.5 * shortest) continue;
    const Plan made = make_plan({timing.shape}, options_, &card_);
    int8.at(size_class(made)).push_back(divided(int8_terms(made, machine_), timing.int8_microseconds));
    pytorch.at(size_class(made)).push_back(divided(pytorch_terms(timing.shape, machine_), timing.pytorch_microseconds));
  }
  for (std::size_t size = 0; size < weights_.size(); ++size) {
    if (int8.at(size).empty()) {
      weights_.at(size) = card.capability == 90 ? kH100.at(size) : reasoned(machine_, 64 << size);
    } else {
      weights_.at(size) = {fit(int8.at(size)), fit(pytorch.at(size))};
    }
  }
}

std::string SpeedModel::objection(const Problem& problem, bool slow_in_pytorch) const {
  const Plan made = make_plan(problem, options_, &card_);
  const Shape& shape = problem.shape;
  if (std::min(shape.keys, problem.causal ? shape.queries : shape.keys) < kFewestKeys) {
    return "8-bit weights are not accurate enough for fewer than 1,024 keys";
  }
  const Weights& weights = weights_.at(size_class(made));
  Terms ours = int8_terms(made, machine_);
  Terms theirs = pytorch_terms(shape, machine_);
  if (problem.causal) {
    ours[4] /= 2;
    theirs = divided(theirs, 2);
  }
  // PyTorch's kernels come in finer head sizes than Keel's.
  const double width =
      static_cast<double>(ceil_div<std::int64_t>(shape.dim, 32) * 32) / made.kernel().variant.format.dim;
  const double ragged = card_.capability == 90 && shape.keys % 128 != 0 ? kH100RaggedPenalty.at(size_class(made)) : 1;
  const double penalty = (problem.mask.batch > 0 ? kMaskPenalty : ragged) * (slow_in_pytorch ? kSlowPenalty : 1);
  const bool faster = dot(ours, weights.int8) < dot(theirs, weights.pytorch) * std::max(width, 0.75) * penalty;
  return faster ? "" : "PyTorch is faster on calls of this size";
}

}  // namespace keel
