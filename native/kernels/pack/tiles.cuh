// Turns one tile of K and V into the form that the attention kernels read. See Format.
#pragma once

#include <type_traits>

#include "kernels/layout.h"
#include "kernels/ptx/launch.cuh"
#include "kernels/row.cuh"

namespace keel::pack {

// A dense call packs its keys in their own order, and takes nothing more from them. See sparse::Summariser.
struct InOrder {
  static constexpr int kStaged = kValueFactor + 1;  // The statistics that go to shared memory.

  KEEL_DEVICE InOrder(const Params& /*p*/, std::uint32_t /*head*/, std::uint32_t /*tile*/) {}
  KEEL_DEVICE static std::uint32_t row(std::uint32_t position) { return position; }
  KEEL_DEVICE static void see_keys(auto& /*balanced*/, auto& /*dots*/, auto& /*biases*/) {}
  KEEL_DEVICE static void see_values(auto& /*scaled*/, auto& /*statistics*/) {}
  KEEL_DEVICE static void finish(std::uint32_t /*head*/, std::uint32_t /*tile*/, auto& /*statistics*/) {}
};

// A block takes a tile, a warp 16 keys, a quad two.
template <int kDim, bool kPrecise, class Order = InOrder, bool kShort = false>
class TilePacker {
  static constexpr Format kFormat{kDim, kPrecise, kShort};
  static constexpr int kKeys = kFormat.keys();
  // A call with another order is never causal and has only a key mask. Knowing that saves it registers.
  static constexpr bool kInOrder = std::is_same_v<Order, InOrder>;

 public:
  // Heads vary fastest, because in the usual layout neighbouring heads are neighbours in memory.
  KEEL_DEVICE explicit TilePacker(const Params& p)
      : p_(p),
        head_(p, blockIdx.x % p.group_heads),
        first_key_(blockIdx.x / p.group_heads * kKeys),
        statistics_(Format{kDim, kPrecise}.statistics(p, blockIdx.x % p.group_heads)),
        tile_(Format{kDim, kPrecise, kShort}.tile(p, blockIdx.x % p.group_heads, blockIdx.x / p.group_heads)),
        order_(p, blockIdx.x % p.group_heads, blockIdx.x / p.group_heads) {}

  KEEL_DEVICE void pack() {
    __shared__ float key_peaks[kKeys], value_peaks[kKeys], biases[kKeys], logits[kKeys];
    __shared__ Factors factors;
    const std::byte* keys[2];
    const std::byte* values[2];
    const std::uint32_t rows[2] = {order_.row(first_key_ + key(0)), order_.row(first_key_ + key(1))};
    const std::byte* const first_key = head_.row(p_, p_.k, 0);
    const std::byte* const first_value = head_.row(p_, p_.v, 0);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      bias_[r] = key_bias(p_, head_, rows[r]);
      const bool visible = bias_[r] != -kInfinity;  // Hidden keys are never read, so they cannot spoil a scale.
      keys[r] = visible ? first_key + rows[r] * p_.k.row_stride : nullptr;
      values[r] = visible && has_values(p_, static_cast<int>(first_key_ / kKeys))
                      ? first_value + rows[r] * p_.v.row_stride
                      : nullptr;
      if (visible) Row<kDim>::prefetch(keys[r], p_.k, static_cast<int>(p_.shape.dim));
    }
    if (kInOrder && p_.causal && __syncthreads_or(steep(bias_[0]) || steep(bias_[1])) != 0) {
      KEEL_UNROLLED for (float& bias : bias_) bias = bias == -kInfinity ? bias : 0;
    }
    stage_factors(factors);
    TileHeader header{};
    float key_scale[2];
    float gain[2];
    pack_keys(keys, values, factors, key_peaks, logits, header, key_scale);
    if (kInOrder && !kPrecise && p_.folds_biases) fold_biases(biases, header);
    pack_values(values, factors, value_peaks, logits, header, gain);
    write_terms(biases, header, key_scale, gain);
    const std::uint32_t block = ptx::block_index_again();
    order_.finish(block % p_.group_heads, block / p_.group_heads, factors.staged);
    if (p_.beside_attention && blockIdx.x + 1 == gridDim.x) ptx::await_previous_launch();
  }

