// The launches of the stages.
#pragma once

#include <functional>
#include <string>

#include "kernels/variants.h"
#include "runtime/cuda/driver.h"

namespace keel {

struct Launch {
  std::string_view image;
  std::string_view name;  // Both are static.
  LaunchShape shape;
  int dim = 0;  // For a kernel that comes in several head sizes.

  // Its symbol is "keel_" and this.
  std::string kernel() const { return std::string(name) + (dim > 0 ? std::string("_") + std::to_string(dim) : ""); }
};

using Launcher = std::function<void(const Launch&, const Params&)>;

LaunchShape grid(std::int64_t blocks, int threads, bool early = false, int shared_bytes = 0);

// Hands out scratch from its start. With none, it only counts.
class Arena {
 public:
  explicit Arena(std::byte* start) : start_(start) {}

  template <class T>
  void take(T*& array, std::int64_t count) {
    array = start_ == nullptr ? nullptr : reinterpret_cast<T*>(start_ + used_);
    used_ += ceil_div<std::int64_t>(count * static_cast<std::int64_t>(sizeof(T)), 128) * 128;
  }
  std::int64_t used() const { return used_; }

 private:
  std::byte* start_;
  std::int64_t used_ = 0;
};

// Each is for the heads that `p` names. With `early`, see kernels/ptx/launch.cuh.
void make_block_mask(const Params& p, const Launcher& launch);
void gather_statistics(const Params& p, const Launcher& launch);
void pack_tiles(const Params& p, bool early, const Launcher& launch);
void list_tiles(Params p, const View& keep, int block_size, const Launcher& launch);
void attend(const NamedVariant& kernel, const Params& p, bool early, const Launcher& launch);
void merge_splits(const Params& p, bool early, const Launcher& launch);

}  // namespace keel

// The scratch and the launches that a sparse call has beyond a dense one's.
namespace keel::sparse {

// Completes the parameters of a dense call.
void describe(Params& p, const ExactRows& exact, std::int64_t wave_blocks);

// Each head's outcome, at the very start of scratch, and what grouping leaves for `heads` heads.
void lay_out_order(Params& p, Arena& arena, std::int64_t heads);
void lay_out_grouping(Params& p, Arena& arena, std::int64_t heads);
void lay_out_routing(Params& p, Arena& arena, std::int64_t heads);
// For a group that comes after `heads` others that were grouped with it.
void move_to_group(Params& p, std::int64_t heads);

// The stages, in order. Statistics come before them, and attention after.
void order_rows(const Params& p, bool largest_launches, const Launcher& launch);
void pack_tiles(const Params& p, const Launcher& launch);
void route(const Params& p, const Launcher& launch);

}  // namespace keel::sparse
