// All the levels below a node that fits shared memory, down to the leaves of its tiles or blocks.
#pragma once

#include "kernels/select/group/axis.cuh"
#include "kernels/select/group/leaves.cuh"
#include "kernels/select/group/median.cuh"

namespace keel::sparse {

// A block takes a subtree, and each warp the positions of one unit. Dynamic shared memory holds a histogram for each
// warp, the features and their order. Rows and positions are numbered from 0 there.
template <int kOwnRows>
class Subtree {
  static constexpr int kUnit = 32 * kOwnRows;
  static_assert(sizeof(typename Leaves<kOwnRows>::Shared) <= sizeof(Histogram));

 public:
  KEEL_DEVICE Subtree(const Node& root, int warp, Axis* axes)
      : root_(root), warp_(warp), begin_(warp * kUnit), axes_(axes) {
    extern __shared__ __align__(128) std::byte shared[];
    histograms_ = reinterpret_cast<Histogram*>(shared);
    held_ = {reinterpret_cast<int4*>(histograms_ + root.pieces)};
    order_ = reinterpret_cast<std::uint16_t*>(held_.start + 2 * kUnit * root.pieces);
  }

  KEEL_DEVICE void run(const Params& p, const RowList& list) const {
    std::uint32_t* order = list.order(p) + root_.first;
    std::uint32_t rows[kOwnRows];
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      order_[position(i)] = min(position(i), root_.size - 1);
      rows[i] = order[min(position(i), root_.size - 1)];
    }
    hold(p.sparse.features, list, rows);
    __syncthreads();
    if (root_.first >= list.fixed) split_all();

    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) rows[i] = order[order_[position(i)]];
    const Leaves<kOwnRows> leaves(p, list, root_.first / kUnit + warp_,
                                  reinterpret_cast<typename Leaves<kOwnRows>::Shared&>(histograms_[warp_]));
    leaves.measure(rows, held_, [&](int index) { return order_[begin_ + index]; });
    __syncthreads();
    KEEL_UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      if (position(i) < root_.size) order[position(i)] = rows[i];
    }
    hold(p.sparse.sketches, list, rows);
    leaves.choose_witnesses(rows, held_.from(begin_));
  }

 private:
  KEEL_DEVICE int position(int i) const { return begin_ + 32 * i + lane_index(); }

  // At the warp's own positions. Two lanes take a row.
  KEEL_DEVICE void hold(const Features* by_row, const RowList& list, const std::uint32_t (&rows)[kOwnRows]) const {
    const std::uint32_t first = 2 * static_cast<std::uint32_t>(list.offset) + lane_index() % 2;
    KEEL_UNROLLED for (int i = 0; i < 2 * kOwnRows; ++i) {
      const std::uint32_t row = __shfl_sync(ptx::kWholeWarp, rows[i / 2], i % 2 * 16 + lane_index() / 2);
      held_.from(begin_ + 16 * i).half(lane_index() / 2, lane_index() % 2) =
          __ldg(reinterpret_cast<const int4*>(by_row) + (first + 2 * row));
    }
  }

  KEEL_DEVICE void split_all() const {
    Node node{0, root_.size, root_.pieces, kUnit};
#pragma unroll 1
    for (int most = root_.pieces; most > 1; most = (most + 1) / 2) {
      split<true>(node);
      node = node.half(begin_ >= node.first + node.left());
      __syncthreads();
    }
    const Node unit = Node::of(node.first, node.first + node.size, kUnit / kLeaves);
#pragma unroll 1
    for (int index = 1; index < kLeaves; ++index) {
      const Node own = index == 1 ? unit : unit.half(index == 3);
      if (own.splits()) split<false>(own);
      __syncwarp();
    }
  }

  // With kTogether, the warps of the node's units split it, in step with all others. Without, this warp does alone.
  template <bool kTogether>
  KEEL_DEVICE void split(const Node& node) const {
    const int leader = kTogether ? node.first / kUnit : warp_;
    if (warp_ == leader && node.splits()) {
      const Sample sample = kTogether ? Sample::in_subtree(node) : Sample::in_unit(node);
      AxisFinder().find(held_, sample, axes_[leader], [&](int index) { return order_[sample.position(index)]; });
    }
    Histogram& histogram = histograms_[warp_];
    histogram.clear();
    if constexpr (kTogether) __syncthreads();

    const int begin = kTogether ? begin_ : node.first, end = node.splits() ? node.first + node.size : 0;
    // In pairs, so that two rows' loads overlap.
    const auto for_pairs = [&](auto take) {
      KEEL_UNROLLED for (int i = 0; i < kOwnRows; i += 2) {
        if (begin + 32 * i < end) take(i);
      }
    };
    std::uint32_t entries[kOwnRows];
    for_pairs([&](int first) {
      std::uint32_t bins[2];
      KEEL_UNROLLED for (int i = first; i < first + 2; ++i) {
        entries[i] = order_[min(begin + 32 * i + lane_index(), end - 1)];
        bins[i % 2] = axes_[leader].bin(held_.at(static_cast<int>(entries[i])));
      }
      KEEL_UNROLLED for (int i = first; i < first + 2; ++i) {
        if (begin + 32 * i + lane_index() < end) entries[i] = histogram.enter(entries[i], bins[i % 2]);
      }
    });
    Mover mover = kTogether ? Mover(node, histograms_, warp_, leader, node.pieces) : Mover(node, histogram);
    for_pairs([&](int first) {
      KEEL_UNROLLED for (int i = first; i < first + 2; ++i)
          mover.move(order_, begin + 32 * i + lane_index(), end, entries[i]);
    });
  }

  Node root_;
  int warp_;
  int begin_;
  Axis* axes_;  // One for each warp.
  Histogram* histograms_;
  HeldRows held_;
  std::uint16_t* order_;
};

KEEL_DEVICE void halve_subtree(const Params& p) {
  const std::uint32_t subtrees = gridDim.x / RowList::count(p);
  const RowList list(p, blockIdx.x / subtrees);
  const Node root = list.subtree(blockIdx.x % subtrees);
  __shared__ Axis axes[kSubtreeThreads / 32];
  const int warp = uniform(warp_index());
  if (warp >= root.pieces) return;
  if (list.unit() == kTileKeys) return Subtree<kTileKeys / 32>(root, warp, axes).run(p, list);
  Subtree<kLargestUnit / 32>(root, warp, axes).run(p, list);
}

}  // namespace keel::sparse
