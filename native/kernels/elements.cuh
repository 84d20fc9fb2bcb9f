// Reading and writing the caller's element types.
#pragma once

#include "kernels/layout.h"
#include "kernels/ptx/math.cuh"

// Loops over registers must be unrolled, or their arrays move to local memory.
#define KEEL_UNROLLED _Pragma("unroll")

// Defines the kernel "keel_" + `name`, of which a multiprocessor must hold `blocks`. Its body may use `p`.
#define KEEL_KERNEL(name, threads, blocks, ...)                                                                       \
  extern "C" __global__ __launch_bounds__(threads, blocks) void keel_##name(const __grid_constant__ keel::Params p) { \
    __VA_ARGS__;                                                                                                      \
  }

namespace keel {

KEEL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }
KEEL_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }

template <class T, class Combine>
KEEL_DEVICE T across_warp(T x, Combine combine, int first_span = 1) {
  KEEL_UNROLLED for (int span = first_span; span < 32; span *= 2) x =
      combine(x, __shfl_xor_sync(ptx::kWholeWarp, x, span));
  return x;
}

// Of the warp's integers. `uniform` is for a value that all lanes share, and marks it so: branches on it then never
// split the warp, and it takes no lane's register.
#if KEEL_TURING
KEEL_DEVICE auto reduce_add(auto x) {
  return across_warp(x, [](auto a, auto b) { return a + b; });
}
KEEL_DEVICE auto reduce_min(auto x) {
  return across_warp(x, [](auto a, auto b) { return min(a, b); });
}
KEEL_DEVICE auto reduce_max(auto x) {
  return across_warp(x, [](auto a, auto b) { return max(a, b); });
}
KEEL_DEVICE int uniform(int value) { return __shfl_sync(ptx::kWholeWarp, value, 0); }
#else
KEEL_DEVICE auto reduce_add(auto x) { return __reduce_add_sync(ptx::kWholeWarp, x); }
KEEL_DEVICE auto reduce_min(auto x) { return __reduce_min_sync(ptx::kWholeWarp, x); }
KEEL_DEVICE auto reduce_max(auto x) { return __reduce_max_sync(ptx::kWholeWarp, x); }
KEEL_DEVICE int uniform(int value) { return reduce_max(value); }
#endif
KEEL_DEVICE int uniform_warp_index() { return __shfl_sync(ptx::kWholeWarp, warp_index(), 0); }

template <DType kType>
struct Element {
  static constexpr int kBytes = element_bytes(kType);

  KEEL_DEVICE static float widen(std::uint32_t low_half) {
    return kType == DType::kFloat16 ? ptx::widen_float16(low_half) : __uint_as_float(low_half << 16U);
  }
  KEEL_DEVICE static std::uint32_t narrow(float low, float high) {
    return kType == DType::kFloat16 ? ptx::pack_float16(low, high) : ptx::pack_bfloat16(low, high);
  }

  KEEL_DEVICE static float load(const std::byte* at) {
    if constexpr (kBytes == 4) return __ldg(reinterpret_cast<const float*>(at));
    return widen(__ldg(reinterpret_cast<const std::uint16_t*>(at)));
  }

  KEEL_DEVICE static void store(std::byte* at, float x) {
    if constexpr (kBytes == 4) {
      *reinterpret_cast<float*>(at) = x;
    } else {
      *reinterpret_cast<std::uint16_t*>(at) = static_cast<std::uint16_t>(narrow(x, 0));
    }
  }

  // Eight adjacent, aligned elements, or zeros if they are not `there`.
  KEEL_DEVICE static void load_run(float* x, const std::byte* at, bool there) {
    KEEL_UNROLLED for (int part = 0; part < kBytes / 2; ++part) {
      const uint4 raw = there ? __ldg(reinterpret_cast<const uint4*>(at) + part) : uint4{};
      const std::uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w};
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        if constexpr (kBytes == 4) {
          x[4 * part + i] = __uint_as_float(words[i]);
        } else {
          x[2 * i] = widen(words[i]);
          x[2 * i + 1] = widen(words[i] >> 16U);
        }
      }
    }
  }

  KEEL_DEVICE static void store_run(std::byte* at, const float* x) {
    if constexpr (kBytes == 4) {
      reinterpret_cast<float4*>(at)[0] = {x[0], x[1], x[2], x[3]};
      reinterpret_cast<float4*>(at)[1] = {x[4], x[5], x[6], x[7]};
    } else {
      *reinterpret_cast<uint4*>(at) = {narrow(x[0], x[1]), narrow(x[2], x[3]), narrow(x[4], x[5]), narrow(x[6], x[7])};
    }
  }
};

// Calls `body` with the Element for `dtype`, so that the choice is made outside its loops.
template <class Body>
KEEL_DEVICE void with_element(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) {
    body(Element<DType::kBFloat16>{});
  } else if (dtype == DType::kFloat16) {
    body(Element<DType::kFloat16>{});
  } else {
    body(Element<DType::kFloat32>{});
  }
}

// For code that is rarely run, or run once: it is a third of the size.
KEEL_DEVICE float load_element(const std::byte* at, DType dtype) {
  if (dtype == DType::kFloat32) return Element<DType::kFloat32>::load(at);
  const std::uint32_t half = __ldg(reinterpret_cast<const std::uint16_t*>(at));
  return dtype == DType::kFloat16 ? Element<DType::kFloat16>::widen(half) : Element<DType::kBFloat16>::widen(half);
}

// Calls `body` with a function that reads an entry of such a mask as a bias in log2 units.
template <class Body>
KEEL_DEVICE void with_mask_reader(DType dtype, Body body) {
  if (dtype == DType::kBool) {
    body([](const std::byte* at) { return __ldg(reinterpret_cast<const std::uint8_t*>(at)) != 0 ? 0.F : -kInfinity; });
  } else {
    with_element(dtype, [&]<DType kType>(Element<kType>) {
      body([](const std::byte* at) { return mask_bias(Element<kType>::load(at), kType); });
    });
  }
}

// The bias that a head's key gets from a per-key mask. Padding is hidden.
KEEL_DEVICE float key_bias(const Params& p, const Head& head, std::int64_t key) {
  float bias = key < p.shape.keys ? 0 : -kInfinity;
  if (p.mask_form == MaskForm::kPerKey && key < p.shape.keys) {
    with_mask_reader(p.mask.dtype, [&](auto read) {
      bias = read(p.mask.row(head.batch, head.index, 0) + key * p.mask.column_stride);
    });
  }
  return bias;
}

}  // namespace keel
