// One attention problem with a known answer. Of the kernels' CPU twins it uses only the element types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/plan/plan.h"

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
  kScene,   // Queries attend to their neighbours on a rough curve, so only a few tiles matter, and summaries do err.
};

struct Setting {
  Problem problem;  // Its mask is the same for every head and batch entry.
  DType dtype = DType::kBFloat16;
  Rows rows = Rows::kNoise;
  bool additive = false;  // The mask has biases, of that type, and not booleans.
  std::int64_t splits = 1;
  float tolerance = 0;
  float density = 0;
};

// The tensors lie in one block, with gaps between rows. Whatever is not an input is NaN, so a stray read shows.
class KnownAnswer {
 public:
  explicit KnownAnswer(const Setting& setting);

  const Setting& setting() const { return setting_; }
  const Problem& problem() const { return setting_.problem; }
  std::span<const std::byte> block() const { return block_; }
  // The call on a copy of the block at `base`, without its scratch.
  Call at(std::byte* base) const;
  // Judges the block as a kernel left it.
  Grade grade(std::vector<std::byte> after) const;
  // Judges what routing chose for the first head, given the error that it led to. Empty for a pass.
  std::string routing_fault(const sparse::Outcome& outcome, std::int64_t pairs, double error) const;

 private:
  double bias(std::int64_t query, std::int64_t key) const;
  void fill(const Call& call) const;
  void fill_mask(const View& mask) const;
  void fill_blocks(const View& keep) const;
  void solve(const Call& call, std::int64_t batch, std::int64_t head);

  Setting setting_;
  // In bytes from the block's start, which is Q's.
  std::int64_t k_start_, v_start_, out_start_, lse_start_, mask_start_, keep_start_;
  std::vector<std::byte> block_;
  std::vector<double> expected_, expected_lse_;
};

}  // namespace keel::safety
