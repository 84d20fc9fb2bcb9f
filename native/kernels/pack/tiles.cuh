// Turns one tile of K and V into the form that the attention kernels read. See Format.
#pragma once

#include <type_traits>

#include "kernels/layout.h"
#include "kernels/ptx/launch.cuh"
#include "kernels/row.cuh"

namespace keel::quantise {

// A dense call packs its keys in their own order, and takes nothing more from them. See sparse::Summariser.
struct InOrder {
  KEEL_DEVICE InOrder(const Params& /*p*/, std::uint32_t /*slot*/, std::uint32_t /*tile*/) {}
  KEEL_DEVICE static std::int64_t row(std::int64_t position) { return position; }
  KEEL_DEVICE static void see_keys(auto& /*centred*/, const float (&/*biases*/)[2]) {}
  KEEL_DEVICE static void see_values(auto& /*scaled*/) {}
  KEEL_DEVICE static void finish() {}
};

// A block takes a tile, a warp 16 keys, a quad two.
template <int kDim, bool kPrecise, class Order = InOrder>
class TilePacker {
  static constexpr Format kFormat{kDim, kPrecise};
  static constexpr int kKeys = kFormat.keys();
  static constexpr bool kDense = std::is_same_v<Order, InOrder>;

 public:
  // Slots vary fastest, because in the usual layout neighbouring heads are neighbours in memory.
  KEEL_DEVICE explicit TilePacker(const Params& p)
      : p_(p),
        slot_(p, blockIdx.x % p.slots),
        first_key_(std::int64_t{blockIdx.x / p.slots} * kKeys),
        statistics_(Format{kDim, kPrecise}.statistics(p, blockIdx.x % p.slots)),
        tile_(Format{kDim, kPrecise}.tile(p, blockIdx.x % p.slots, blockIdx.x / p.slots)),
        order_(p, blockIdx.x % p.slots, blockIdx.x / p.slots) {}

  KEEL_DEVICE void pack() {
    __shared__ float key_peaks[kKeys], value_peaks[kKeys], biases[kKeys], logits[kKeys];
    __shared__ Factors factors;
    const std::byte* keys[2];
    const std::byte* values[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const std::int64_t row = order_.row(first_key_ + key(r));
      bias_[r] = key_bias(p_, slot_.batch, slot_.kv_head, row);
      const bool visible = bias_[r] != -kInfinity;  // Hidden keys are never read, so they cannot spoil a scale.
      keys[r] = visible ? slot_.row(p_, p_.k, row) : nullptr;
      values[r] = visible ? slot_.row(p_, p_.v, row) : nullptr;
      if (visible) Row<kDim>::prefetch(keys[r], p_.k, static_cast<int>(p_.shape.dim));
    }
    if (kDense && p_.causal && __syncthreads_or(steep(bias_[0]) || steep(bias_[1])) != 0) {
      KEEL_UNROLLED for (float& bias : bias_) bias = bias == -kInfinity ? bias : 0;
    }
    stage_factors(factors);
    TileHeader header{};
    float key_scale[2];
    float gain[2];
    pack_keys(keys, values, factors, key_peaks, logits, header, key_scale);
    if (!kPrecise && folds_biases(p_)) fold_biases(biases, header);
    pack_values(values, factors, value_peaks, logits, header, gain);
    write_terms(biases, header, key_scale, gain);
    order_.finish();
    if (p_.beside_attention && blockIdx.x + 1 == gridDim.x) ptx::await_previous_launch();
  }

 private:
  struct alignas(16) Factors {
    float key_mean[kDim];
    float query_mean[kDim];  // Times the softmax's scale, for logits in log2 units.
    float key[kDim];
    float value[kDim];
    float query_size;
  };

  KEEL_DEVICE static int key(int r) { return warp_index() * 16 + quad_index() + 8 * r; }

