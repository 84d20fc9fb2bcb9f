// One level of the trees, for nodes that are too large for shared memory.
#pragma once

#include "kernels/select/group/axis.cuh"
#include "kernels/select/group/median.cuh"

namespace keel::sparse {

// A block takes a node, and each warp a stretch of it. Dynamic shared memory holds the axis's sample, and then a
// histogram for each warp.
KEEL_DEVICE void halve(const Params& p) {
  constexpr int kBatch = 4;  // Rows that a lane has in flight.
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Axis shared_axis;
  const RowList list(p, blockIdx.x >> p.sparse.depth);
  if (p.sparse.depth >= list.subtree_depth()) return;
  const Node node = list.root().descend(p.sparse.depth, blockIdx.x);
  const auto offset = static_cast<std::uint32_t>(list.offset);
  const auto features = [&](std::uint32_t row) {
    return reinterpret_cast<const Codes*>(p.sparse.features) + (offset + row);
  };
  std::uint32_t* const order = p.sparse.orders;
  std::uint32_t* const binned = p.sparse.binned;
  const int warps = static_cast<int>(blockDim.x / 32), stretch = ceil_div(node.size, warps * 32) * 32;
  const int warp = uniform(warp_index());
  const int begin = node.first + warp * stretch, end = min(begin + stretch, node.first + node.size);
  const auto load = [&](std::uint32_t(&words)[kBatch], const std::uint32_t* by_position, int first) {
    KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) words[i] =
        by_position[offset + min(first + 32 * i + lane_index(), end - 1)];
  };

  const Sample sample = Sample::above_subtrees(node);
  const HeldRows held{reinterpret_cast<int4*>(shared)};
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < 2 * sample.count; i += warps * 32) {
    held.half(i / 2, i % 2) = __ldg(features(order[offset + sample.position(i / 2)])->halves + i % 2);
  }
  std::uint32_t rows[kBatch];
  load(rows, order, begin);
  KEEL_UNROLLED for (const std::uint32_t row : rows) ptx::prefetch_to_l2(features(row));
  __syncthreads();
  if (warp == 0) AxisFinder().find(held, sample, shared_axis, [](int index) { return index; });
  __syncthreads();

  auto* histograms = reinterpret_cast<Histogram*>(shared);
  const Axis axis = shared_axis;
  histograms[warp].clear();
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kBatch) {
    std::uint32_t next[kBatch], bins[kBatch];
    load(next, order, first + 32 * kBatch);
    KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) bins[i] = axis.bin(*features(rows[i]));
    KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
      const int position = first + 32 * i + lane_index();
      if (position < end) binned[offset + position] = histograms[warp].enter(rows[i], bins[i]);
      rows[i] = next[i];
    }
  }

  Mover mover(node, histograms, warp, 0, warps);
  load(rows, binned, begin);
#pragma unroll 1
  for (int first = begin; first < end; first += 32 * kBatch) {
    std::uint32_t next[kBatch];
    load(next, binned, first + 32 * kBatch);
    KEEL_UNROLLED for (int i = 0; i < kBatch; ++i) {
      mover.move(order + offset, first + 32 * i + lane_index(), end, rows[i]);
      rows[i] = next[i];
    }
  }
}

}  // namespace keel::sparse
