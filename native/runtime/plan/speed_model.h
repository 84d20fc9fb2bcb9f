// Predicts whether INT8 or PyTorch attention is faster for a call. It looks at shapes alone, so a seed gives the same
// video twice.
#pragma once

#include "runtime/plan/planner.h"

namespace keel {

// A sink takes much of the resolution of its own tile, which matters when that is a large share of the keys.
constexpr std::int64_t kFewestKeys = 1024;

// Unmasked 16-bit attention of one shape, timed both ways.
struct Timing {
  Shape shape;
  double int8_microseconds;
  double pytorch_microseconds;
};

// Each path's time is a weighted sum of a few counts, such as waves of blocks, with weights for each padded head size.
class SpeedModel {
 public:
  using Terms = std::array<double, 6>;
  struct Weights {
    Terms int8;
    Terms pytorch;
  };

  // The built-in weights: measured for the H100, reasoned from peak rates for other cards. Where `timings` has a head
  // size, they are fitted to those instead. `kernel` is the one to prefer.
  SpeedModel(const DeviceInfo& card, std::string kernel, std::span<const Timing> timings);

  // Why `auto` should leave the call to PyTorch, or empty. `slow_in_pytorch` is for float32, and calls run in pieces.
  // Throws Unsupported if no kernel takes it.
  std::string objection(const Problem& problem, bool slow_in_pytorch) const;

  const std::array<Weights, 3>& weights() const { return weights_; }

 private:
  DeviceInfo card_;
  Machine machine_;
  Options options_;
  std::array<Weights, 3> weights_{};  // For 64, 128 and 256.
};

}  // namespace keel
