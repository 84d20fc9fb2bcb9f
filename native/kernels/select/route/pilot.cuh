// Attends from the pilot's rows to every tile, in full and through its summaries, and keeps each result apart.
#pragma once

#include "kernels/attend/weights.cuh"
#include "kernels/select/route/sweep.cuh"

namespace keel::sparse {

// A block takes kRoutingRows of a head's pilot, against kPilotTiles tiles of keys, the term or one tile of summaries.
template <int kDim>
class Piloting {
  // Products are read as subnormal floats, as in Softmax. kLift * kDrop is 2^149.
  static constexpr float kLift = 0x1p100F;
  static constexpr float kDrop = 0x1p49F;

 public:
  KEEL_DEVICE static void run(const Params& p) {
    const std::uint32_t parts = p.sparse.pilot_size / kRoutingRows;
    // The blocks of summaries come last, since they are the shortest.
    const std::uint32_t head = blockIdx.x / parts % p.group_heads;
    const int job = static_cast<int>(blockIdx.x / parts / p.group_heads);
    const int added = p.tiles + job - ceil_div(p.tiles, kPilotTiles);  // The tile, if it is past those of keys.
    Work work = Work::of_head(p, head, p.sparse.pilot_rows + first_pilot(p, head));
    work.first_row = std::int64_t{blockIdx.x % parts} * kRoutingRows;
    Sweep<kDim> sweep(p, work, added >= p.tiles ? added : job * kPilotTiles);
    Piloting pilot(p, work, head, added >= p.tiles);

    if (added >= p.tiles) {
      sweep.step(added, -1, [&](Scores<kTileKeys>& scores, const Tile& tile, std::uint32_t address) {
        scores.to_logits(tile);
        if (added == term_tile(p)) return pilot.probe_term(scores, tile);
        pilot.probe_summaries(sweep, scores, tile, address, (added - first_summary_tile(p)) * 32);
      });
      return;
    }
    const int end = min((job + 1) * kPilotTiles, p.tiles);
#pragma unroll 1
    for (int index = job * kPilotTiles; index < end; ++index) {
      sweep.step(index, index + 1 < end ? index + 1 : -1,
                 [&](Scores<kTileKeys>& scores, const Tile& tile, std::uint32_t address) {
                   pilot.probe_tile(sweep, scores, tile, address, index);
                 });
    }
  }

 private:
  // A row's weights in one tile.
  struct Weighed {
    float top;
    float rounded;  // The sum of its bytes.
    float mass;     // The same, with what value gains took from them.
  };

  KEEL_DEVICE Piloting(const Params& p, const Work& work, std::uint32_t head, bool summarised)
      : p_(p), probes_(p, head, QueryRows::position(work, 0), summarised) {
    const float* weights = Format{kDim, false}.statistics(p, work.local_head) + kValueWeight * kDim;
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const int row = QueryRows::position(work, r);
      signs_[r] = {};
      signs_[r].apply(weights, [](float, float weight) { return weight * kLift; });
      KEEL_UNROLLED for (int i = 0; i < Row<kDim>::kSize; ++i) {
        signs_[r].x[i] *= sketch_sign(p, row, quad_lane(), i);
        offsets_[r][i % 2] += signs_[r].x[i] * (kUnitFraction / kLift);
      }
    }
  }

  KEEL_DEVICE int in_row(int r, int index) const { return r * 8 * probes_in_row(p_) + index; }

