// The direction along which a node's rows fall best into two clusters.
#pragma once

#include "kernels/row.cuh"
#include "kernels/select/group/grouping.h"

namespace keel::sparse {

struct alignas(16) Axis {
  std::int32_t codes[kFeatures / 4];  // A direction of length 127, in signed bytes.
  float centre;                       // Its product with the mean row.
  float bins_per_unit;
};

// A block runs two-means on a sample, from 16 starts at once. A round is shaped like attention: the directions are its
// queries, the sample its keys and values, and a product's sign its weight. All of it is in float16. With kWide, the
// block has several warps, which divide the sample.
template <bool kWide>
class AxisFinder {
  static_assert(kAxisStarts == 16 && kFeatures == 32);
  static_assert(Node::sample(kMostRows) * kSampledRowBytes + kMostAxisWarps * 1024 <= kTuringSharedBytes);
  using Directions = std::uint32_t[2][4];  // The operand for each 16 features.

 public:
  KEEL_DEVICE AxisFinder(std::byte* sample, const Node& node)
      : sample_(sample),
        count_(Node::sample(node.size)),
        weight_(__fdividef(1.F / 32, static_cast<float>(count_))),
        warps_(kWide ? min(ceil_div(count_, 128), min(static_cast<int>(blockDim.x / 32), kMostAxisWarps)) : 1) {}

  // The block must synchronise before it reads `axis`.
  KEEL_DEVICE void find(const Features* features, const std::uint32_t* order, const Node& node, Axis& axis) {
    float mean[8];
    gather(features, order, node, mean);
    Directions directions;
    start(directions);
#pragma unroll 1
    for (int round = 0; round < node.rounds(); ++round) refine(directions);
    if (!kWide || warp_index() == 0) choose(directions, mean, axis);
  }

 private:
  static constexpr std::uint32_t kOnes = 0x3C003C00U;
  static constexpr float kByteOrigin = 1024;  // A float16 whose low bits count in ones.

  // A quad takes a row, and each lane 8 of its features. Rows are centred, and padded with zeros to a multiple of 16.
  KEEL_DEVICE void gather(const Features* features, const std::uint32_t* order, const Node& node, float (&mean)[8]) {
    const auto place = [&](int row) {
      return reinterpret_cast<uint4*>(sample_ + row * kSampledRowBytes) + quad_lane();
    };
    const int own = static_cast<int>(threadIdx.x) / 4, quads = kWide ? static_cast<int>(blockDim.x) / 4 : 8;
    std::uint32_t sums[4] = {};  // Two in each.
#pragma unroll 1
    for (int first = own; first < count_; first += 4 * quads) {
      uint2 codes[4];
      KEEL_UNROLLED for (int r = 0; r < 4; ++r) {
        const std::uint32_t row = order[node.sampled(min(first + r * quads, count_ - 1))];
        codes[r] = reinterpret_cast<const uint2*>(features + row)[quad_lane()];
      }
      KEEL_UNROLLED for (int r = 0; r < 4; ++r) {
        if (first + r * quads >= count_) break;
        std::uint32_t pairs[4];
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
          pairs[i] = __byte_perm((i < 2 ? codes[r].x : codes[r].y) ^ 0x80808080U, 0, i % 2 == 0 ? 0x4140 : 0x4342);
          sums[i] += pairs[i];
          pairs[i] |= 0x64006400U;
        }
        *place(first + r * quads) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
    add_up(sums, mean);
    std::uint32_t shifts[4];
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      shifts[i] = ptx::pack_float16(-kByteOrigin - 128 - mean[2 * i], -kByteOrigin - 128 - mean[2 * i + 1]);
    }
#pragma unroll 2
    for (int row = own; row < ceil_div(count_, 16) * 16; row += quads) {
      uint4 centred = {};
      if (row < count_) {
        const uint4 raw = *place(row);
        centred = {ptx::fma_float16(raw.x, kOnes, shifts[0]), ptx::fma_float16(raw.y, kOnes, shifts[1]),
                   ptx::fma_float16(raw.z, kOnes, shifts[2]), ptx::fma_float16(raw.w, kOnes, shifts[3])};
      }
      *place(row) = centred;
    }
    __syncthreads();
  }

