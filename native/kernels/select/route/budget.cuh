// From the pilot's probes to each head's cut, and from the cut to the tiles that each block visits.
#pragma once

#include "kernels/row.cuh"
#include "kernels/select/route/routing.h"

namespace keel::sparse {

// A warp finds one pilot row's error at every cut, without the first-order term and with it.
class Ladder {
  static constexpr int kTerms = kSketchSize + 1;  // The mass is the last.
  static constexpr int kOwnCuts = kLevels / 32;   // A lane's are neighbours.

 public:
  KEEL_DEVICE static void climb(const Params& p) {
    __shared__ __align__(16) int of_warps[kLadderThreads / 32][kTerms + 1][kLevels];
    auto& changes = of_warps[warp_index()];  // In each term, and last in the mass of the summaries.
    const std::uint32_t index = blockIdx.x * (kLadderThreads / 32) + uniform(warp_index());
    const std::uint32_t head = index / p.sparse.pilot_size;
    const int pilot = static_cast<int>(index % p.sparse.pilot_size);
    const Probes in_full(p, head, pilot, false), summarised(p, head, pilot, true);
    const Pilot drawn = p.sparse.pilots[first_pilot(p, head) + pilot];
    const std::uint8_t* levels = levels_of(p, head, drawn.row_block);
    KEEL_UNROLLED for (auto& row : changes) reinterpret_cast<int4*>(row)[lane_index()] = {};

    float top = kLowestLogit;
#pragma unroll 5
    for (int tile = lane_index(); tile < p.tiles; tile += 32) {
      top = fmaxf(top, fmaxf(in_full.log_mass(tile), summarised.log_mass(tile)));
      ptx::prefetch_to_l1(levels + tile);
    }
    top = warp_max(top);
    const auto term = [&](const Probe& probe, int i) {
      return ptx::exp2(probe.log_mass - top) * (i < kSketchSize ? probe.sketch.at(i) : 1);
    };

    // The row's sums, and then bounds on any change in its sketch and in its mass.
    float sums[kTerms + 2] = {};
#pragma unroll 2
    for (int tile = lane_index(); tile < p.tiles; tile += 32) {
      const Probe exact = in_full[tile], summary = summarised[tile];
      KEEL_UNROLLED for (int i = 0; i < kTerms; ++i) {
        sums[i] += term(exact, i);
        sums[kTerms + i / kSketchSize] += fabsf(term(summary, i)) + fabsf(term(exact, i));
      }
    }
    KEEL_UNROLLED for (float& sum : sums) sum = warp_sum(sum);
    __syncwarp();

    // Integer sums do not depend on their order.
    const float to_fixed[2] = {fminf(factor_for(sums[kTerms], 0x1p30F), 1e30F),
                               fminf(factor_for(sums[kTerms + 1], 0x1p30F), 1e30F)};
    const auto add_change = [&](int level, auto change) {
      KEEL_UNROLLED for (int i = 0; i < kTerms; ++i) {
        atomicAdd(&changes[i][level + 1], __float2int_rn(change(i) * to_fixed[i / kSketchSize]));
      }
    };
#pragma unroll 1
    for (int first = 0; first < p.tiles; first += 32) {
      const int tile = min(first + lane_index(), p.tiles - 1);
      const Probe exact = in_full[tile], summary = summarised[tile];
      const int level = levels[tile];
      int underflow[kLossSteps];
      find_underflow(summary.log_mass - top, summary.log_heaviest() - top, level, underflow);
      if (first + lane_index() >= p.tiles || level == kHiddenLevel || level == kExactLevel) continue;
      add_change(level, [&](int i) { return term(summary, i) - term(exact, i); });
      atomicAdd(&changes[kTerms][level + 1], __float2int_rn(term(summary, kSketchSize) * to_fixed[1]));
      KEEL_UNROLLED for (int step = 0; step < kLossSteps; ++step) {
        if (underflow[step] == kExactLevel) continue;
        add_change(max(level, underflow[step]), [&](int i) { return -lost_share(step, pilot) * term(summary, i); });
      }
    }
    __syncwarp();

    int running[kTerms + 1];
    KEEL_UNROLLED for (int i = 0; i <= kTerms; ++i) {
      const int4 own = reinterpret_cast<const int4*>(changes[i])[lane_index()];
      const int sum = own.x + own.y + own.z + own.w;
      running[i] = running_sum(sum) - sum;
    }
    const float units[2] = {factor_for(to_fixed[0], 1), factor_for(to_fixed[1], 1)};
    const Sketch first_order = summarised.sketch(p.tiles);
    float rungs[2][kOwnCuts];
    KEEL_UNROLLED for (int own = 0; own < kOwnCuts; ++own) {
      const int cut = lane_index() * kOwnCuts + own;
      const auto change_in = [&](int i) {
        running[i] += changes[i][cut];
        return static_cast<float>(running[i]) * units[i / kSketchSize];
      };
      Sums full, change;
      KEEL_UNROLLED for (int i = 0; i < kSketchSize; ++i) {
        full.sketch[i] = sums[i];
        change.sketch[i] = change_in(i);
      }
      full.mass = sums[kSketchSize];
      change.mass = change_in(kSketchSize);
      rungs[0][own] = drawn.weight * rung_of(cut, full, change);
      rungs[1][own] = drawn.weight * rung_with_term(cut, full, change, change_in(kTerms), first_order);
    }
    KEEL_UNROLLED for (int i = 0; i < 2; ++i) {
      reinterpret_cast<float4*>(p.sparse.ladders + (index * 2 + i) * kLevels)[lane_index()] = {
          rungs[i][0], rungs[i][1], rungs[i][2], rungs[i][3]};
    }
  }

