// How a sparse call chooses its tiles: decisions that the kernels and the CPU reference share.
//
// Every pair of a block of queries and a tile of keys gets a level, from the error that the tile's summaries would
// make. A head keeps the pairs above its cut. A pilot of a few rows measures the error at every cut.
#pragma once

#include "kernels/pack/summaries.h"
#include "kernels/variants.h"

namespace keel::sparse {

constexpr int kLevels = 128;
constexpr int kHiddenLevel = 0;           // The tile is neither kept nor summarised.
constexpr int kExactLevel = kLevels - 1;  // It is always kept.
constexpr float kLevelsPerOctave = 2.5F;

constexpr float kEvenDraws = 0.2F;  // The part of the pilot that is drawn without regard to outlier scores.
constexpr int kPilotTiles = 24;     // For each block of the pilot.
constexpr int kSketchSize = 8;

constexpr int kLadderThreads = 128;  // A warp for each pilot row.
constexpr int kCutThreads = 8 * kLevels;
constexpr int kSelectThreads = 256;  // A warp for each block of queries.

// Ranking and the pilot multiply as the portable kernel does, on every card.
KEEL_HOST_DEVICE constexpr Variant routing_variant(int dim) {
  return {Family::kPortable, {dim, false}, false, 8, 3, false};
}
constexpr int kRoutingRows = routing_variant(128).block_rows();

// A weighted mean value in bfloat16, summed with random signs into a few numbers. That keeps its length on average.
struct alignas(16) Sketch {
  std::uint32_t pairs[kSketchSize / 2];

  KEEL_HOST_DEVICE float at(int i) const { return same_bits<float>(pairs[i / 2] >> (i % 2 * 16U) << 16U); }
};

// What one tile, in full or summarised, gives one pilot row.
struct Probe {
  float log_mass;  // In log2 units. Its last three bits are the mass in halves of the heaviest summary's.
  Sketch sketch;

  // `weights` is the sum of the tile's, of which the largest is 255.
  KEEL_HOST_DEVICE static float log_mass_of(float log2_mass, float weights) {
    const auto halves = static_cast<std::uint32_t>(fminf((weights + 1) / 128, 7));
    return same_bits<float>((same_bits<std::uint32_t>(log2_mass) & ~7U) | halves);
  }
  KEEL_HOST_DEVICE float log_heaviest() const {
    return log_mass + 1 - log2f(fmaxf(static_cast<float>(same_bits<std::uint32_t>(log_mass) & 7U), 2));
  }
};

// What routing chose for one head. Python reads these from the start of scratch.
struct Outcome {
  float cut;
  float error;         // The estimated relative L2 distance from the head with every tile kept.
  std::int32_t kept;   // Pairs of a block and a tile.
  std::uint32_t load;  // Nearly that, and known before the pairs are chosen.
  std::int32_t term;   // 1 if the first-order term helps, or 0.
};

// The index of a block of queries among all those of the group.
KEEL_HOST_DEVICE std::int64_t block_index(const Params& p, std::uint32_t local_head, std::uint32_t row_block) {
  return std::int64_t{local_head} * p.row_blocks + row_block;
}
KEEL_HOST_DEVICE std::uint8_t* levels_of(const Params& p, std::uint32_t local_head, std::uint32_t row_block) {
  return p.sparse.levels + block_index(p, local_head, row_block) * p.tiles;
}
// A pilot row has one for each tile in full, then one for each summarised, and last the sketch of the term.
KEEL_HOST_DEVICE int probes_in_row(const Params& p) { return 2 * p.tiles + 1; }

struct Probes {
  const Params& p;
  std::uint32_t first;  // An index, since pointers would make the pilot's main loop spill.

  KEEL_HOST_DEVICE Probes(const Params& params, std::uint32_t local_head, int pilot, bool summarised)
      : p(params), first((local_head * p.sparse.pilot_size + pilot) * probes_in_row(p) + (summarised ? p.tiles : 0)) {}