 private:
  struct alignas(16) Factors {
    float staged[Order::kStaged][kDim];
    float axes[2][kDim];  // For ErrorFeedback.
    float query_size;
    bool centred;  // The queries are, so their mean's logits go into the biases.
    bool feeds_back;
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
    constexpr int kThreads = kFormat.pack_threads(), kFours = Order::kStaged * kDim / 4;
    if (!p_.beside_attention) ptx::await_previous_launch();
    ptx::release_next_launch();
    const float number = statistics_[(kCentred + min(lane_index(), kAxisSize - kCentred)) * kDim];
    KEEL_UNROLLED for (int i = 0; i < kFours && threadIdx.x < kFours; i += kThreads) {
      reinterpret_cast<float4*>(factors.staged)[i + threadIdx.x] =
          reinterpret_cast<const float4*>(statistics_)[i + threadIdx.x];
    }
    if (warp_index() == kKeys / 16 - 1) stage_axes(factors, number);
  }

  // Q's axes, in the keys' rotated channels. Even quads take the principal axis, and odd ones the mean.
  KEEL_DEVICE void stage_axes(Factors& factors, float number) const {
    const auto from = [&](Statistic which) { return __shfl_sync(ptx::kWholeWarp, number, which - kCentred); };
    const float size = from(kQuerySize);
    const bool feeds_back = ErrorFeedback::pays(p_, size, from(kAxisSize));
    if (lane_index() == 0) {
      factors.centred = number != 0;
      factors.query_size = size;
      factors.feeds_back = feeds_back;
    }
    if (!feeds_back) return;
    const bool of_mean = quad_index() % 2 != 0;
    Row<kDim> axis = {};
    axis.apply(statistics_ + (of_mean ? kQueryMean : kQueryAxis) * kDim, [](float, float x) { return x; });
    if (of_mean) axis.subtract(statistics_ + kQueryCentre * kDim);
    axis.multiply(statistics_ + kQueryFactor * kDim);
    axis.rotate();
    float squares = 0;
    KEEL_UNROLLED for (const float x : axis.x) squares = fmaf(x, x, squares);
    const float gain = ErrorFeedback::gain(p_, warp_sum(squares) / (4 * kDim), size);
    if (quad_index() >= 2) return;
    KEEL_UNROLLED for (int i = 0; i < axis.kSize; ++i) factors.axes[quad_index()][axis.channel(i)] = axis.x[i] * gain;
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
    __syncthreads();
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].multiply_add(factors.staged[kKeyFactor],
                                                                   factors.staged[kKeyShift]);
    const float dots[2] = {rows[0].dot(factors.staged[kKeyLogit]), rows[1].dot(factors.staged[kKeyLogit])};
    order_.see_keys(rows, dots, bias_);
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      if (quad_lane() == 0) logits[key(r)] = bias_[r] + dots[r];
      if (factors.centred && sources[r]) bias_[r] += dots[r];
    }
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].rotate();
    float own[2];
    const Spread spread = survey(rows, own, peaks);
    if (kPrecise || spread.uneven_keys(p_, factors.query_size)) header.flags |= kKeyScales;
    header.key_scale = spread.largest / kLargestCode;
    header.scaled_origin = scaled_origin(spread.smallest, spread.largest);

    float factor[2];
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      const float relative = relative_scale(own[r], spread.largest);
      scale[r] = header.flags != 0 ? ptx::widen_float16(ptx::pack_float16(relative, 0)) : 1;
      factor[r] = sources[r] ? factor_for(scale[r] * spread.largest, kLargestCode) : 0;
      apart_[r] = kInOrder && factors.centred && spread.bias_apart(p_, own[r]);
    }
    auto* words = reinterpret_cast<std::uint32_t*>(tile_ + warp_index() * 16 * kDim) + lane_index();
    if (!factors.feeds_back) [[likely]] {
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        KEEL_UNROLLED for (int i = 0; i < kDim / 16; ++i) words[r * 2 * kDim + i * 32] = rows[r].codes(i, factor[r]);
      }
      return;
    }
    ErrorFeedback feedback[2];
