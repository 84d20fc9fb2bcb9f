// The twins of kernels/select/route/rank.cuh, pilot.cuh and budget.cuh.
#include <algorithm>
#include <numeric>

#include "kernels/select/route/routing.h"
#include "reference/products.h"
#include "reference/reference.h"

namespace keel::reference {
namespace {

using namespace sparse;

// Adds to `squares` the square of the error that each tile's summaries would make for a ranking row. `tiles` are the
// summaries, and then the witnesses.
void add_errors(const Params& p, const QuantisedQuery& query, int row, const std::vector<Tile>& tiles,
                const float* risks, std::vector<float>& squares) {
  const auto log_mass = [&](std::size_t first_tile, int run) {
    const Tile& tile = tiles[first_tile + run / kTileKeys];
    return query.logit(tile, run % kTileKeys) + tile.header.bias +
           std::log2(1 + tile.term(kExcessGainTerm, run % kTileKeys));
  };
  std::vector<float> masses(squares.size() * kRunsPerTile);
  float top = kLowestLogit;
  for (int run = 0; run < std::ssize(masses); ++run) top = std::fmax(top, masses[run] = log_mass(0, run));
  for (float& mass : masses) mass = std::exp2(mass - top);
  const float total = std::accumulate(masses.begin(), masses.end(), 0.F);
  for (int tile = 0; tile < std::ssize(squares); ++tile) {
    float mass = 0, risked = 0, witnessed = 0;
    for (int run = tile * kRunsPerTile; run < (tile + 1) * kRunsPerTile; ++run) {
      mass += masses[run];
      risked += masses[run] * risks[run];
      witnessed += std::exp2(log_mass(tiles.size() / 2, run) - top);
    }
    squares[tile] += squared_error(p, row, mass / total, risked / total, witnessed / total);
  }
}

Sketch sketch_of(const Params& p, const Row& products, const Row& signs, float factor) {
  std::array<float, kSketchSize> sums{};
  for (int c = 0; c < p.padded_dim; ++c) sums.at(sketch_index(c)) += products[c] * signs[c];
  Sketch sketch{};
  for (std::ptrdiff_t i = 0; i < kSketchSize; ++i) {
    store(reinterpret_cast<std::byte*>(sketch.pairs) + 2 * i, DType::kBFloat16, sums.at(i) * factor);
  }
  return sketch;
}

void record(const Probes& probes, int index, const Tile& tile, const Weighed& weighed, const Row& signs) {
  const float factor = weighed.mass > 0 ? tile.header.value_scale / weighed.mass : 0;
  probes.sketch(index) = sketch_of(probes.p, weighed.products, signs, factor);
  probes.log_mass(index) = Probe::log_mass_of(weighed.top + std::log2(weighed.mass), weighed.mass);
}

void add(Sums& sums, const Probe& probe, float top, float factor) {
  const float mass = factor * std::exp2(probe.log_mass - top);
  for (int i = 0; i < kSketchSize; ++i) sums.sketch[i] += mass * probe.sketch.at(i);
  sums.mass += mass;
}

void climb_ladder(const Params& p, std::uint32_t head, int pilot) {
  const Probes in_full(p, head, pilot, false), summarised(p, head, pilot, true);
  const std::int64_t index = std::int64_t{head} * p.sparse.pilot_size + pilot;
  const Pilot& drawn = p.sparse.pilots[first_pilot(p, head) + pilot];
  const std::uint8_t* levels = levels_of(p, head, drawn.row_block);
  float top = kLowestLogit;
  for (int tile = 0; tile < p.tiles; ++tile)
    top = std::fmax(top, std::fmax(in_full[tile].log_mass, summarised[tile].log_mass));
  Sums full{};
  for (int tile = 0; tile < p.tiles; ++tile) add(full, in_full[tile], top, 1);
  std::array<Sums, kLevels> changes{}, summaries{};  // What summarising each level brings, and its summaries.
  for (int tile = 0; tile < p.tiles; ++tile) {
    if (levels[tile] == kHiddenLevel) continue;
    add(summaries.at(levels[tile]), summarised[tile], top, 1);
    add(changes.at(levels[tile]), summarised[tile], top, 1);
    add(changes.at(levels[tile]), in_full[tile], top, -1);
    for (int step = 0; step < kLossSteps; ++step) {
      std::uint8_t underflow = kExactLevel;
      for (int other = tile / 32 * 32; other < std::min(tile / 32 * 32 + 32, p.tiles); ++other) {
        if (!underflows_beside(step, summarised[other].log_heaviest(), summarised[tile].log_mass)) continue;
        underflow = std::min(underflow, levels[other]);
      }
      add(changes.at(std::max(underflow, levels[tile])), summarised[tile], top, -lost_share(step, pilot));
    }
  }
  Sums change{};
  float mass = 0;
  for (int cut = 0; cut < kLevels; ++cut) {
    float* rung = p.sparse.ladders + index * 2 * kLevels + cut;
    rung[0] = drawn.weight * rung_of(cut, full, change);
    rung[kLevels] = drawn.weight * rung_with_term(cut, full, change, mass, summarised.sketch(p.tiles));
    mass += summaries.at(cut).mass;
    for (int i = 0; i < kSketchSize; ++i) change.sketch[i] += changes.at(cut).sketch[i];
    change.mass += changes.at(cut).mass;
  }
}

}  // namespace

void draw_pilots(const Params& p) {
  for (std::uint32_t pilot = 0; pilot < p.group_heads * p.sparse.pilot_rounds; ++pilot) {
    for (int index = 0; index < p.sparse.pilot_size; ++index) draw_pilot(p, pilot, index);
  }
}

void rank_tiles(const Params& p) {
  std::vector<Tile> tiles(std::size_t{2} * summary_tiles(p));
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    const Work work = Work::of_head(p, head, nullptr);
    const float* risks = p.sparse.risks + work.local_head * runs_of(p);
    for (int index = 0; index < std::ssize(tiles); ++index)
      tiles[index].unpack(p, work.local_head, first_summary_tile(p) + index);
    for (std::uint32_t block = 0; block < p.row_blocks; ++block) {
      std::vector<float> squares(p.tiles);
      for (int i = 0; i < kRankingRows; ++i)
        add_errors(p, {p, work, block * kRankingRows + i}, i, tiles, risks, squares);
      for (int tile = 0; tile < p.tiles; ++tile) {
        const float* own = risks + std::ptrdiff_t{tile} * kRunsPerTile;
        const int level = level_of(p, block, tile, std::accumulate(own, own + kRunsPerTile, 0.F) == 0, squares[tile]);
        levels_of(p, head, block)[tile] = static_cast<std::uint8_t>(level);
        ++p.sparse.histograms[head * kLevels + level];
      }
    }
  }
}

