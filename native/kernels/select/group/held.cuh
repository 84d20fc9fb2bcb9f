// Rows' features in shared memory, and their products on the tensor cores.
#pragma once

#include "kernels/row.cuh"
#include "kernels/select/group/grouping.h"

namespace keel::sparse {

// Features as a lane holds them.
struct Codes {
  int4 halves[2];

  KEEL_DEVICE int dot(const Codes& other) const {
    int sums[2] = {};
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) {
      const int4 a = halves[i], b = other.halves[i];
      sums[i] = __dp4a(a.x, b.x, __dp4a(a.y, b.y, __dp4a(a.z, b.z, __dp4a(a.w, b.w, 0))));
    }
    return sums[0] + sums[1];
  }
};
static_assert(sizeof(Codes) == sizeof(Features));

struct HeldRows {
  int4* start;

  // The halves change places every four rows, against bank conflicts.
  KEEL_DEVICE int4& half(int row, int which) const { return start[(2 * row + which) ^ (row >> 2 & 1)]; }
  KEEL_DEVICE Codes at(int row) const { return {half(row, 0), half(row, 1)}; }
  // The rows from a multiple of 8 on.
  KEEL_DEVICE HeldRows from(int first) const { return {start + 2 * first}; }
};

// 32 held rows as a warp's operand. `row_of(index)` gives them, from `first` on.
class RowOperand {
 public:
  KEEL_DEVICE RowOperand(HeldRows held, int first, auto row_of) {
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) {
      const int row = row_of(first + 16 * i + lane_index() / 16 * 8 + lane_index() % 8);
      addresses_[i] = ptx::shared_address(&held.half(row, lane_index() / 8 % 2));
    }
  }

  // Where a row's byte lies among the weights, of which a quad's lanes take a word each of every 16.
  KEEL_DEVICE static int weight_index(int row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

  // For each of 16 directions, weights that are -1 for the rows whose product with it is under its centre, or else 0.
  KEEL_DEVICE void sides(std::uint32_t (&weights)[4], const std::uint32_t (&directions)[4],
                         const int (&centres)[2]) const {
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) {
      std::uint32_t words[4], signs[2][2];
      ptx::load_matrices(words, addresses_[i]);
      KEEL_UNROLLED for (int band = 0; band < 2; ++band) {
        int products[4] = {-centres[0], -centres[0], -centres[1], -centres[1]};
        ptx::mma_s8(products, directions, words[2 * band], words[2 * band + 1]);
        KEEL_UNROLLED for (int r = 0; r < 2; ++r) signs[r][band] =
            __byte_perm(products[2 * r], products[2 * r + 1], 0x73);
      }
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) weights[2 * i + r] = __byte_perm(signs[r][0], signs[r][1], 0x5410);
    }
  }

  // Adds the rows under 16 sets of weights. The bands are the even and odd features of each half.
  KEEL_DEVICE void add_to(int (&sums)[4][4], const std::uint32_t (&weights)[4]) const {
    std::uint32_t words[2][4];
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) ptx::load_transposed_matrices(words[i], addresses_[i]);
    KEEL_UNROLLED for (int band = 0; band < 4; ++band) {
      const auto four_rows = [&](int i) {
        return __byte_perm(words[i][band / 2], words[i][band / 2 + 2], band % 2 == 0 ? 0x6420 : 0x7531);
      };
      ptx::mma_s8(sums[band], weights, four_rows(0), four_rows(1));
    }
  }

 private:
  std::uint32_t addresses_[2];
};

// 16 weighted sums of rows. A quad has two, and each of its lanes a word's worth of each half of the features.
class RowSums {
 public:
  KEEL_DEVICE void add(const RowOperand& rows, const std::uint32_t (&weights)[4]) {
    rows.add_to(sums_, weights);
    KEEL_UNROLLED for (int i = 0; i < 4; ++i) totals_[i % 2] =
        __dp4a(static_cast<int>(weights[i]), 0x01010101, totals_[i % 2]);
  }

  KEEL_DEVICE float at(int r, int i) const {
    const int sum = sums_[i / 4 * 2 + i % 2][2 * r + i % 4 / 2];
    return static_cast<float>(sum);
  }
  KEEL_DEVICE float total(int r) const { return quad_sum(static_cast<float>(totals_[r])); }

  // The quad's first mean, and this lane's two words of it.
  KEEL_DEVICE void mean(float (&x)[8], std::uint32_t (&words)[2]) const {
    const float inverse = ptx::reciprocal(fmaxf(total(0), 1));
    KEEL_UNROLLED for (int i = 0; i < 8; ++i) x[i] = at(0, i) * inverse;
    KEEL_UNROLLED for (int i = 0; i < 8; i += 4) words[i / 4] =
        ptx::pack_bytes<true>(x[i], x[i + 1], x[i + 2], x[i + 3]);
  }

 private:
  int sums_[4][4] = {};
  int totals_[2] = {};
};

}  // namespace keel::sparse
