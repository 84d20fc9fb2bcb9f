// Causality, and masks that differ between queries.
#pragma once

#include <climits>

#include "kernels/row.cuh"

namespace keel {

// For one warp's 16 rows and one tile. Its loops are not unrolled, or their loads would take more registers than there
// are.
template <int kKeys>
struct ScoreMask {
  static constexpr int kParts = kKeys / 32;
  using Logits = int[kKeys / 8][4];  // The bits of floats.

  const Params& p;
  const std::byte* plane;  // This head's mask.
  int first_row;           // The block's.
  int first_key;
  bool mixed;  // The mask must be read.

  KEEL_DEVICE bool matters() const { return mixed || (p.causal && first_key + kKeys > first_row); }

  // Runs of booleans are read in aligned pieces, which reach up to 15 entries to either side.
  KEEL_DEVICE bool only_hides() const {
    return !mixed || (p.mask.dtype == DType::kBool && p.mask.column_stride == 1 && first_key > 0 &&
                      first_key + kKeys + 16 <= p.shape.keys);
  }

  // Takes scores in any units if it `only_hides`.
  KEEL_DEVICE void apply(Logits& logits) const { only_hides() ? hide(logits) : add_entries(logits); }

 private:
  // Opaque, or the compiler would work it out ahead of the main loop and hold a register for it.
  KEEL_DEVICE int query(int row) const {
    const auto thread = [] { return static_cast<int>(ptx::held(threadIdx.x)); };
    return min(first_row + thread() / 32 * 16 + thread() % 32 / 4 + 8 * row, static_cast<int>(p.shape.queries) - 1);
  }
  // How many keys a query sees from `key` on, the mask apart.
  KEEL_DEVICE int reach(int query, int key) const {
    return min(p.causal ? query + 1 : INT_MAX, static_cast<int>(p.shape.keys)) - key;
  }

  // A bit for each of 16 aligned booleans.
  KEEL_DEVICE static std::uint32_t bits_of(const uint4* run) {
    const uint4 bytes = __ldg(run);
    const auto eight = [](std::uint32_t low, std::uint32_t high) {
      return __dp4a(low, 0x08040201U, __dp4a(high, 0x80402010U, 0U));
    };
    return eight(bytes.x, bytes.y) | eight(bytes.z, bytes.w) << 8U;
  }

  // Each lane of a quad makes a word of 32 keys for a row, and they share them.
  KEEL_DEVICE void hide(Logits& logits) const {
    const int key = first_key + quad_lane() % kParts * 32;
    std::uint32_t words[2] = {};
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      words[0] = words[1];
      words[1] = __funnelshift_lc(~0U, 0, max(reach(query(row), key), 0));
      if (!mixed) continue;
      const std::byte* entry = plane + query(row) * p.mask.row_stride + key;
      ptx::prefetch_to_l1(entry + (query(1) - query(row)) * p.mask.row_stride);
      ptx::prefetch_to_l1(entry + min(kKeys + 31, static_cast<int>(p.shape.keys) - 1 - key));  // For the next tile.
      const auto skipped = static_cast<std::uint32_t>(reinterpret_cast<std::uint64_t>(entry) % 16);
      const auto* runs = reinterpret_cast<const uint4*>(entry - skipped);
      words[1] &= __funnelshift_r(bits_of(runs) | bits_of(runs + 1) << 16U, bits_of(runs + 2), skipped);
    }
    KEEL_UNROLLED for (int part = 0; part < kParts; ++part) {
      KEEL_UNROLLED for (int row = 0; row < 2; ++row) {
        const std::uint32_t shown = __shfl_sync(ptx::kWholeWarp, words[row], part, 4) >> (2 * quad_lane());
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
          if ((shown >> (i / 2 * 8 + i % 2) & 1U) == 0)
            logits[4 * part + i / 2][2 * row + i % 2] = __float_as_int(-kInfinity);
        }
      }
    }
  }

  // Any mask at all, one row and 32 keys at a time.
  KEEL_DEVICE void add_entries(Logits& logits) const {
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      const int key = min(first_key + quad_lane() * (kKeys / 4), static_cast<int>(p.shape.keys) - 1);
      ptx::prefetch_to_l1(plane + query(row) * p.mask.row_stride + key * p.mask.column_stride);
    }
#pragma unroll 1
    for (int step = 0; step < 2 * kParts; ++step) {
      const int key = first_key + step / 2 * 32 + quad_lane() * 2;
      const int count = reach(query(step % 2), key);
      float biases[8];
      with_mask_reader(p.mask.dtype, [&](auto read) {
        const std::byte* entry = plane + query(step % 2) * p.mask.row_stride + key * p.mask.column_stride;
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
          biases[i] = i / 2 * 8 + i % 2 < count ? read(entry) : -kInfinity;
          entry += (i % 2 == 0 ? 1 : 7) * p.mask.column_stride;
        }
      });
      const std::uint32_t now = ptx::held(1U << step);  // Opaque, or the compiler would index the registers by it.
      KEEL_UNROLLED for (int which = 0; which < 2 * kParts; ++which) {
        if ((now >> which & 1U) == 0) continue;
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
          int& logit = logits[which / 2 * 4 + i / 2][which % 2 * 2 + i % 2];
          logit = __float_as_int((biases[i] == -kInfinity ? 0 : __int_as_float(logit)) + biases[i]);
        }
      }
    }
  }
};

}  // namespace keel
