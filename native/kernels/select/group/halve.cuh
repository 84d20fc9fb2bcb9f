// Orders a list by splitting each node at the median of its axis.
#pragma once

#include "kernels/select/group/axis.cuh"

namespace keel::sparse {

// What is ordered: `features[order[position]]`.
struct Rows {
  const Features* features;
  std::uint32_t* order;
  std::uint32_t* binned;  // Room for as many words as the order has.
};

// A block takes a node, and each warp a stretch of it. Without kWide it has one warp. Dynamic shared memory holds the
// axis's sample, and then a histogram for each warp.
template <bool kWide>
class Halving {
 public:
  KEEL_DEVICE Halving(const Rows& rows, const Node& node)
      : node_(node),
        features_(rows.features),
        order_(rows.order),
        binned_(rows.binned),
        warps_(kWide ? static_cast<int>(blockDim.x / 32) : 1) {
    const int stretch = ceil_div(node.size, warps_ * 32) * 32;
    begin_ = node.first + warp_index() * stretch;
    end_ = min(begin_ + stretch, node.first + node.size);
  }

  KEEL_DEVICE void split() {
    extern __shared__ __align__(128) std::byte shared[];
    __shared__ Axis axis;
    __shared__ Median median;
    __shared__ int2 counts[kMostHalveThreads / 32];
    AxisFinder<kWide>(shared, node_).find(features_, order_, node_, axis);
    __syncthreads();
    auto* histograms = reinterpret_cast<int*>(shared);
    int* own = histograms + warp_index() * kBins;
    bin_rows(axis, own);
    __syncthreads();
    if (warp_index() == 0) find_median(histograms, median);
    __syncthreads();

    if constexpr (!kWide) return move_rows(median, 0, 0);
    int below = 0;
    KEEL_UNROLLED for (int bin = lane_index(); bin < kBins; bin += 32) below += bin < median.bin ? own[bin] : 0;
    below = reduce_add(below);
    if (lane_index() == 0) counts[warp_index()] = {below, own[median.bin]};
    __syncthreads();
    const int2 earlier = lane_index() < warp_index() ? counts[lane_index()] : int2{};
    move_rows(median, reduce_add(earlier.x), reduce_add(earlier.y));
  }

 private:
  static constexpr int kBatch = kWide ? 4 : 2;  // Rows that a lane has in flight.

  struct Median {
    int bin;
    int ties;  // The first so many rows of that bin go left.
  };

  KEEL_DEVICE void bin_rows(const Axis& shared_axis, int* histogram) const {
    KEEL_UNROLLED for (int bin = lane_index(); bin < kBins; bin += 32) histogram[bin] = 0;
    __syncwarp();
    const Axis axis = shared_axis;
#pragma unroll 1
    for (int first = begin_ + lane_index(); first < end_; first += 32 * kBatch) {
      std::uint32_t rows[kBatch];
      int dots[kBatch] = {};
      KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) rows[i] = order_[min(first + 32 * i, end_ - 1)];
      KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
        KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
          const int4 codes = reinterpret_cast<const int4*>(features_ + rows[i])[half];
          const std::int32_t* along = axis.codes + 4 * half;
          dots[i] = __dp4a(codes.x, along[0], __dp4a(codes.y, along[1], dots[i]));
          dots[i] = __dp4a(codes.z, along[2], __dp4a(codes.w, along[3], dots[i]));
        }
      }
      KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= end_) break;
        const std::uint32_t bin = bin_of(static_cast<float>(dots[i]) - axis.centre, axis.bins_per_unit);
        atomicAdd(histogram + bin, 1);
        binned_[first + 32 * i] = rows[i] * kBins + bin;
      }
    }
  }

  // Each lane has 8 neighbouring bins.
  KEEL_DEVICE void find_median(const int* histograms, Median& median) const {
    int totals[8] = {};
#pragma unroll 1
    for (int warp = 0; warp < warps_; ++warp) {
      KEEL_UNROLLED for (int i = 0; i < 8; i += 4) {
        const int4 four = *reinterpret_cast<const int4*>(histograms + warp * kBins + lane_index() * 8 + i);
        totals[i] += four.x;
        totals[i + 1] += four.y;
        totals[i + 2] += four.z;
        totals[i + 3] += four.w;
      }
    }
    int own = 0;
    KEEL_UNROLLED for (const int total : totals) own += total;
    int below = running_sum(own) - own;
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
      if (below < node_.left && node_.left <= below + totals[i]) median = {lane_index() * 8 + i, node_.left - below};
      below += totals[i];
    }
  }

  // `below` and `tied` count the node's rows ahead of this warp's that are under the median's bin, and in it.
  KEEL_DEVICE void move_rows(Median median, int below, int tied) const {
    const std::uint32_t earlier_lanes = (1U << lane_index()) - 1;
#pragma unroll 1
    for (int first = begin_; first < end_; first += 32 * kBatch) {
      std::uint32_t entries[kBatch];
      KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
        const int position = first + 32 * i + lane_index();
        entries[i] = position < end_ ? binned_[position] : 0;
      }
      KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= end_) break;
        const int position = first + 32 * i + lane_index();
        const int bin = position < end_ ? static_cast<int>(entries[i] % kBins) : kBins;
        const std::uint32_t under = __ballot_sync(ptx::kWholeWarp, bin < median.bin);
        const std::uint32_t level = __ballot_sync(ptx::kWholeWarp, bin == median.bin);
        const int tied_before = tied + __popc(level & earlier_lanes);
        const int left_before = below + __popc(under & earlier_lanes) + min(tied_before, median.ties);
        const bool left = bin < median.bin || (bin == median.bin && tied_before < median.ties);
        if (position < end_)
          order_[left ? node_.first + left_before : position + node_.left - left_before] = entries[i] / kBins;
        below += __popc(under);
        tied += __popc(level);
      }
    }
  }

  Node node_;
  const Features* features_;
  std::uint32_t* order_;
  std::uint32_t* binned_;
  int warps_;
  int begin_;
  int end_;
};

// One level of the trees above the units.
KEEL_DEVICE void halve(const Params& p) {
  const RowList list(p, blockIdx.x >> p.sparse.depth);
  const Node node = list.node(p.sparse.depth, blockIdx.x);
  if (node.left == 0) return;
  Halving<true> halving({p.sparse.features + list.offset, list.order(p), p.sparse.binned + list.offset}, node);
  halving.split();
}

}  // namespace keel::sparse