  KEEL_HOST_DEVICE float& log_mass(int index) const { return p.sparse.probe_masses[first + index]; }
  KEEL_HOST_DEVICE Sketch& sketch(int index) const { return p.sparse.probe_sketches[first + index]; }
  KEEL_HOST_DEVICE Probe operator[](int index) const { return {log_mass(index), sketch(index)}; }
};

// An attention block's work, worked out ahead, since a sparse block is too short to spend time on divisions.
struct alignas(16) Job {
  std::uint32_t local_head;
  std::uint32_t batch;
  std::uint32_t head;
  std::uint32_t row_block;
  std::uint32_t first_word;   // In `Routing::visits`.
  std::uint32_t first_order;  // In `Routing::orders`.

  KEEL_HOST_DEVICE Work work(const Params& p) const {
    return {local_head, batch, head, row_block, std::int64_t{row_block} * p.block_rows, p.sparse.orders + first_order,
            first_word};
  }
};

// Whether a head's blocks are launched before another's: those that keep most go first.
KEEL_HOST_DEVICE bool goes_before(const Params& p, std::uint32_t head, std::uint32_t other) {
  const std::uint32_t load = p.sparse.outcomes[head].load, others = p.sparse.outcomes[other].load;
  return load > others || (load == others && head < other);
}

// So that a launch ends on short blocks, all the exact ones go first. `place` is the head's.
KEEL_HOST_DEVICE void post_job(const Params& p, std::uint32_t local_head, std::uint32_t place,
                               std::uint32_t row_block) {
  const auto exact = static_cast<std::uint32_t>(p.sparse.exact_blocks);
  const std::uint32_t first =
      row_block < exact ? place * exact : (p.group_heads - 1) * exact + place * (p.row_blocks - exact);
  const Work work = Work::of_head(p, local_head, nullptr);
  p.sparse.jobs[first + row_block] = {work.local_head,
                                      work.batch,
                                      work.head,
                                      row_block,
                                      static_cast<std::uint32_t>(block_index(p, local_head, row_block) * p.visit_words),
                                      static_cast<std::uint32_t>(RowList(p, local_head, kQuerySide).offset)};
}

// A block's tiles are ranked for its leaves' mean queries, and then its witnesses.
constexpr int kRankingRows = 2 * kLeaves;
constexpr int kAverageThreads = 32 * (kLeaves + kSides);

// What a tile adds to a pair's `squares` for the `row`th of those. All three are shares of the row's mass on summaries:
// the tile's summaries', the same times their risks, and its witnesses'. A witness that outweighs its summaries shows a
// small subject that they hide. The pilot may draw none of its rows, so one that matters is always kept.
KEEL_HOST_DEVICE float squared_error(const Params& p, int row, float mass, float risked, float witnessed) {
  const float hidden = fminf(fmaxf(witnessed - mass / 8, 0), 100);
  if (p.sparse.tolerance > 0 && hidden > 2 * p.sparse.tolerance) return kInfinity;
  const float error = risked + 3 * hidden;
  return error * error * (row < kLeaves ? 2 : 0.5F);
}

// `squares` is the sum of that over the block's ranking rows.
KEEL_HOST_DEVICE int level_of(const Params& p, std::uint32_t row_block, int tile, bool hidden, float squares) {
  if (hidden) return kHiddenLevel;
  if (static_cast<int>(row_block) < p.sparse.exact_blocks || tile < p.sparse.exact_tiles) return kExactLevel;
  if (squares == kInfinity) return kExactLevel;
  constexpr float kHighest = kExactLevel - 1;
  const float level = kHighest + kLevelsPerOctave * (log2f(squares) - 6);
  return static_cast<int>(fmaxf(fminf(level, kHighest), 1));  // NaN becomes the highest.
}

// Within the level that the cut passes through, an even scatter of the pairs is kept.
KEEL_HOST_DEVICE bool keeps(float cut, int level, std::uint32_t row_block, int tile) {
  const std::uint32_t scatter = row_block * 0xC13FA9A9U + static_cast<std::uint32_t>(tile) * 0x9E3779B9U;
  return static_cast<float>(level) + static_cast<float>(scatter >> 16U) * 0x1p-16F >= cut;
}

struct Pilot {
  std::uint32_t row_block;
  float weight;  // The rows that it stands for.
};

KEEL_HOST_DEVICE int pilot_size(std::int64_t queries) { return queries < 24576 ? 256 : 512; }

// One pilot says little of a head whose error lies in a few rows, and only many heads even that out. So a call with few
// heads draws more pilots. They refine the estimate and leave the cut, so a head's output is the same in any call.
KEEL_HOST_DEVICE int pilot_rounds(const Shape& shape) {
  constexpr std::int64_t kFewestRows = 2048;
  const std::int64_t rows = shape.queries < kFewestRows ? shape.queries : kFewestRows;
  return static_cast<int>(ceil_div(rows, shape.batch * shape.heads * pilot_size(shape.queries)));
}

// Where a head's pilot for this round starts in `Routing::pilots` and `pilot_rows`.
KEEL_HOST_DEVICE std::uint32_t first_pilot(const Params& p, std::uint32_t local_head) {
  return (local_head * p.sparse.pilot_rounds + p.sparse.round) * p.sparse.pilot_size;
}

// Finds where the running sum of `count` terms passes `target`, and takes those before that from it. The loop has no
// exit, so that its loads can overlap.
template <class Term>
KEEL_HOST_DEVICE int find_passing(int count, float& target, Term term) {
  int found = 0;
  float sum = 0, before = 0;
  for (int i = 0; i + 1 < count; ++i) {
    sum += term(i);
    found = sum <= target ? i + 1 : found;
    before = sum <= target ? sum : before;
  }
  target -= before;
  return found;
}

// Importance sampling: the grouped order is cut into stretches of equal chance, and the `index`th gives one row.
// `pilot` counts each head's rounds, which take their rows evenly spaced within the stretch.
KEEL_HOST_DEVICE void draw_pilot(const Params& p, std::uint32_t pilot, int index) {
  const auto rounds = static_cast<std::uint32_t>(p.sparse.pilot_rounds);
  const std::uint32_t local_head = pilot / rounds;
  const RowList list(p, local_head, kQuerySide);
  const auto blocks = static_cast<int>(p.row_blocks);
  const auto block_score = [&](int block) { return outlier_scores_of(p, list, block)[p.block_rows]; };
  float total = 0;
  for (int block = 0; block < blocks; ++block) total += block_score(block);
  const float each = (total > 0 ? kEvenDraws : 1) / static_cast<float>(list.rows);
  const float per_score = total > 0 ? (1 - kEvenDraws) / total : 0;

  const std::uint32_t place = static_cast<std::uint32_t>(index + 1) * 0x9E3779B9U + ~0U / rounds * (pilot % rounds);
  const float jitter = static_cast<float>(place >> 8U) * 0x1p-24F;
  float target = (static_cast<float>(index) + jitter) / static_cast<float>(p.sparse.pilot_size);
  const float each_block = each * static_cast<float>(p.block_rows);
  const int block = find_passing(blocks, target, [&](int i) { return block_score(i) * per_score + each_block; });
  const auto chance = [&](int i) { return outlier_scores_of(p, list, block)[i] * per_score + each; };
  const int first = block * p.block_rows;
  const int row = find_passing(list.rows - first < p.block_rows ? list.rows - first : p.block_rows, target, chance);

  const std::int64_t at = std::int64_t{pilot} * p.sparse.pilot_size + index;
  p.sparse.pilot_rows[at] = list.order(p)[first + row];
  p.sparse.pilots[at] = {static_cast<std::uint32_t>(block),
                         1 / (chance(row) * static_cast<float>(p.sparse.pilot_size))};
}

KEEL_HOST_DEVICE constexpr int sketch_index(int channel) { return channel % 32 / 8 * 2 + channel % 2; }

// The sign in a pilot row's sketch of the `index`th channel that a lane of a quad holds. See Row.
KEEL_HOST_DEVICE float sketch_sign(const Params& p, int row, int lane, int index) {
  std::uint32_t hash = static_cast<std::uint32_t>((p.sparse.round * p.sparse.pilot_size + row) * 4 + lane + 1);
  hash *= 0x9E3779B9U;
  hash = (hash ^ (hash >> 15U)) * 0x85EBCA6BU;
  hash = (hash ^ (hash >> 13U)) * 0xC2B2AE35U;
  return ((hash ^ (hash >> 16U)) >> index & 1U) != 0 ? -1.F : 1.F;
}

// Attention rounds the summaries of 32 tiles against the heaviest that it uses, and the pilot each tile's against its
// own. So once a far heavier summary beside it is used, such as a sink's, a tile's weight changes, in two steps.
// Where its four summaries round to under 2 it is off by a quarter, and where they round to 0 it is lost.
constexpr int kLossSteps = 2;
KEEL_HOST_DEVICE bool underflows_beside(int step, float log_heaviest, float log_mass) {
  return log_heaviest > log_mass + (step == 0 ? 5.F : 7.F);
}
// The quarter's sign is not known. Pilot rows take turns, so that it cannot cancel the summaries' own error.
KEEL_HOST_DEVICE float lost_share(int step, int pilot) {
  const float quarter = pilot % 2 == 0 ? 0.25F : -0.25F;
  return step == 0 ? quarter : 1 - quarter;
}

// A pilot row's softmax sums, or a change in them.
struct Sums {
  float sketch[kSketchSize];
  float mass;
};

// A pilot row's ladder holds, for each cut, the squared distance between its output, `full`, and what is left of that
// after the cut's `change`. In place of cut 0, which is never made, is the output's square.
KEEL_HOST_DEVICE float rung_of(int cut, const Sums& full, const Sums& change) {
  if (full.mass == 0) return 0;
  const float mass = full.mass + change.mass;
  // With next to none of its mass left, the row's output is some other value of about the same length.
  const bool lost = mass < 1e-5F * full.mass;
  const float per_full = 1 / full.mass, per_left = 1 / mass;
  float square = 0;
  float error = 0;
  for (int i = 0; i < kSketchSize; ++i) {
    const float out = full.sketch[i] * per_full;
    const float difference = (change.sketch[i] - out * change.mass) * per_left;
    square += out * out;
    error += difference * difference;
  }
  return cut == 0 ? square : (lost ? 2 * square : error);
}

// The same with the first-order term, which the cut's summaries bring in by their mass.
KEEL_HOST_DEVICE float rung_with_term(int cut, const Sums& full, Sums change, float summarised, const Sketch& term) {
  for (int i = 0; i < kSketchSize; ++i) change.sketch[i] += summarised * term.at(i);
  return rung_of(cut, full, change);
}

// One rung of the ladders, summed over the pilot.
struct Rung {
  float sum;
  // A few rows make most of the error, and a pilot that has seen few of them may have missed more. So a tolerance is
  // held against this: the sum plus its standard error.
  float cautious;
  float jump;  // The most that one row's error rises from the rung below.

