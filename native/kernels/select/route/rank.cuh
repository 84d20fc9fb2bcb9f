// Gives each pair of a block and a tile its level, from a few queries' attention to the summaries and witnesses.
#pragma once

#include "kernels/select/route/sweep.cuh"

namespace keel::sparse {

// A block takes a block of queries and the tile of that number. A warp makes one mean, or copies one side's witnesses.
// A head's first block also clears its histogram, and hides the padding of its added tiles.
template <int kDim>
KEEL_DEVICE void average_queries(const Params& p) {
  static_assert(kAveragedRows == 8 && kLevels == kTileKeys && kLevels <= kAverageThreads);
  const std::uint32_t head = blockIdx.x % p.group_heads, unit = blockIdx.x / p.group_heads;
  const AddedRows added(p, head);
  if (unit == 0 && threadIdx.x < kLevels) {
    p.sparse.histograms[head * kLevels + threadIdx.x] = 0;
    added.hide_padding(static_cast<int>(threadIdx.x));
  }
  const bool averages = warp_index() < kLeaves, of_keys = warp_index() == kLeaves;
  const RowList list(p, head, of_keys ? kKeySide : kQuerySide);
  if (static_cast<int>(unit) * list.unit() >= list.rows || (!averages && quad_index() >= kLeaves)) return;

  const int leaf = static_cast<int>(unit) * kLeaves + warp_index();
  const std::uint32_t index =
      averages ? list.order(p)[averaged_position(list, leaf, quad_index())] : list.witnesses(p, unit)[quad_index()];
  const float bias = of_keys ? key_bias(p, Head(p, head), index) : 0;
  const std::byte* const source[1] = {bias != -kInfinity ? list.row(p, index) : nullptr};
  Row<kDim> row[1];
  Row<kDim>::load(row, source, list.view(p), static_cast<int>(p.shape.dim));
  float* ranking_rows = p.sparse.ranking_rows + block_index(p, head, unit) * kRankingRows * kDim;
  if (averages) {
    KEEL_UNROLLED for (float& x : row[0].x) x /= kAveragedRows;
    return row[0].sum_quads_into(ranking_rows + warp_index() * kDim);
  }
  const int witness = added.witness(static_cast<int>(unit) * kLeaves + quad_index());
  float* copy = of_keys ? added.key(witness) : ranking_rows + (kLeaves + quad_index()) * kDim;
  row[0].store(reinterpret_cast<std::byte*>(copy), DType::kFloat32, true, kDim);
  if (of_keys && quad_lane() == 0) *added.bias(witness) = bias * kLn2;
}

// Here Q is the ranking rows, so a warp's two rows of quads are two blocks. One sweep finds each row's softmax
// denominator, and a second the levels. In a tile of summaries or witnesses, a lane's two of each band are half of one
// tile's.
template <int kDim>
class Ranking {
  static constexpr int kBands = kTileKeys / 8;

 public:
  KEEL_DEVICE static void run(const Params& p) {
    const std::uint32_t blocks = ceil_div<std::uint32_t>(p.row_blocks * kRankingRows, kRoutingRows);
    const std::uint32_t head = blockIdx.x / blocks;
    Work work = Work::of_head(p, head, nullptr);
    work.first_row = std::int64_t{blockIdx.x % blocks} * kRoutingRows;
    const int first = first_summary_tile(p), end = first_witness_tile(p);
    Sweep<kDim> sweep(p, work, first);

    float top[2] = {kLowestLogit, kLowestLogit}, total[2] = {};
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      sweep.step(index, index + 1 < end ? index + 1 : first,
                 [&](Scores<kTileKeys>& scores, const Tile& tile, std::uint32_t) { add_up(scores, tile, top, total); });
    }
    float lse[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float highest = across_quad(top[r], [](float a, float b) { return fmaxf(a, b); });
      lse[r] = highest + __log2f(quad_sum(total[r] * ptx::exp2(top[r] - highest)));
    }