  // Shares the rows' peaks through `peaks`, and sums them up. A row that is not finite becomes zeros with a NaN bias,
  // which reaches exactly the queries that see it.
  KEEL_DEVICE Spread survey(Row<kDim> (&rows)[2], float (&own)[2], float* peaks) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      own[r] = rows[r].peak();
      if (!is_finite(own[r])) [[unlikely]] {
        KEEL_UNROLLED for (float& x : rows[r].x) x = 0;
        own[r] = 0;
        bias_[r] = kNaN;
      }
      if (quad_lane() == 0) peaks[key(r)] = bias_[r] > -kInfinity ? own[r] : -1;
    }
    __syncthreads();
    std::uint32_t smallest = ~0U, largest = 0, levels = 0, count = 0;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) {
      const float peak = peaks[i + lane_index()];
      if (peak < 0) continue;
      smallest = min(smallest, __float_as_uint(peak));
      largest = max(largest, __float_as_uint(peak));
      levels += Spread::level(peak);
      count += peak > 0 ? 1 : 0;
    }
    return {__uint_as_float(reduce_min(smallest)), Spread::mean_of_levels(reduce_add(levels), reduce_add(count)),
            __uint_as_float(reduce_max(largest))};
  }

  KEEL_DEVICE void stage_factors(Factors& factors) {
    if (!p_.beside_attention) ptx::await_previous_launch();
    ptx::release_next_launch();
#pragma unroll 1
    for (int c = static_cast<int>(threadIdx.x); c < kDim; c += kFormat.pack_threads()) {
      factors.key_mean[c] = statistics_[kKeyMean * kDim + c];
      factors.key[c] = statistics_[kKeyFactor * kDim + c] * statistics_[kQueryRoot * kDim + c];
      factors.value[c] = statistics_[kValueFactor * kDim + c];
      if constexpr (kDense) {
        factors.query_mean[c] = statistics_[kQueryMean * kDim + c] * (p_.scale * kLog2E);
        centred_ |= statistics_[kQueryCentre * kDim + c] != 0;
        if (c == 0) factors.query_size = statistics_[kQuerySize * kDim];
      }
    }
  }

  KEEL_DEVICE void pack_keys(const std::byte* const (&sources)[2], const std::byte* const (&values)[2],
                             const Factors& factors, float* peaks, float* logits, TileHeader& header,
                             float (&scale)[2]) {
    Row<kDim> rows[2];
    Row<kDim>::load(rows, sources, p_.k, static_cast<int>(p_.shape.dim));
    // Any sooner, the values would hold up the keys.
    KEEL_UNROLLED for (const std::byte* row : values) {
      if (row) Row<kDim>::prefetch(row, p_.v, static_cast<int>(p_.shape.dim));
    }
    centred_ = __syncthreads_or(centred_) != 0;
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].subtract(factors.key_mean);
    KEEL_UNROLLED for (int r = 0; kDense && r < 2; ++r) {
      const float dot = rows[r].dot(factors.query_mean);
      if (quad_lane() == 0) logits[key(r)] = bias_[r] + dot;
      if (centred_ && sources[r]) bias_[r] += dot;
    }
    order_.see_keys(rows, bias_);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].multiply(factors.key);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].rotate();
    float own[2];
    const Spread spread = survey(rows, own, peaks);
    const bool loud = kDense && !p_.packs_summaries && spread.loud_keys(p_, factors.query_size);
    if (kPrecise || loud || spread.uneven_keys(p_.packs_summaries)) header.flags |= kKeyScales;
    header.key_scale = spread.largest / kLargestCode;
    header.scaled_origin = scaled_origin(spread.smallest, spread.largest);

    auto* words = reinterpret_cast<std::uint32_t*>(tile_ + warp_index() * 16 * kDim) + lane_index();
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      scale[r] =
          header.flags != 0 ? ptx::widen_float16(ptx::pack_float16(relative_scale(own[r], spread.largest), 0)) : 1;
      const float factor = sources[r] ? factor_for(scale[r] * spread.largest, kLargestCode) : 0;
      KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) words[r * 2 * kDim + i * 32] = rows[r].codes(i, factor);
    }
  }

  // Shares the keys' biases through `biases`, and gives the lowest (NaN if one is) and the highest.
  KEEL_DEVICE float2 bias_range(float* biases) const {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      if (quad_lane() == 0) biases[key(r)] = bias_[r];
    }
    if (__syncthreads_or(bias_[0] != 0 || bias_[1] != 0) == 0) return {0, 0};
    float depth = -kInfinity, top = -kInfinity;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) {
      depth = ptx::max_or_nan(depth, -biases[i + lane_index()]);
      top = fmaxf(top, biases[i + lane_index()]);
    }
    KEEL_UNROLLED for (int span = 1; span < 32; span *= 2) {
      depth = ptx::max_or_nan(depth, __shfl_xor_sync(ptx::kWholeWarp, depth, span));
      top = fmaxf(top, __shfl_xor_sync(ptx::kWholeWarp, top, span));
    }
    return {-depth, top};
  }

  KEEL_DEVICE void fold_biases(float* biases, TileHeader& header) {
    const auto [lowest, top] = bias_range(biases);
    if (!gentle(lowest, top)) return;
    header.flags |= kFractions;
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      kept_[r] = fraction_for(bias_[r] - top);
      bias_[r] = top;
    }
  }

  // From the mean query's logits and the values' peaks. Also gives the weights of this quad's keys.
  KEEL_DEVICE static Focus focus_of(const float* logits, const float* peaks, float (&own)[2]) {
    const auto logit = [&](int index) { return peaks[index] < 0 ? -kInfinity : logits[index]; };
    float top = kLowestLogit;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) top = fmaxf(top, logit(i + lane_index()));
    // Integers are reduced in one instruction, and floats in five shuffles. These order as the floats do.
    const auto ordered = [](int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };
    top = __int_as_float(ordered(reduce_max(ordered(__float_as_int(top)))));
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) own[r] = ptx::exp2(logit(key(r)) - top);
    Focus part;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) {
      part.add(ptx::exp2(logit(i + lane_index()) - top), peaks[i + lane_index()]);
    }
    const auto sum = [](float x) { return static_cast<float>(reduce_add(__float2int_rn(x * 0x1p23F))) * 0x1p-23F; };
    return {sum(part.total), sum(part.faint), __int_as_float(reduce_max(__float_as_int(part.loudest)))};
  }

  KEEL_DEVICE void pack_values(const std::byte* const (&sources)[2], const Factors& factors, float* peaks,
                               const float* logits, TileHeader& header, float (&gain)[2]) {
    Row<kDim> rows[2];
    Row<kDim>::load(rows, sources, p_.v, static_cast<int>(p_.shape.dim));
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].multiply(factors.value);
    order_.see_values(rows);
    float own[2];
    const Spread spread = survey(rows, own, peaks);
    float weight[2] = {};
    const Focus focus = kDense && !kPrecise && !p_.packs_summaries ? focus_of(logits, peaks, weight) : Focus{};
    const float headroom = focus.headroom(spread);
    const bool uneven = !kPrecise && (spread.uneven_values(p_.packs_summaries) || focus.has_sink(spread));
    if (uneven) header.flags = (header.flags | kValueGains) & ~std::uint32_t{kFractions};
    const float largest_code = kPrecise ? 1 : value_code((header.flags & kFractions) != 0);
    header.value_scale = spread.largest * headroom / largest_code;
    float factor[2];
    float offset[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      gain[r] = uneven ? value_gain(spread, own[r], headroom, weight[r]) : 1;
      factor[r] = factor_for(spread.largest * headroom / gain[r], largest_code) * kept_[r];
      offset[r] = uneven ? kUnitFraction : kUnitFraction * kept_[r];
    }

    // The warp's 16 keys are one core matrix of each band of channels, or two when they are 16-bit.
    auto* words = reinterpret_cast<std::uint32_t*>(tile_ + kFormat.values_offset()) + lane_index();
    KEEL_UNROLLED for (int band = 0; band < kDim / 8; ++band) {
      const float* a = rows[0].x + 2 * band;
      const float* b = rows[1].x + 2 * band;
      if constexpr (kPrecise) {
        words[band * 4 * kKeys + warp_index() * 64] =
            ptx::transpose(ptx::pack_float16(a[0] * factor[0], a[1] * factor[0]));
        words[band * 4 * kKeys + warp_index() * 64 + 32] =
            ptx::transpose(ptx::pack_float16(b[0] * factor[1], b[1] * factor[1]));
      } else {
        const auto code = [&](const float* pair, int r, int i) { return fmaf(pair[i], factor[r], offset[r]); };
        words[band * 2 * kKeys + warp_index() * 32] =
            ptx::transpose(ptx::pack_bytes<false>(code(a, 0, 0), code(b, 1, 0), code(a, 0, 1), code(b, 1, 1)));
      }
    }
  }

  KEEL_DEVICE void write_terms(float* biases, TileHeader& header, const float (&key_scale)[2], const float (&gain)[2]) {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) bias_[r] -= __log2f(gain[r]);
    const auto [lowest, top] = bias_range(biases);
    header.bias = top == -kInfinity ? 0 : top;
    if (lowest != header.bias) header.flags |= kKeyBiases;
    if (threadIdx.x == 0) *reinterpret_cast<TileHeader*>(tile_ + kFormat.header_offset()) = header;
    std::byte* unit_fractions = tile_ + kFormat.terms_offset() - Format::kUnitFractionBytes;
    if (threadIdx.x < Format::kUnitFractionBytes)
      unit_fractions[threadIdx.x] = static_cast<std::byte>(static_cast<int>(kUnitFraction));

    const int which = quad_lane();
    std::byte* terms = tile_ + kFormat.terms_offset() + which * kKeys * 2;
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float term =
          which == kScaleTerm ? key_scale[r] : (which == kBiasTerm ? bias_[r] - header.bias : gain[r] * kept_[r] - 1);
      if (which == kExcessGainTerm && (header.flags & kFractions) != 0) {
        terms[fraction_offset(key(r), kKeys)] = static_cast<std::byte>(static_cast<int>(kUnitFraction * kept_[r]));
      } else if (which < kKeyTerms) {
        Element<DType::kFloat16>::store(terms + term_index(key(r)) * 2, term);
      }
    }
  }

  const Params& p_;
  Slot slot_;
  std::int64_t first_key_;
  const float* statistics_;
  std::byte* tile_;
  Order order_;
  bool centred_ = false;  // The queries are, so their mean's logits go into the biases.
  float bias_[2];
  float kept_[2] = {1, 1};  // The fraction of a key's weight that is folded into its value.
};

}  // namespace keel::quantise
