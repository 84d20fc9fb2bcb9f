// The direction along which a node's rows fall best into two clusters.
#pragma once

#include "kernels/select/group/held.cuh"

namespace keel::sparse {

struct Axis {
  Codes codes;   // A direction of length 127.
  float centre;  // Its product with the mean row.
  float bins_per_unit;

  KEEL_DEVICE std::uint32_t bin(const Codes& row) const {
    return bin_of(static_cast<float>(row.dot(codes)) - centre, bins_per_unit);
  }
};

// A warp runs two-means on a sample, from 16 starts at once. A round is shaped like attention: the directions are its
// queries, the sample its keys and values, and a product's sign its weight.
class AxisFinder {
  static_assert(kAxisStarts == 16 && kFeatures == 32);

 public:
  // `row_of(index)` gives a row of the sample. The warp must synchronise before it reads `axis`.
  KEEL_DEVICE void find(HeldRows held, const Sample& sample, Axis& axis, auto row_of) {
    const auto for_operands = [&](auto take) {
#pragma unroll 1
      for (int first = 0; first < sample.count; first += 64) {
        const RowOperand operands[2] = {{held, first, row_of}, {held, first + 32, row_of}};
        KEEL_UNROLLED for (const RowOperand& rows : operands) take(rows);
      }
    };
    RowSums all;
    for_operands([&](const RowOperand& rows) { all.add(rows, {kOnes, 0, kOnes, 0}); });
    all.mean(mean_, mean_codes_);
    start(held.half(row_of(lane_index() % 16 * (sample.count / kAxisStarts)), lane_index() / 16));

#pragma unroll 1
    for (int round = 0; round < sample.rounds; ++round) {
      RowSums below;
      for_operands([&](const RowOperand& rows) {
        std::uint32_t weights[4];
        rows.sides(weights, directions_, centres_);
        below.add(rows, weights);
      });
      turn_to(below);
    }
    choose(sample.count, axis);
  }

 private:
  static constexpr std::uint32_t kOnes = 0x01010101U;
  static constexpr std::uint32_t kSigns = 0x80808080U;

  // From the mean towards some rows, of which each lane names a half. Halving keeps the difference within a byte.
  KEEL_DEVICE void start(const int4& named) {
    const auto halved = [](std::uint32_t word) { return (word ^ kSigns) >> 1U & ~kSigns; };
    ptx::load_matrices(directions_, ptx::shared_address(&named));
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
      directions_[i] = ((halved(directions_[i]) | kSigns) - halved(mean_codes_[i / 2])) ^ kSigns;
    }
    find_centres();
  }

  // Each direction becomes the sum of the centred rows on one of its sides.
  KEEL_DEVICE void turn_to(const RowSums& below) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float total = below.total(r);
      float x[8], square = 0;
      KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
        x[i] = fmaf(-total, mean_[i], below.at(r, i));
        square = fmaf(x[i], x[i], square);
      }
      squares_[r] = fmaxf(quad_sum(square), 1e-6F);
      const float factor = kLargestCode * rsqrtf(squares_[r]);
      KEEL_UNROLLED for (int i = 0; i < 8; i += 4) {
        directions_[i / 2 + r] =
            ptx::pack_bytes<true>(x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor);
      }
    }
    find_centres();
  }

  KEEL_DEVICE void find_centres() {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const auto part = [&](int half, int sum) {
        return __dp4a(static_cast<int>(directions_[2 * half + r]), static_cast<int>(mean_codes_[half]), sum);
      };
      centres_[r] = across_quad(part(0, part(1, 0)), [](int a, int b) { return a + b; });
    }
  }

  // A sum's length is the mean absolute deviation along it, times half the count. The longest wins.
  KEEL_DEVICE void choose(int count, Axis& axis) const {
    const bool second = squares_[1] > squares_[0];
    const float square = second ? squares_[1] : squares_[0];
    const std::uint32_t rank = (__float_as_uint(square) & ~7U) | quad_index();
    if (rank != reduce_max(rank)) return;
    KEEL_UNROLLED for (int half = 0; half < 2; ++half) {
      reinterpret_cast<std::uint32_t*>(axis.codes.halves + half)[quad_lane()] =
          second ? directions_[2 * half + 1] : directions_[2 * half];
    }
    if (quad_lane() != 0) return;
    axis.centre = static_cast<float>(second ? centres_[1] : centres_[0]);
    axis.bins_per_unit = rsqrtf(square) * static_cast<float>(count) * (kBinsPerDeviation / 2 / kLargestCode);
  }

  float mean_[8];
  std::uint32_t mean_codes_[2];
  std::uint32_t directions_[4];
  int centres_[2];
  float squares_[2] = {};
};

}  // namespace keel::sparse
