// Joins the partial results of a call that was split over its keys. A warp takes a row.
#include "kernels/elements.cuh"
#include "kernels/layout.h"
#include "kernels/ptx/launch.cuh"

namespace keel {

extern "C" __global__ __launch_bounds__(kMergeThreads) void keel_merge(const __grid_constant__ Params p) {
  ptx::await_previous_launch();
  const std::int64_t index = std::int64_t{blockIdx.x} * (kMergeThreads / 32) + warp_index();
  if (index >= MergedRow::count(p)) return;
  const MergedRow row(p, index);
  const float* lse = p.partial_lse + row.first_partial;

  float top = kLowestLogit;
  for (int split = lane_index(); split < p.splits; split += 32) top = fmaxf(top, lse[split * p.shape.queries]);
  top = across_warp(top, [](float a, float b) { return fmaxf(a, b); });

  for (int channel = lane_index() * 4; channel < p.shape.dim; channel += 128) {
    float total = 0;
    float sums[4] = {};
#pragma unroll 8
    for (int split = 0; split < p.splits; ++split) {
      const std::int64_t partial = split * p.shape.queries;
      const float weight = __expf(lse[partial] - top);
      const float4 part =
          *reinterpret_cast<const float4*>(p.partial_out + (row.first_partial + partial) * p.padded_dim + channel);
      total += weight;
      sums[0] = fmaf(weight, part.x, sums[0]);
      sums[1] = fmaf(weight, part.y, sums[1]);
      sums[2] = fmaf(weight, part.z, sums[2]);
      sums[3] = fmaf(weight, part.w, sums[3]);
    }
    const float factor = total == 0 ? 0 : 1 / total;
    with_element(p.out.dtype, [&](auto element) {
      std::byte* out = p.out.row(row.head.batch, row.head.index, row.row) + channel * element.kBytes;
      KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
        if (channel + i < p.shape.dim) element.store(out + i * element.kBytes, sums[i] * factor);
      }
    });
    if (channel == 0 && p.lse) *lse_of(p, row.head.batch, row.head.index, row.row) += top + logf(total);
  }
}

}  // namespace keel