 private:
  // The lowest level among the warp's tiles beside which this lane's underflows. A level travels in the last bits of
  // its heaviest summary's mass.
  KEEL_DEVICE static void find_underflow(float log_mass, float log_heaviest, int level, int (&lowest)[kLossSteps]) {
    const int both = (__float_as_int(log_heaviest) & -kLevels) | level;
    KEEL_UNROLLED for (int& each : lowest) each = kExactLevel;
    KEEL_UNROLLED for (int lane = 0; lane < 32; ++lane) {
      const int other = __shfl_sync(ptx::kWholeWarp, both, lane);
      KEEL_UNROLLED for (int step = 0; step < kLossSteps; ++step) {
        if (underflows_beside(step, __int_as_float(other), log_mass))
          lowest[step] = min(lowest[step], other & (kLevels - 1));
      }
    }
  }
};

// A block takes a head, and each kRungs of its threads a part of the pilot.
KEEL_DEVICE void choose_cut(const Params& p) {
  constexpr int kRungs = 2 * kLevels, kParts = kCutThreads / kRungs;
  __shared__ float4 parts[kParts][kRungs];
  __shared__ Rung rungs[2][kLevels];
  __shared__ std::uint32_t histogram[kLevels];
  __shared__ Outcome choices[2];
  const float* ladders = p.sparse.ladders + std::int64_t{blockIdx.x} * p.sparse.pilot_size * kRungs + threadIdx.x;
  const int below = threadIdx.x % kLevels > 0 ? 1 : 0;
  float4 own = {};  // The sum, that of squares, and the jump.
#pragma unroll 16
  for (int i = 0; i < p.sparse.pilot_size * kRungs; i += kCutThreads) {
    own = {own.x + ladders[i], fmaf(ladders[i], ladders[i], own.y), fmaxf(own.z, ladders[i] - ladders[i - below]), 0};
  }
  parts[threadIdx.x / kRungs][threadIdx.x % kRungs] = own;
  __syncthreads();
  if (threadIdx.x < kRungs) {
    for (int part = 1; part < kParts; ++part) {
      const float4 other = parts[part][threadIdx.x];
      own = {own.x + other.x, own.y + other.y, fmaxf(own.z, other.z), 0};
    }
    rungs[threadIdx.x / kLevels][threadIdx.x % kLevels] = Rung::of(p, own.x, own.y, own.z);
  }
  if (threadIdx.x < kLevels) histogram[threadIdx.x] = p.sparse.histograms[blockIdx.x * kLevels + threadIdx.x];
  __syncthreads();
  if (p.sparse.round > 0) {
    if (threadIdx.x == 0) refine_error(p, rungs, p.sparse.outcomes[blockIdx.x]);
    return;
  }
  if (const int term = static_cast<int>(threadIdx.x); term < 2)
    choices[term] = judge_ladder(p, rungs[term], histogram, term);
  __syncthreads();
  if (threadIdx.x == 0) p.sparse.outcomes[blockIdx.x] = better_of(choices[0], choices[1]);
}

// A warp takes a block of queries. A tile of summaries is visited if any of its 32 tiles is summarised.
KEEL_DEVICE void select_tiles(const Params& p) {
  static_assert(kMostRows / kTileKeys < 31 * 32 * 32, "each lane holds the bits of 32 tiles of summaries");
  const std::uint32_t block = blockIdx.x * (kSelectThreads / 32) + warp_index();
  if (block >= p.group_heads * p.row_blocks) return;
  const std::uint32_t head = block / p.row_blocks, row_block = block % p.row_blocks;
  std::uint32_t place = 0;
  for (std::uint32_t other = lane_index(); other < p.group_heads; other += 32)
    place += goes_before(p, other, head) ? 1 : 0;
  place = reduce_add(place);
  if (lane_index() == 0) post_job(p, head, place, row_block);
  const float cut = p.sparse.outcomes[head].cut;
  const std::uint32_t term = p.sparse.outcomes[head].term;
  const std::uint8_t* levels = levels_of(p, head, row_block);
  std::uint32_t* visits = p.sparse.visits + std::int64_t{block} * p.visit_words;

  std::uint32_t summaries = 0, word = 0;
  int kept = 0;
#pragma unroll 4
  for (int index = 0; index < summary_tiles(p); ++index) {
    const int tile = index * 32 + lane_index();
    const int level = tile < p.tiles ? __ldg(levels + tile) : kHiddenLevel;
    word = __ballot_sync(ptx::kWholeWarp, keeps(cut, level, row_block, tile));
    const bool needed = __ballot_sync(ptx::kWholeWarp, level != kHiddenLevel) != word;
    if (needed && lane_index() == (index + 1) / 32) summaries |= 1U << ((index + 1) % 32);
    if (needed && lane_index() == 0) summaries |= term;
    if (lane_index() == 0 && index < p.tiles / 32) visits[index] = word;
    kept += __popc(word);
  }
  if (lane_index() == 0) atomicAdd(&p.sparse.outcomes[head].kept, kept);

  // The term's bit and theirs follow the last tile's, wherever in a word that is.
  const std::uint32_t shift = p.tiles % 32;
  const std::uint32_t before = __shfl_up_sync(ptx::kWholeWarp, summaries, 1);
  const std::uint32_t low = shift == 0 ? 0 : (lane_index() == 0 ? word : before >> (32 - shift));
  const int index = p.tiles / 32 + lane_index();
  if (index < p.visit_words) visits[index] = low | summaries << shift;
}

}  // namespace keel::sparse