#pragma unroll 1
    for (int first = Row<kDim>::channel(0); first < kDim; first += 32, words += 64) {
      KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
        KEEL_UNROLLED for (int i = 0; i < 8; ++i) rows[r].x[i] =
            feedback[r].round(rows[r].x[i] * factor[r], factors.axes[0][first + i], factors.axes[1][first + i]);
        KEEL_UNROLLED for (int i = 0; i < 2; ++i) words[r * 2 * kDim + i * 32] = rows[r].codes(i, 1);
        rows[r].shift();
      }
    }
  }

  // Shares the keys' biases through `biases`, and gives the lowest (NaN if one is) and the highest.
  KEEL_DEVICE float2 bias_range(float* biases) const {
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      if (quad_lane() == 0) biases[key(r)] = apart_[r] ? -kInfinity : bias_[r];
    }
    if (__syncthreads_or(bias_[0] != 0 || bias_[1] != 0) == 0) return {0, 0};
    float depth = -kInfinity, top = -kInfinity;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) {
      depth = ptx::max_or_nan(depth, -biases[i + lane_index()]);
      top = fmaxf(top, biases[i + lane_index()]);
    }
    return {-across_warp(depth, [](float a, float b) { return ptx::max_or_nan(a, b); }), warp_max(top)};
  }

  KEEL_DEVICE void fold_biases(float* biases, TileHeader& header) {
    const auto [lowest, top] = bias_range(biases);
    if (!foldable(lowest, top)) return;
    header.flags |= kFractions;
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) {
      kept_[r] = fraction_for(bias_[r] - top);
      bias_[r] = top;
    }
  }

  // From the mean query's logits and the values' peaks. Also gives the weights of this quad's keys.
  KEEL_DEVICE static SinkTest sink_test(const float* logits, const float* peaks, float (&own)[2]) {
    const auto logit = [&](int index) { return peaks[index] < 0 ? -kInfinity : logits[index]; };
    float top = kLowestLogit;
    KEEL_UNROLLED for (int i = 0; i < kKeys; i += 32) top = fmaxf(top, logit(i + lane_index()));
    // Integers are reduced in one instruction, and floats in five shuffles. These order as the floats do.
    const auto ordered = [](int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };
    top = __int_as_float(ordered(reduce_max(ordered(__float_as_int(top)))));
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) own[r] = ptx::exp2(logit(key(r)) - top);
    SinkTest part;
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
    KEEL_UNROLLED for (int r = 0; r < 2; ++r) rows[r].multiply(factors.staged[kValueFactor]);
    order_.see_values(rows, factors.staged);
    float own[2];
    const Spread spread = survey(rows, own, peaks);
    float weight[2] = {};
    const SinkTest sinks = !kPrecise && !p_.packs_summaries ? sink_test(logits, peaks, weight) : SinkTest{};
    const bool sink = sinks.has_sink(p_, spread);
    const float headroom = sink ? sinks.headroom(spread) : 1;
    const bool uneven = !kPrecise && (spread.uneven_values(p_.packs_summaries) || sink);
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
      const float term = which == kScaleTerm
                             ? key_scale[r]
                             : (which == kBiasTerm ? bias_term(bias_[r] - header.bias) : gain[r] * kept_[r] - 1);
      if (which == kExcessGainTerm && (header.flags & kFractions) != 0) {
        terms[fraction_offset(key(r), kKeys)] = static_cast<std::byte>(static_cast<int>(kUnitFraction * kept_[r]));
      } else if (which < kKeyTerms) {
        Element<DType::kFloat16>::store(terms + term_index(key(r)) * 2, term);
      }
    }
  }

  const Params& p_;
  Head head_;
  std::uint32_t first_key_;
  const float* statistics_;
  std::byte* tile_;
  Order order_;
  float bias_[2];
  bool apart_[2];           // See `Spread::bias_apart`.
  float kept_[2] = {1, 1};  // The fraction of a key's weight that is folded into its value.
};

}  // namespace keel::pack
