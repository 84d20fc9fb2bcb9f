// How one call is carried out: what lies where in scratch, and which launches there are.
#pragma once

#include <functional>
#include <string_view>

#include "runtime/catalogue.h"

namespace keel {

struct Problem {
  Shape shape;
  MaskShape mask;
  bool causal = false;
};

// The planner's choices. Only `splits` affects the result's bits.
struct Schedule {
  std::int64_t splits = 1;             // Runs of keys that are attended apart and then merged.
  std::int64_t group_slots = 1;        // Slots that are quantised, and in scratch, at one time.
  std::int64_t statistics_groups = 1;  // Groups whose statistics one launch gathers.
  std::int64_t step_blocks = 1;        // The most attention blocks in one launch.
  std::int64_t wave_blocks = 1;        // The attention blocks that the card runs at one time.
};

// The tensors of one call. `lse` may be null.
struct Call {
  View q, k, v, mask, out;
  float* lse = nullptr;
  std::byte* scratch = nullptr;  // Plan::scratch_bytes() of it, aligned to 16.
  float scale = 0;
};

// A view with these strides, in elements, over [batch, heads, rows, columns].
View make_view(void* data, DType dtype, const std::array<std::int64_t, 4>& sizes,
               const std::array<std::int64_t, 4>& strides);

struct Launch {
  std::string_view image;
  std::string_view name;  // The symbol is "keel_" and this. Both are static.
  LaunchShape shape;
};

// A call is a sequence of steps. Each is a run of attention blocks, with whatever must come just before and after it.
class Plan {
 public:
  // Throws Unsupported if the problem passes what a launch can index.
  Plan(const Problem& problem, const NamedVariant& kernel, const Schedule& schedule);

  [[nodiscard]] const NamedVariant& kernel() const { return *kernel_; }
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] std::int64_t scratch_bytes() const { return end_; }
  [[nodiscard]] std::int64_t tiles() const { return params_.tiles; }
  [[nodiscard]] std::int64_t blocks_per_slot() const;
  [[nodiscard]] std::int64_t steps() const;

  // The blocks of a step that do not fill a wave, and the slots that they read. They go first, so that the group's
  // other slots are packed on the multiprocessors that they leave idle. None, where that would not pay.
  struct Lead {
    std::int64_t blocks = 0;
    std::int64_t slots = 0;
  };
  [[nodiscard]] Lead lead(std::int64_t group_slots) const;

  using Launcher = std::function<void(const Launch&, const Params&)>;
  // Hands the launches of steps [first, end) to `launch`, in order.
  void launches(const Call& call, std::int64_t first, std::int64_t end, const Launcher& launch) const;

 private:
  [[nodiscard]] Params bind(const Call& call) const;
  [[nodiscard]] std::int64_t steps_for(std::int64_t slots) const;
  [[nodiscard]] bool overlaps() const { return kernel_->variant.family == Family::kHopper; }
  void survey(const Params& p, std::int64_t group, const Launcher& launch) const;
  void pack(const Params& p, const Launcher& launch) const;
  void attend(const Params& p, const Launcher& launch) const;
  void pack_and_attend(const Params& p, const Launcher& launch) const;

  const NamedVariant* kernel_;
  Schedule schedule_;
  Params params_;  // Without its pointers.
  std::int64_t covers_ = 0;
  // Offsets into scratch. The covers come first.
  std::int64_t statistics_ = 0, packed_ = 0, partial_out_ = 0, partial_lse_ = 0, end_ = 0;
};

}  // namespace keel