void run_pilot(const Params& p) {
  Tile tile;
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    const Work work = Work::of_head(p, head, p.sparse.pilot_rows + first_pilot(p, head));
    const float* statistics = format_of(p).statistics(p, work.local_head);
    std::vector<QuantisedQuery> queries;
    std::vector<Row> signs(p.sparse.pilot_size);
    for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) {
      queries.emplace_back(p, work, pilot);
      for (int c = 0; c < p.padded_dim; ++c)
        signs[pilot][c] =
            sketch_sign(p, pilot, c % 32 / 8, c / 32 * 8 + c % 8) * statistics[kValueWeight * p.padded_dim + c];
    }
    tile.unpack(p, work.local_head, term_tile(p));
    for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) {
      Row term{};
      for (int key = 0; key < p.padded_dim; ++key)
        term[term_channel(key)] = queries[pilot].logit(tile, key) + tile.header.bias;
      Probes(p, head, pilot, true).sketch(p.tiles) = sketch_of(p, term, signs[pilot], 1);
    }
    for (int index = 0; index < first_witness_tile(p); ++index) {
      if (index == term_tile(p)) continue;
      tile.unpack(p, work.local_head, index);
      const bool summarised = index >= p.tiles;
      const int first = summarised ? (index - first_summary_tile(p)) * 32 : index;
      const int keys = summarised ? kRunsPerTile : kTileKeys;
      for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) {
        const Logits logits = queries[pilot].logits(tile);
        for (int i = 0; i < std::min(kTileKeys / keys, p.tiles - first); ++i) {
          record({p, head, pilot, summarised}, first + i, tile, tile.weigh(logits, i * keys, (i + 1) * keys),
                 signs[pilot]);
        }
      }
    }
  }
}

void climb_ladders(const Params& p) {
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) climb_ladder(p, head, pilot);
  }
}

void choose_cuts(const Params& p) {
  for (std::uint32_t head = 0; head < p.group_heads; ++head) {
    const std::int64_t first = std::int64_t{head} * p.sparse.pilot_size;
    Rung rungs[2][kLevels];
    for (int i = 0; i < 2 * kLevels; ++i) {
      float sum = 0;
      float squares = 0;
      float jump = 0;
      for (std::int64_t pilot = first; pilot < first + p.sparse.pilot_size; ++pilot) {
        const float* error = p.sparse.ladders + pilot * 2 * kLevels + i;
        sum += *error;
        squares += *error * *error;
        if (i % kLevels > 0) jump = std::fmax(jump, *error - error[-1]);
      }
      rungs[i / kLevels][i % kLevels] = Rung::of(p, sum, squares, jump);
    }
    const std::uint32_t* histogram = p.sparse.histograms + std::size_t{head} * kLevels;
    if (p.sparse.round > 0) {
      refine_error(p, rungs, p.sparse.outcomes[head]);
    } else {
      p.sparse.outcomes[head] =
          better_of(judge_ladder(p, rungs[0], histogram, 0), judge_ladder(p, rungs[1], histogram, 1));
    }
  }
}

void select_tiles(const Params& p) {
  for (std::uint32_t index = 0; index < p.group_heads * p.row_blocks; ++index) {
    const std::uint32_t head = index / p.row_blocks, block = index % p.row_blocks;
    std::uint32_t place = 0;
    for (std::uint32_t other = 0; other < p.group_heads; ++other) place += goes_before(p, other, head) ? 1 : 0;
    post_job(p, head, place, block);
    Outcome& outcome = p.sparse.outcomes[head];
    std::uint32_t* visits = p.sparse.visits + std::int64_t{index} * p.visit_words;
    std::fill_n(visits, p.visit_words, 0);
    const auto visit = [&](int tile) { visits[tile / 32] |= 1U << (tile % 32); };
    for (int tile = 0; tile < p.tiles; ++tile) {
      const int level = levels_of(p, head, block)[tile];
      if (level == kHiddenLevel) continue;
      const bool kept = keeps(outcome.cut, level, block, tile);
      visit(kept ? tile : first_summary_tile(p) + tile / 32);
      if (!kept && outcome.term != 0) visit(term_tile(p));
      outcome.kept += kept ? 1 : 0;
    }
  }
}

}  // namespace keel::reference
