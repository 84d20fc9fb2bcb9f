// Hopper's warpgroup matrix instructions. They are asynchronous: see `wgmma_begin` and `wgmma_wait`.
#pragma once

#include "kernels/params.h"

#define KEEL_BAND(use, d, b) use(d[b][0]), use(d[b][1]), use(d[b][2]), use(d[b][3])
#define KEEL_8_BANDS(use, d, b)                                                                       \
  KEEL_BAND(use, d, b), KEEL_BAND(use, d, b + 1), KEEL_BAND(use, d, b + 2), KEEL_BAND(use, d, b + 3), \
      KEEL_BAND(use, d, b + 4), KEEL_BAND(use, d, b + 5), KEEL_BAND(use, d, b + 6), KEEL_BAND(use, d, b + 7)
#define KEEL_FIRST_32                                                                      \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define KEEL_FIRST_64                                                                                \
  KEEL_FIRST_32                                                                                      \
  ","                                                                                                \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55," \
  "%56,%57,%58,%59,%60,%61,%62,%63"

namespace keel::ptx {

// Names an operand made of core matrices, at `address + offset`: those of a band lie `step_bytes` apart, and the bands
// `band_bytes`. A constant offset costs one 32-bit addition.
KEEL_DEVICE std::uint64_t matrix_descriptor(std::uint32_t address, std::uint32_t offset, std::uint32_t band_bytes,
                                            std::uint32_t step_bytes) {
  std::uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"((address >> 4U) + (offset >> 4U) + (step_bytes >> 4U << 16U)), "r"(band_bytes >> 4U));
  return descriptor;
}

KEEL_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KEEL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
KEEL_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving uses of these registers across a begin or a wait.
template <class T, int kRows>
KEEL_DEVICE void pin(T (&words)[kRows][4]) {
#pragma unroll
  for (auto& row : words) asm volatile("" : "+r"(row[0]), "+r"(row[1]), "+r"(row[2]), "+r"(row[3])::"memory");
}

// d[64 x 128] = a[64 x 16] b[16 x 128], bfloat16 into the bits of float32.
KEEL_DEVICE void wgmma_bf16(int (&d)[16][4], std::uint64_t a, std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" KEEL_FIRST_64 "}, %64, %65, 0, 1, 1, 0, 0;"
               : KEEL_8_BANDS("=r", d, 0), KEEL_8_BANDS("=r", d, 8)
               : "l"(a), "l"(b));
}

// d[64 x 128] += a[64 x 32] b[32 x 128], signed bytes.
KEEL_DEVICE void wgmma_s8(int (&d)[16][4], std::uint64_t a, std::uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" KEEL_FIRST_64 "}, %64, %65, 1;"
               : KEEL_8_BANDS("+r", d, 0), KEEL_8_BANDS("+r", d, 8)
               : "l"(a), "l"(b));
}

#define KEEL_WGMMA_U8_64(use, add)                                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.u8.u8 {" KEEL_FIRST_32 "}, {%32,%33,%34,%35}, %36, " #add \
               ";"                                                                                                   \
               : KEEL_8_BANDS(use, d, 0)                                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define KEEL_WGMMA_U8_128(use, add)                                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {" KEEL_FIRST_64 "}, {%64,%65,%66,%67}, %68, " #add \
               ";"                                                                                                    \
               : KEEL_8_BANDS(use, d, 0), KEEL_8_BANDS(use, d, 8)                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d[64 x 8 kBands] = a[64 x 32] b[32 x 8 kBands], plus d with kAdd. Unsigned bytes, with a in registers.
template <bool kAdd, int kBands>
KEEL_DEVICE void wgmma_u8(int (&d)[kBands][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  if constexpr (kBands == 8 && !kAdd) KEEL_WGMMA_U8_64("=r", 0);
  if constexpr (kBands == 8 && kAdd) KEEL_WGMMA_U8_64("+r", 1);
  if constexpr (kBands == 16 && !kAdd) KEEL_WGMMA_U8_128("=r", 0);
  if constexpr (kBands == 16 && kAdd) KEEL_WGMMA_U8_128("+r", 1);
}

}  // namespace keel::ptx
