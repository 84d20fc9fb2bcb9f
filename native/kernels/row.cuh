// One row of Q, K, V or the output, held by a quad: four neighbouring lanes.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"

namespace keel {

// A warp works on 16 rows. Each quad has two of them, this one and the one 8 further on.
KEEL_DEVICE int quad_index() { return lane_index() / 4; }
KEEL_DEVICE int quad_lane() { return lane_index() % 4; }

template <class T, class Combine>
KEEL_DEVICE T across_quad(T x, Combine combine) {
  x = combine(x, __shfl_xor_sync(ptx::kWholeWarp, x, 1));
  return combine(x, __shfl_xor_sync(ptx::kWholeWarp, x, 2));
}

KEEL_DEVICE float warp_sum(float x, int first_span = 1) {
  return across_warp(
      x, [](float a, float b) { return a + b; }, first_span);
}

KEEL_DEVICE float warp_max(float x, int first_span = 1) {
  return across_warp(
      x, [](float a, float b) { return fmaxf(a, b); }, first_span);
}

// The sum over this lane and those before it.
KEEL_DEVICE int running_sum(int x) {
  KEEL_UNROLLED for (int span = 1; span < 32; span *= 2) {
    const int earlier = __shfl_up_sync(ptx::kWholeWarp, x, span);
    if (lane_index() >= span) x += earlier;
  }
  return x;
}

KEEL_DEVICE float quad_sum(float x) {
  return across_quad(x, [](float a, float b) { return a + b; });
}

// Three shuffles side by side take less time than two in turn.
KEEL_DEVICE int quad_max(int x) {
  const auto from = [&](int lanes) { return __shfl_xor_sync(ptx::kWholeWarp, x, lanes); };
  return max(max(x, from(1)), max(from(2), from(3)));
}

// Lanes kSpan apart swap halves of their first 2 * kHalf sums, and add.
template <int kSpan, int kHalf, int kSize>
KEEL_DEVICE void fold(float (&sums)[kSize]) {
  const bool upper = (lane_index() & kSpan) != 0;
  KEEL_UNROLLED for (int i = 0; i < kHalf; ++i) {
    const float low = sums[i], high = sums[i + kHalf];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(ptx::kWholeWarp, upper ? low : high, kSpan);
  }
}

// Sums the first kCount over the warp's quads. The nth quad is left with the nth eighth of the totals, at the front.
template <int kCount, int kSize>
KEEL_DEVICE void fold_quads(float (&sums)[kSize]) {
  fold<16, kCount / 2>(sums);
  fold<8, kCount / 4>(sums);
  fold<4, kCount / 8>(sums);
}

// Of every 32 channels, each lane has a run of 8.
template <int kDim>
struct Row {
  static constexpr int kSize = kDim / 4;
  float x[kSize];

  KEEL_DEVICE static int channel(int i) { return i / 8 * 32 + quad_lane() * 8 + i % 8; }

  KEEL_DEVICE static void prefetch(const std::byte* source, const View& view, int dim) {
    const int first = quad_lane() * kSize;
    if (first < dim) ptx::prefetch_to_l2(source + first * view.column_stride);
  }

