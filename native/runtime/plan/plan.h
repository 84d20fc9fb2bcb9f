// How one call is carried out: its stages, what lies where in scratch, and which launches there are.
#pragma once

#include <algorithm>
#include <limits>

#include "runtime/plan/catalogue.h"
#include "runtime/plan/stages.h"

namespace keel {

// The tile list is every tile, or comes from `kBlockMask`, `kRoute` or, under the caller's block mask, `kList`.
enum class Stage : std::uint8_t { kBlockMask, kStatistics, kOrder, kPack, kRoute, kList, kAttend, kMerge };

// The planner's choices. Only `splits` affects the result's bits.
struct Schedule {
  std::int64_t splits = 1;             // Runs of keys that are attended apart and then merged.
  std::int64_t group_heads = 1;        // Heads that are packed, and in scratch, at one time.
  std::int64_t statistics_groups = 1;  // Groups whose statistics are gathered, and whose rows are ordered, at once.
  std::int64_t step_blocks = 1;        // The most attention blocks in one launch.
  std::int64_t wave_blocks = 1;        // The attention blocks that the card runs at one time.
  std::int64_t piece_steps = std::numeric_limits<std::int32_t>::max();  // Between two chances to cancel.
  bool largest_launches = false;  // For the self-test: rows are ordered by blocks as large as a long call's.
};

// What may differ between the calls that follow one plan. See Params.
struct Call {
  View q, k, v, mask, out;
  float* lse = nullptr;
  std::byte* scratch = nullptr;  // Plan::scratch_bytes() of it, aligned to 16.
  float scale = 0;
  float query_gain = 1;
  float tolerance = 0;
  float density = 0;
  View keep{};  // The caller's block mask.
};

// A view with these strides, in elements, over [batch, heads, rows, columns].
View make_view(void* data, DType dtype, const std::array<std::int64_t, 4>& sizes,
               const std::array<std::int64_t, 4>& strides);

// A call is a sequence of steps. Each is a run of one group's attention blocks, with the other stages that are then
// due. A plan is plain bytes, which Python keeps and hands to the operator.
class Plan {
 public:
  // Throws Unsupported if the problem passes what a launch can index.
  Plan(const Problem& problem, const NamedVariant& kernel, const Schedule& schedule);

  const NamedVariant& kernel() const { return kVariants.at(kernel_); }
  const Schedule& schedule() const { return schedule_; }
  const Params& params() const { return params_; }
  std::span<const Stage> stages() const { return {stages_.data(), stage_count_}; }
  bool has(Stage stage) const { return std::ranges::count(stages(), stage) > 0; }
  std::int64_t scratch_bytes() const { return scratch_bytes_; }
  int block_size() const { return block_size_; }
  std::int64_t tiles() const { return params_.tiles; }
  std::int64_t blocks_per_head() const { return schedule_.splits * params_.row_blocks; }
  std::int64_t pieces() const { return ceil_div(steps(), schedule_.piece_steps); }

  // The blocks of a step that do not fill a wave, and the heads that they read. They go first, so that the group's
  // other heads are packed on the multiprocessors that they leave idle. None, where that would not pay.
  struct PartialWave {
    std::int64_t blocks = 0;
    std::int64_t heads = 0;
  };
  PartialWave partial_wave(std::int64_t group_heads) const;

  // Hands a piece's launches to `launch`, in order.
  void launches(const Call& call, std::int64_t piece, const Launcher& launch) const;

 private:
  // Points `p` into scratch, and gives the size of that.
  std::int64_t lay_out(Params& p, std::byte* scratch) const;
  std::int64_t surveyed_heads() const;
  std::int64_t steps_for(std::int64_t heads) const;
  std::int64_t steps() const;
  bool overlaps() const { return kernel().variant.family == Family::kHopper && !kernel().variant.sparse; }
  void run(Stage stage, Params p, const View& keep, bool follows, const Launcher& launch) const;

  std::size_t kernel_;
  Schedule schedule_;
  Params params_;  // Without what a Call gives.
  std::array<Stage, 7> stages_{};
  std::size_t stage_count_ = 0;
  std::int64_t scratch_bytes_ = 0;
  int block_size_;
};

}  // namespace keel