  KEEL_HOST_DEVICE static Rung of(const Params& p, float sum, float squares, float jump) {
    return {sum, sum + sqrtf(fmaxf(squares - sum * sum / static_cast<float>(p.sparse.pilot_size), 0)), jump};
  }
};

// In a head whose rows each seek one key, a few rows lose theirs at levels well below those at which the pilot's do. So
// each rung also counts the largest jump above it, as an error that grows rarer with each level down.
KEEL_HOST_DEVICE void add_unseen_jumps(Rung* rungs) {
  constexpr float kDecay = 0.85F;
  constexpr float kMostUnseen = 0.3F;  // Many heads have no such rows, so the estimate stays near what was seen.
  float unseen = 0;
  for (int cut = kExactLevel - 1; cut > 1; --cut) {
    unseen = fmaxf(unseen, rungs[cut + 1].jump) * kDecay;
    rungs[cut].sum += fminf(unseen, kMostUnseen * rungs[cut].sum);
    rungs[cut].cautious += unseen;
  }
}

// Summaries cost as much as 1/32 of the tiles. So below the first density little is saved by keeping fewer, and above
// the second nothing is saved at all.
constexpr float kLowestDensity = 1.F / 128;
constexpr float kHighestDensity = 0.94F;

// The cut that keeps `density` of the pairs that are neither hidden nor exact.
KEEL_HOST_DEVICE float cut_for_density(const std::uint32_t* histogram, float density) {
  std::uint32_t pairs = 0;
  for (int level = 1; level < kExactLevel; ++level) pairs += histogram[level];
  float dropped = (1 - density) * static_cast<float>(pairs);
  if (dropped == 0) return 1;
  const auto count = [&](int i) { return static_cast<float>(histogram[1 + i]); };
  const int passed = find_passing(kExactLevel - 1, dropped, count);
  return static_cast<float>(1 + passed) + (dropped < count(passed) ? dropped / count(passed) : 1);
}

// The highest cut below which the error stays within the tolerance. NaN keeps everything.
KEEL_HOST_DEVICE float cut_for_tolerance(const Rung* rungs, float tolerance) {
  const float allowed = tolerance * tolerance * rungs[0].sum;
  int level = kExactLevel;
  for (int cut = kExactLevel; cut > 1; --cut) level = rungs[cut].cautious <= allowed ? level : cut - 1;
  if (level == kExactLevel) return kExactLevel;
  // A level that makes the error jump holds a few pairs that matter much, and a scatter might drop just those.
  const float below = rungs[level].cautious, above = rungs[level + 1].cautious;
  return static_cast<float>(level) + (above < 1.5F * below ? (allowed - below) / (above - below) : 0);
}

// The square of a head's relative error at `cut`.
KEEL_HOST_DEVICE float squared_error_at(const Rung* rungs, float cut) {
  const int level = static_cast<int>(cut);
  const float part = cut - static_cast<float>(level);
  const float squared = (level > 1 ? (1 - part) * rungs[level].sum : 0) + (part > 0 ? part * rungs[level + 1].sum : 0);
  return squared == 0 ? 0 : squared / rungs[0].sum;
}

// The outcome that the first pilot gives a head, without the term or with it.
KEEL_HOST_DEVICE Outcome judge_ladder(const Params& p, Rung* rungs, const std::uint32_t* histogram, int term) {
  add_unseen_jumps(rungs);
  float cut = cut_for_density(histogram, p.sparse.density > 0 ? p.sparse.density : kLowestDensity);
  if (p.sparse.tolerance > 0) {
    cut = fminf(cut, cut_for_tolerance(rungs, p.sparse.tolerance));
    if (cut < cut_for_density(histogram, kHighestDensity)) cut = 1;
  }
  std::uint32_t load = 0;
  for (int level = 1; level < kLevels; ++level) load += level > static_cast<int>(cut) ? histogram[level] : 0;
  return {cut, sqrtf(squared_error_at(rungs, cut)), 0, load, term};
}

// The term must keep fewer tiles, or as many with less error. It never does if it is NaN.
KEEL_HOST_DEVICE Outcome better_of(const Outcome& without, const Outcome& with) {
  return with.cut > without.cut || (with.cut == without.cut && with.error < without.error) ? with : without;
}

// Takes a later round's pilot into the head's estimate.
KEEL_HOST_DEVICE void refine_error(const Params& p, const Rung (*rungs)[kLevels], Outcome& outcome) {
  const auto earlier = static_cast<float>(p.sparse.round);
  const float squared = squared_error_at(rungs[outcome.term], outcome.cut);
  outcome.error = sqrtf((earlier * outcome.error * outcome.error + squared) / (earlier + 1));
}

}  // namespace keel::sparse