  // Loads several rows at once, so that all their reads are in flight together. A null source gives zeros.
  template <int kRows>
  KEEL_DEVICE static void load(Row (&rows)[kRows], const std::byte* const (&sources)[kRows], const View& view,
                               int dim) {
    if (view.vectorised) {
      with_element(view.dtype, [&](auto element) {
        KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
          KEEL_UNROLLED for (int i = 0; i < kSize; i += 8) {
            element.load_run(rows[r].x + i, sources[r] + channel(i) * element.kBytes, sources[r] && channel(i) < dim);
          }
        }
      });
      return;
    }
#pragma unroll 1
    for (int first = channel(0); first < kDim; first += 32) {
      KEEL_UNROLLED for (int r = 0; r < kRows; ++r) {
        rows[r].shift();
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
          const bool there = sources[r] && first + i < dim;
          rows[r].x[kSize - 8 + i] =
              there ? load_element(sources[r] + (first + i) * view.column_stride, view.dtype) : 0;
        }
      }
    }
  }

  // Stores into a row of adjacent elements, and leaves this row undefined.
  KEEL_DEVICE void store(std::byte* destination, DType dtype, bool vectorised, int dim) {
    with_element(dtype, [&](auto element) {
      if (vectorised) {
        KEEL_UNROLLED for (int i = 0; i < kSize; i += 8) {
          if (channel(i) < dim) element.store_run(destination + channel(i) * element.kBytes, x + i);
        }
        return;
      }
#pragma unroll 1
      for (int first = channel(0); first < dim; first += 32) {
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) {
          if (first + i < dim) element.store(destination + (first + i) * element.kBytes, x[i]);
        }
        shift();
      }
    });
  }

  // Writes the sum of the rows of the warp's eight quads, and leaves this row undefined.
  KEEL_DEVICE void sum_quads_into(float* totals) {
    fold_quads<kSize>(x);
    KEEL_UNROLLED for (int i = 0; i < kSize / 8; ++i) totals[channel(quad_index() * (kSize / 8) + i)] = x[i];
  }

  KEEL_DEVICE float dot(const float* terms) {
    float sum = 0;
    apply(terms, [&](float own, float term) {
      sum = fmaf(own, term, sum);
      return own;
    });
    return quad_sum(sum);
  }

  // Drops the first run. With it a loop can walk the registers without being unrolled, which keeps the code small.
  KEEL_DEVICE void shift() { KEEL_UNROLLED for (int i = 0; i + 8 < kSize; ++i) x[i] = x[i + 8]; }

  // Replaces each element by `combine(element, its channel's term)`.
  template <class Combine>
  KEEL_DEVICE void apply(const float* terms, Combine combine) {
    KEEL_UNROLLED for (int i = 0; i < kSize; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(terms + channel(i));
      x[i] = combine(x[i], four.x);
      x[i + 1] = combine(x[i + 1], four.y);
      x[i + 2] = combine(x[i + 2], four.z);
      x[i + 3] = combine(x[i + 3], four.w);
    }
  }
  KEEL_DEVICE void multiply(const float* terms) {
    apply(terms, [](float a, float b) { return a * b; });
  }
  KEEL_DEVICE void multiply_add(const float* factors, const float* terms) {
    KEEL_UNROLLED for (int i = 0; i < kSize; i += 4) {
      const float4 a = *reinterpret_cast<const float4*>(factors + channel(i));
      const float4 b = *reinterpret_cast<const float4*>(terms + channel(i));
      x[i] = fmaf(x[i], a.x, b.x);
      x[i + 1] = fmaf(x[i + 1], a.y, b.y);
      x[i + 2] = fmaf(x[i + 2], a.z, b.z);
      x[i + 3] = fmaf(x[i + 3], a.w, b.w);
    }
  }
  KEEL_DEVICE void subtract(const float* terms) {
    apply(terms, [](float a, float b) { return a - b; });
  }

  // The Walsh-Hadamard transform, not normalised: it multiplies dot products by kDim. The tensor cores do the levels
  // between lanes, and the first within one. They cut each element to 11 bits, which is far finer than a byte.
  KEEL_DEVICE void rotate() {
    const float sign = __popc(quad_lane() & quad_index() / 2) % 2 == 0 ? 1.F : -1.F;
    KEEL_UNROLLED for (int i = 0; i < kSize; i += 4) {
      const float4 four =
          ptx::mma_tf32({x[i], x[i + 2], x[i + 1], x[i + 3]}, sign, quad_index() % 2 == 0 ? sign : -sign);
      x[i] = four.x;
      x[i + 1] = four.y;
      x[i + 2] = four.z;
      x[i + 3] = four.w;
    }
    KEEL_UNROLLED for (int level = 1; (1 << level) < kSize; ++level) {
      const int span = 1 << level;
      KEEL_UNROLLED for (int i = 0; i < kSize; ++i) {
        if ((i & span) != 0) continue;
        const float low = x[i];
        x[i] = low + x[i | span];
        x[i | span] = low - x[i | span];
      }
    }
  }

  // The largest magnitude, or NaN.
  KEEL_DEVICE float peak() const {
    float largest = 0;
    KEEL_UNROLLED for (const float own : x) largest = ptx::max_or_nan(largest, fabsf(own));
    return across_quad(largest, [](float a, float b) { return ptx::max_or_nan(a, b); });
  }

  // This lane's four signed bytes of the row's `index`th 16, which is how mma.sync takes Q and K.
  KEEL_DEVICE std::uint32_t codes(int index, float factor) const {
    const float* four = x + 4 * index;
    return ptx::pack_bytes<true>(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
  }
};

}  // namespace keel