  template <int kSteps>
  KEEL_DEVICE void record(const Sweep<kDim>& sweep, const std::uint32_t (&codes)[kSteps][4], int first_step,
                          const Weighed (&rows)[2], const Tile& tile, std::uint32_t address, int index) const {
    float sums[4] = {};
    sweep.products.multiply_values(
        codes, address, p_,
        [&](int band, const int(&product)[4]) {
          KEEL_UNROLLED for (int i = 0; i < 4; ++i) {
            sums[i] = fmaf(__int_as_float(product[i]), signs_[i / 2].x[2 * band + i % 2], sums[i]);
          }
        },
        first_step);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float factor = rows[r].mass > 0 ? __fdividef(tile.header.value_scale, rows[r].mass) : 0;
      const auto mean = [&](int i) { return (sums[2 * r + i] * kDrop - rows[r].rounded * offsets_[r][i]) * factor; };
      probes_.sketch(in_row(r, index)).pairs[quad_lane()] = ptx::pack_bfloat16(mean(0), mean(1));
      if (quad_lane() == 0)
        probes_.log_mass(in_row(r, index)) = Probe::log_mass_of(rows[r].top + __log2f(rows[r].mass), rows[r].mass);
    }
  }

  KEEL_DEVICE void probe_tile(const Sweep<kDim>& sweep, Scores<kTileKeys>& scores, const Tile& tile,
                              std::uint32_t address, int index) const {
    const Exponents exponents = tile.has(kKeyBiases | kKeyScales)
                                    ? scores.exponents_by_logits(tile)
                                    : scores.plain_exponents({scores.own_largest(0), scores.own_largest(1)}, tile);
    float gained[2] = {};
    const auto probe = [&](auto weights) {
      weights.round();
      Weighed rows[2];
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        const float rounded = quad_sum(static_cast<float>(weights.rounded[r]));
        const float unrounded = KEEL_TURING ? gained[r] : weights.unrounded[r];
        rows[r] = {exponents.top[r], rounded, rounded + (tile.has(kValueGains) ? quad_sum(unrounded) : 0)};
      }
      record(sweep, weights.codes, 0, rows, tile, address, index);
    };
    if (tile.has(kValueGains)) {
      Weights<kTileKeys, Counting::kGains> weights(scores, exponents, tile);
      weights.keep_apart();
      if constexpr (!KEEL_TURING) return probe(weights);
      weights.round();  // There a second copy of `probe` would spill, so gains are counted in a pass of their own.
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) gained[r] = weights.unrounded[r];
    }
    probe(Weights<kTileKeys, Counting::kPlain>(scores, exponents, tile));
  }

  KEEL_DEVICE void probe_term(const Scores<kTileKeys>& logits, const Tile& tile) const {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      float sums[2] = {};
      KEEL_UNROLLED for (int i = 0; i < Row<kDim>::kSize; ++i) {
        sums[i % 2] = fmaf(logits.at(i / 2, 2 * r + i % 2) + tile.header.bias, signs_[r].x[i], sums[i % 2]);
      }
      probes_.sketch(in_row(r, p_.tiles)).pairs[quad_lane()] = ptx::pack_bfloat16(sums[0] / kLift, sums[1] / kLift);
    }
  }

  // A band holds the summaries of two tiles, each in two lanes. Their weights are rounded against their own largest.
  KEEL_DEVICE void probe_summaries(const Sweep<kDim>& sweep, const Scores<kTileKeys>& logits, const Tile& tile,
                                   std::uint32_t address, int first_tile) const {
    const Terms excess(tile.terms, kExcessGainTerm, kTileKeys);
    const auto partner = [](float x) { return __shfl_xor_sync(ptx::kWholeWarp, x, 1); };
    KEEL_UNROLLED for (int band = 0; band < kTileKeys / 8; ++band) {
      const float2 gain = excess.pair(band);
      std::uint32_t words[2];
      Weighed own[2];
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        const float a = logits.at(band, 2 * r), b = logits.at(band, 2 * r + 1);
        float top = ptx::max_or_nan(ptx::max_or_nan(a, b), kLowestLogit);
        top = ptx::max_or_nan(top, partner(top));
        const float w[2] = {ptx::exp2(a - top + kLog2LargestWeight), ptx::exp2(b - top + kLog2LargestWeight)};
        words[r] = ptx::pack_bytes<false>(w[0], 0, w[1], 0) << (band % 2 * 8U);
        const auto rounded = static_cast<float>(__dp4a(words[r], 0x01010101U, 0U));
        const float mass = rounded + w[0] * gain.x + w[1] * gain.y;
        own[r] = {top + tile.header.bias, rounded + partner(rounded), mass + partner(mass)};
      }
#pragma unroll 1
      for (int half = 0; half < min(2, p_.tiles - first_tile - 2 * band); ++half) {
        const auto from = [&](float x) { return __shfl_sync(ptx::kWholeWarp, x, 2 * half, 4); };
        std::uint32_t codes[1][4] = {};
        Weighed rows[2];
        KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
          codes[0][band % 4 / 2 * 2 + r] = quad_lane() / 2 == half ? words[r] : 0;
          rows[r] = {from(own[r].top), from(own[r].rounded), from(own[r].mass)};
        }
        record(sweep, codes, band / 4, rows, tile, address, first_tile + 2 * band + half);
      }
    }
  }

  const Params& p_;
  Probes probes_;             // Of the quad's first row.
  Row<kDim> signs_[2];        // Each channel's factor in a row's sketch.
  float offsets_[2][2] = {};  // What V's offset adds to the sketch, for each unit of weight.
};

}  // namespace keel::sparse
