// Splits a node's rows at the median of their bins, and keeps the order on each side.
#pragma once

#include "kernels/row.cuh"
#include "kernels/select/group/grouping.h"

namespace keel::sparse {

// Of one warp's stretch of the node. Each lane has 8 neighbouring bins.
struct alignas(16) Histogram {
  int counts[kBins];

  KEEL_DEVICE void clear() {
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) reinterpret_cast<int4*>(counts)[32 * i + lane_index()] = {};
    __syncwarp();
  }

  // Gives the row above its bin, which is what `Mover` takes.
  KEEL_DEVICE std::uint32_t enter(std::uint32_t row, std::uint32_t bin) {
    atomicAdd(counts + bin, 1);
    return row * kBins + bin;
  }

  KEEL_DEVICE void add_own_to(int (&totals)[8]) const {
    KEEL_UNROLLED for (int i = 0; i < 8; i += 4) {
      const int4 four = *reinterpret_cast<const int4*>(counts + lane_index() * 8 + i);
      totals[i] += four.x;
      totals[i + 1] += four.y;
      totals[i + 2] += four.z;
      totals[i + 3] += four.w;
    }
  }
};

class Mover {
 public:
  // For a node that one warp has binned.
  KEEL_DEVICE Mover(const Node& node, const Histogram& histogram) : node_(node) {
    __syncwarp();
    take_median(find_median(&histogram, 1));
  }

  // For a node that the block's warps from `first_warp` on have binned in turn. The whole block must call it.
  KEEL_DEVICE Mover(const Node& node, const Histogram* histograms, int warp, int first_warp, int warps) : node_(node) {
    __shared__ int medians[kMostHalveThreads / 32];
    __shared__ int2 counts[kMostHalveThreads / 32];
    __syncthreads();
    if (warp == first_warp) {
      const int median = find_median(histograms + first_warp, warps);
      if (lane_index() == 0) medians[first_warp] = median;
    }
    __syncthreads();
    take_median(medians[first_warp]);
    int own[8] = {}, below = 0;
    histograms[warp].add_own_to(own);
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) below += lane_index() * 8 + i < bin_ ? own[i] : 0;
    below = reduce_add(below);
    if (lane_index() == 0) counts[warp] = {below, histograms[warp].counts[bin_]};
    __syncthreads();
    const int2 earlier = first_warp <= lane_index() && lane_index() < warp ? counts[lane_index()] : int2{};
    below_ = reduce_add(earlier.x);
    tied_ = reduce_add(earlier.y);
  }

  // Takes the warp's next 32 positions, of which those from `end` on have no row.
  template <class Index>
  KEEL_DEVICE void move(Index* order, int position, int end, std::uint32_t entry) {
    const std::uint32_t earlier_lanes = (1U << lane_index()) - 1;
    const int bin = position < end ? static_cast<int>(entry % kBins) : kBins;
    const std::uint32_t under = __ballot_sync(ptx::kWholeWarp, bin < bin_);
    const std::uint32_t level = __ballot_sync(ptx::kWholeWarp, bin == bin_);
    const int tied_before = tied_ + __popc(level & earlier_lanes);
    const int left_before = below_ + __popc(under & earlier_lanes) + min(tied_before, ties_);
    const bool left = bin < bin_ || (bin == bin_ && tied_before < ties_);
    if (position < end)
      order[left ? node_.first + left_before : position + node_.left() - left_before] =
          static_cast<Index>(entry / kBins);
    below_ += __popc(under);
    tied_ += __popc(level);
  }

 private:
  // Gives the ties above the bin.
  KEEL_DEVICE int find_median(const Histogram* histograms, int warps) const {
    int totals[8] = {}, own = 0, median = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) histograms[warp].add_own_to(totals);
    KEEL_UNROLLED for (const int total : totals) own += total;
    int wanted = node_.left() - (running_sum(own) - own);
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
      if (0 < wanted && wanted <= totals[i]) median = wanted * kBins + lane_index() * 8 + i;
      wanted -= totals[i];
    }
    return reduce_max(median);
  }

  KEEL_DEVICE void take_median(int median) {
    bin_ = median & (kBins - 1);
    ties_ = median / kBins;
  }

  Node node_;
  int bin_;   // The median's.
  int ties_;  // The first so many rows of that bin go left.
  // The node's rows ahead of the next positions that are under that bin, and in it.
  int below_ = 0;
  int tied_ = 0;
};

}  // namespace keel::sparse