  // From each lane's sums of codes plus 128. No warp has more than 256 rows, so its sums fit their 16 bits.
  KEEL_DEVICE void add_up(const std::uint32_t (&sums)[4], float (&mean)[8]) const {
    std::uint32_t totals[8];
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      const std::uint32_t both = across_warp(
          sums[i], [](std::uint32_t a, std::uint32_t b) { return a + b; }, 4);
      totals[2 * i] = both & 0xFFFFU;
      totals[2 * i + 1] = both >> 16U;
    }
    if constexpr (kWide) {
      __shared__ std::uint32_t of_block[kFeatures];
      if (threadIdx.x < kFeatures) of_block[threadIdx.x] = 0;
      __syncthreads();
      KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
        if (quad_index() == i) atomicAdd(of_block + quad_lane() * 8 + i, totals[i]);
      }
      __syncthreads();
      KEEL_UNROLLED for (int i = 0; i < 8; ++i) totals[i] = of_block[quad_lane() * 8 + i];
    }
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) mean[i] = fmaf(static_cast<float>(totals[i]), 32 * weight_, -128);
  }

  // Rows spread over the sample, made small enough that no product overflows.
  KEEL_DEVICE void start(Directions& directions) const {
    const int row = lane_index() % 16 * count_ / kAxisStarts;
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      ptx::load_matrices(directions[half],
                         ptx::shared_address(sample_) + row * kSampledRowBytes + half * 32 + lane_index() / 16 * 16);
      KEEL_UNROLLED for (std::uint32_t& word : directions[half]) {
        word = ptx::fma_float16(word, ptx::pack_float16(1.F / 32, 1.F / 32), 0);
      }
    }
  }

  // Each direction becomes the sum of the rows on its one side, less those on the other.
  KEEL_DEVICE void refine(Directions& directions) const {
    const std::uint32_t base = ptx::shared_address(sample_);
    const std::uint32_t as_keys = base + lane_index() % 8 * kSampledRowBytes + lane_index() / 8 * 16;
    const std::uint32_t as_values = base + lane_index() % 16 * kSampledRowBytes + lane_index() / 16 * 16;
    const std::uint32_t weights = ptx::pack_float16(weight_, weight_);
    std::uint32_t sums[4][2] = {};
#pragma unroll 2
    for (int first = warp_index() < warps_ ? warp_index() * 16 : count_; first < count_; first += warps_ * 16) {
      std::uint32_t signs[4], words[4];
      KEEL_UNROLLED for (int band = 0; band < 2; ++band) {
        std::uint32_t products[2] = {};
        ptx::load_matrices(words, as_keys + (first + 8 * band) * kSampledRowBytes);
        ptx::mma_weights(products, directions[0], words[0], words[1]);
        ptx::mma_weights(products, directions[1], words[2], words[3]);
        KEEL_UNROLLED for (int r = 0; r < 2; ++r) signs[2 * band + r] = (products[r] & 0x80008000U) | weights;
      }
      KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
        ptx::load_transposed_matrices(words, as_values + first * kSampledRowBytes + half * 32);
        ptx::mma_weights(sums[2 * half], signs, words[0], words[1]);
        ptx::mma_weights(sums[2 * half + 1], signs, words[2], words[3]);
      }
    }
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) directions[i / 4][i % 4] = sums[i / 2][i % 2];
    if (warps_ > 1) join(directions);
  }

  // Sums the warps' directions, through the memory behind the sample.
  KEEL_DEVICE void join(Directions& directions) const {
    auto* parts = reinterpret_cast<uint4*>(sample_ + ceil_div(count_, 16) * 16 * kSampledRowBytes) + lane_index();
    __syncthreads();
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      const std::uint32_t* own = directions[half];
      if (warp_index() < warps_) parts[(warp_index() * 2 + half) * 32] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (warp_index() >= warps_) return;
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      std::uint32_t* sum = directions[half];
      sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll 4
      for (int warp = 0; warp < warps_; ++warp) {
        const uint4 part = parts[(warp * 2 + half) * 32];
        const std::uint32_t words[4] = {part.x, part.y, part.z, part.w};
        KEEL_UNROLLED for (int i = 0; i < 4; ++i) sum[i] = ptx::fma_float16(words[i], kOnes, sum[i]);
      }
    }
  }

  // A direction's length is the mean absolute deviation along it, over 32. The longest wins.
  KEEL_DEVICE static void choose(const Directions& directions, const float (&mean)[8], Axis& axis) {
    float x[2][8];
    std::uint32_t ranks[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      float square = 0;
      KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
        x[r][i] = ptx::widen_float16(directions[i / 4][i / 2 % 2 * 2 + r] >> (i % 2 * 16U));
        square = fmaf(x[r][i], x[r][i], square);
      }
      ranks[r] = (__float_as_uint(quad_sum(square)) & ~15U) | (quad_index() + 8 * r);
    }
    const std::uint32_t best = reduce_max(max(ranks[0], ranks[1]));
    const float inverse = factor_for(sqrtf(__uint_as_float(best & ~15U)), 1);
    if (best % 8 == static_cast<std::uint32_t>(quad_index())) {
      KEEL_UNROLLED for (int band = 0; band < 4; ++band) {
        const auto code = [&](int i) { return (best == ranks[0] ? x[0][i] : x[1][i]) * (inverse * kLargestCode); };
        reinterpret_cast<std::uint16_t*>(axis.codes)[band * 4 + quad_lane()] =
            ptx::push_bytes<true>(code(2 * band), code(2 * band + 1), 0);
      }
    }
    __syncwarp();
    float centre = 0;
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
      centre = fmaf(reinterpret_cast<const std::int8_t*>(axis.codes)[quad_lane() * 8 + i], mean[i], centre);
    }
    centre = quad_sum(centre);
    if (lane_index() != 0) return;
    axis.centre = centre;
    axis.bins_per_unit = inverse * (kBinsPerDeviation / 32 / kLargestCode);
  }

  std::byte* sample_;
  int count_;
  float weight_;
  int warps_;  // That refine.
};

}  // namespace keel::sparse