    const std::uint32_t row_block = work.first_row / kRankingRows + warp_index() * 2 + quad_lane() % 2;
    const float* risks = p.sparse.risks + work.local_head * runs_of(p);
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      const int first_tile = (index - first) * 32 + quad_lane() / 2, witnesses = index + summary_tiles(p);
      float masses[kBands], squares[kBands];
      sweep.step(index, witnesses, [&](Scores<kTileKeys>& scores, const Tile& tile, std::uint32_t) {
        weigh_summaries(p, scores, tile, lse, risks, first_tile, masses, squares);
      });
      sweep.step(witnesses, index + 1 < end ? index + 1 : -1,
                 [&](Scores<kTileKeys>& scores, const Tile& tile, std::uint32_t) {
                   square_errors(p, scores, tile, lse, masses, squares);
                 });
      KEEL_UNROLLED for (int i = 0; i < 2; ++i) {
        const int which = first_tile + 2 * (2 * quad_index() + i);
        const bool there = which < p.tiles && row_block < p.row_blocks;
        const float4 four = __ldg(reinterpret_cast<const float4*>(risks) + min(which, p.tiles - 1));
        const int level =
            there ? level_of(p, row_block, which, four.x + four.y + four.z + four.w == 0, squares[i]) : -1;
        const std::uint32_t alike = __match_any_sync(ptx::kWholeWarp, level);
        if (!there) continue;
        levels_of(p, head, row_block)[which] = level;
        if (alike >> lane_index() == 1)
          atomicAdd(p.sparse.histograms + head * kLevels + level, static_cast<std::uint32_t>(__popc(alike)));
      }
    }
  }

 private:
  KEEL_DEVICE static void add_up(Scores<kTileKeys>& scores, const Tile& tile, float (&top)[2], float (&total)[2]) {
    scores.to_logits(tile);
    const Terms excess(tile.terms, kExcessGainTerm, kTileKeys);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      float own = kLowestLogit;
      KEEL_UNROLLED for (int i = 0; i < 2 * kBands; ++i) own = fmaxf(own, scores.at(i / 2, 2 * r + i % 2));
      float sum = 0;
      KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
        const float2 gain = excess.pair(band);
        sum = fmaf(ptx::exp2(scores.at(band, 2 * r) - own), 1 + gain.x, sum);
        sum = fmaf(ptx::exp2(scores.at(band, 2 * r + 1) - own), 1 + gain.y, sum);
      }
      own += tile.header.bias;
      const float raised = fmaxf(top[r], own);
      total[r] = total[r] * ptx::exp2(top[r] - raised) + sum * ptx::exp2(own - raised);
      top[r] = raised;
    }
  }

  // For one tile of each band: its share of a row's mass, and that times its risk. Even lanes are left with the row of
  // the warp's first block, and odd lanes with that of its second.
  KEEL_DEVICE static void weigh_summaries(const Params& p, Scores<kTileKeys>& scores, const Tile& tile,
                                          const float (&lse)[2], const float* risks, int first_tile,
                                          float (&masses)[kBands], float (&risked)[kBands]) {
    scores.to_logits(tile);
    const Terms excess(tile.terms, kExcessGainTerm, kTileKeys);
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const int which = min(first_tile + 2 * band, p.tiles - 1);
      const float2 risk = __ldg(reinterpret_cast<const float2*>(risks) + 2 * which + quad_lane() % 2);
      const float2 gain = excess.pair(band);
      float sums[4];
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        const float2 own = shares(scores, tile, lse, band, r);
        const float a = fmaf(own.x, gain.x, own.x), b = fmaf(own.y, gain.y, own.y);
        sums[2 * r] = a + b;
        sums[2 * r + 1] = a * risk.x + b * risk.y;
      }
      fold<1, 2>(sums);
      masses[band] = sums[0];
      risked[band] = sums[1];
    }
  }

  // Turns `risked` into the sums over a block's rows for two bands: the nth quad's are the nth two.
  KEEL_DEVICE static void square_errors(const Params& p, Scores<kTileKeys>& witnesses, const Tile& tile,
                                        const float (&lse)[2], const float (&masses)[kBands], float (&risked)[kBands]) {
    witnesses.to_logits(tile);
    KEEL_UNROLLED for (int band = 0; band < kBands; ++band) {
      const float2 upper = shares(witnesses, tile, lse, band, 0), lower = shares(witnesses, tile, lse, band, 1);
      float sums[2] = {upper.x + upper.y, lower.x + lower.y};
      fold<1, 1>(sums);
      risked[band] = squared_error(p, quad_index(), masses[band], risked[band], sums[0]);
    }
    fold_quads<kBands>(risked);
  }

  KEEL_DEVICE static float2 shares(const Scores<kTileKeys>& logits, const Tile& tile, const float (&lse)[2], int band,
                                   int r) {
    const float shift = tile.header.bias - lse[r];
    return {ptx::exp2(logits.at(band, 2 * r) + shift), ptx::exp2(logits.at(band, 2 * r + 1) + shift)};
  }
};

}  // namespace keel::sparse
