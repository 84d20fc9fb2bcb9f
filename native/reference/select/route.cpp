// The twins of kernels/sparse/rank.cuh, pilot.cuh and budget.cuh.
#include <algorithm>
#include <numeric>

#include "kernels/sparse/scheme.h"
#include "reference/products.h"
#include "reference/reference.h"

namespace keel::reference {
namespace {

using namespace sparse;

// Adds to `squares` the square of the error that each tile's summaries would make for a mean query.
void add_errors(const QuantisedQuery& mean, const std::vector<Tile>& summaries, const float* risks,
                std::vector<float>& squares) {
  std::vector<float> masses(squares.size() * kRunsPerTile);
  float top = kLowestLogit;
  for (int run = 0; run < std::ssize(masses); ++run) {
    const Tile& tile = summaries[run / kTileKeys];
    masses[run] = mean.logit(tile, run % kTileKeys) + tile.header.bias +
                  std::log2(1 + tile.term(kExcessGainTerm, run % kTileKeys));
    top = std::fmax(top, masses[run]);
  }
  for (float& mass : masses) mass = std::exp2(mass - top);
  const float total = std::accumulate(masses.begin(), masses.end(), 0.F);
  for (std::ptrdiff_t tile = 0; tile < std::ssize(squares); ++tile) {
    const float* own = risks + tile * kRunsPerTile;
    const float error = std::inner_product(own, own + kRunsPerTile, masses.begin() + tile * kRunsPerTile, 0.F) / total;
    squares[tile] += error * error;
  }
}

Probe probe_of(const Params& p, const Tile& tile, const Weighed& weighed, const Row& signs) {
  std::array<float, kSketchSize> sums{};
  for (int c = 0; c < p.padded_dim; ++c) sums.at(sketch_index(c)) += weighed.products[c] * signs[c];
  Probe probe{weighed.top + std::log2(weighed.mass), {}};
  const float factor = weighed.mass > 0 ? tile.header.value_scale / weighed.mass : 0;
  for (std::ptrdiff_t i = 0; i < kSketchSize; ++i) {
    store(reinterpret_cast<std::byte*>(probe.sketch) + 2 * i, DType::kBFloat16, sums.at(i) * factor);
  }
  return probe;
}

void add(Sums& sums, const Probe& probe, float top, float factor) {
  const float mass = factor * std::exp2(probe.log_mass - top);
  for (int i = 0; i < kSketchSize; ++i) sums.sketch[i] += mass * probe.at(i);
  sums.mass += mass;
}

void climb_ladder(const Params& p, std::uint32_t head, int pilot) {
  const Probe* in_full = probes_of(p, head, pilot, false);
  const Probe* summarised = probes_of(p, head, pilot, true);
  const std::int64_t index = std::int64_t{head} * p.sparse.pilot_size + pilot;
  const Pilot& drawn = p.sparse.pilots[first_pilot(p, head) + pilot];
  const std::uint8_t* levels = levels_of(p, head, drawn.row_block);
  float top = kLowestLogit;
  for (int tile = 0; tile < p.tiles; ++tile)
    top = std::fmax(top, std::fmax(in_full[tile].log_mass, summarised[tile].log_mass));
  Sums full{};
  for (int tile = 0; tile < p.tiles; ++tile) add(full, in_full[tile], top, 1);
  std::array<Sums, kLevels> changes{};  // What summarising each level brings.
  for (int tile = 0; tile < p.tiles; ++tile) {
    if (levels[tile] == kHiddenLevel) continue;
    add(changes.at(levels[tile]), summarised[tile], top, 1);
    add(changes.at(levels[tile]), in_full[tile], top, -1);
    for (int step = 0; step < kLossSteps; ++step) {
      std::uint8_t drowning = kExactLevel;
      for (int other = tile / 32 * 32; other < std::min(tile / 32 * 32 + 32, p.tiles); ++other) {
        if (!drowns(step, summarised[other].log_mass, summarised[tile].log_mass)) continue;
        drowning = std::min(drowning, levels[other]);
      }
      add(changes.at(std::max(drowning, levels[tile])), summarised[tile], top, -lost_share(step, pilot));
    }
  }
  Sums change{};
  for (int cut = 0; cut < kLevels; ++cut) {
    p.sparse.ladders[index * kLevels + cut] = drawn.weight * rung_of(cut, full, change);
    for (int i = 0; i < kSketchSize; ++i) change.sketch[i] += changes.at(cut).sketch[i];
    change.mass += changes.at(cut).mass;
  }
}

}  // namespace

void draw_pilots(const Params& p) {
  for (std::uint32_t pilot = 0; pilot < heads_of(p) * p.sparse.pilot_rounds; ++pilot) {
    for (int index = 0; index < p.sparse.pilot_size; ++index) draw_pilot(p, pilot, index);
  }
}

void rank_tiles(const Params& p) {
  std::vector<Tile> summaries(summary_tiles(p));
  for (std::uint32_t head = 0; head < heads_of(p); ++head) {
    const Work work = Work::of_head(p, head, nullptr);
    const float* risks = p.sparse.risks + work.slot * runs_of(p);
    for (int index = 0; index < summary_tiles(p); ++index) summaries[index].unpack(p, work.slot, p.tiles + index);
    for (std::uint32_t block = 0; block < p.row_blocks; ++block) {
      std::vector<float> squares(p.tiles);
      for (int i = 0; i < kMeansPerBlock; ++i)
        add_errors({p, work, block * kMeansPerBlock + i}, summaries, risks, squares);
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
  for (std::uint32_t head = 0; head < heads_of(p); ++head) {
    const Work work = Work::of_head(p, head, p.sparse.pilot_rows + first_pilot(p, head));
    const float* statistics = format_of(p).statistics(p, work.slot);
    std::vector<QuantisedQuery> queries;
    std::vector<Row> signs(p.sparse.pilot_size);
    for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) {
      queries.emplace_back(p, work, pilot);
      for (int c = 0; c < p.padded_dim; ++c)
        signs[pilot][c] =
            sketch_sign(p, pilot, c % 32 / 8, c / 32 * 8 + c % 8) * statistics[kValueWeight * p.padded_dim + c];
    }
    for (int index = 0; index < p.slot_tiles; ++index) {
      tile.unpack(p, work.slot, index);
      const bool summarised = index >= p.tiles;
      const int first = summarised ? (index - p.tiles) * 32 : index;
      const int keys = summarised ? kRunsPerTile : kTileKeys;
      for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) {
        const Logits logits = queries[pilot].logits(tile);
        for (int i = 0; i < std::min(kTileKeys / keys, p.tiles - first); ++i) {
          probes_of(p, head, pilot, summarised)[first + i] =
              probe_of(p, tile, tile.weigh(logits, i * keys, (i + 1) * keys), signs[pilot]);
        }
      }
    }
  }
}

void climb_ladders(const Params& p) {
  for (std::uint32_t head = 0; head < heads_of(p); ++head) {
    for (int pilot = 0; pilot < p.sparse.pilot_size; ++pilot) climb_ladder(p, head, pilot);
  }
}

void choose_cuts(const Params& p) {
  for (std::uint32_t head = 0; head < heads_of(p); ++head) {
    const std::int64_t first = std::int64_t{head} * p.sparse.pilot_size;
    std::array<Rung, kLevels> rungs{};
    for (int cut = 0; cut < kLevels; ++cut) {
      float sum = 0;
      float squares = 0;
      float jump = 0;
      for (std::int64_t pilot = first; pilot < first + p.sparse.pilot_size; ++pilot) {
        const float error = p.sparse.ladders[pilot * kLevels + cut];
        sum += error;
        squares += error * error;
        jump = std::fmax(jump, error - p.sparse.ladders[pilot * kLevels + std::max(cut - 1, 0)]);
      }
      rungs.at(cut) = Rung::of(p, sum, squares, jump);
    }
    judge_pilot(p, rungs.data(), p.sparse.histograms + std::size_t{head} * kLevels, p.sparse.outcomes[head]);
  }
}

void select_tiles(const Params& p) {
  for (std::uint32_t index = 0; index < heads_of(p) * p.row_blocks; ++index) {
    const std::uint32_t head = index / p.row_blocks, block = index % p.row_blocks;
    std::uint32_t place = 0;
    for (std::uint32_t other = 0; other < heads_of(p); ++other) place += goes_before(p, other, head) ? 1 : 0;
    post_job(p, head, place, block);
    Outcome& outcome = p.sparse.outcomes[head];
    std::uint32_t* visits = p.sparse.visits + std::int64_t{index} * visit_words(p);
    std::fill_n(visits, visit_words(p), 0);
    for (int tile = 0; tile < p.tiles; ++tile) {
      const int level = levels_of(p, head, block)[tile];
      if (level == kHiddenLevel) continue;
      const bool kept = keeps(outcome.cut, level, block, tile);
      const int visited = kept ? tile : p.tiles + tile / 32;
      visits[visited / 32] |= 1U << (visited % 32);
      outcome.kept += kept ? 1 : 0;
    }
  }
}

}  // namespace keel::reference
