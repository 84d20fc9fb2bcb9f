// One attention problem with a known answer. It shares no arithmetic with the kernels or their CPU twins.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan.h"

namespace keel::safety {

struct Grade {
  double error = 0;   // Relative L2.
  std::string fault;  // Empty for a pass.
};

enum class Rows : std::uint8_t {
  kNoise,
  kSpikes,  // One key and one value are far larger than the rest, which tests their scales but hides smaller faults.
  kCurve,   // Keys and values lie along a curve, in a scattered order. Grouped well, summaries of them are near exact.
  kOffset,  // Each head's queries share a large offset, which makes sinks of a few keys.
};

struct Setting {
  Problem problem;  // Its mask is the same for every head and batch entry.
  DType dtype = DType::kBFloat16;
  Rows rows = Rows::kNoise;
  bool additive = false;  // The mask has biases, of that type, and not booleans.
};

// The tensors lie in one block, with gaps between rows. Whatever is not an input is NaN, so a stray read shows.
class Exercise {
 public:
  explicit Exercise(const Setting& setting);

  [[nodiscard]] const Problem& problem() const { return setting_.problem; }
  [[nodiscard]] std::span<const std::byte> block() const { return block_; }
  // The call on a copy of the block at `base`, without its scratch.
  [[nodiscard]] Call at(std::byte* base) const;
  // Judges the block as a kernel left it.
  [[nodiscard]] Grade grade(std::vector<std::byte> after) const;

 private:
  [[nodiscard]] double bias(std::int64_t query, std::int64_t key) const;
  void fill(const Call& call) const;
  void fill_mask(const View& mask) const;
  void solve(const Call& call, std::int64_t batch, std::int64_t head);

  Setting setting_;
  // In bytes from the block's start, which is Q's.
  std::int64_t k_start_, v_start_, out_start_, lse_start_, mask_start_;
  std::vector<std::byte> block_;
  std::vector<double> expected_, expected_lse_;
};

}  // namespace keel::safety
