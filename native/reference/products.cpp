#include "reference/products.h"

namespace keel::reference {
namespace {

void widen(std::vector<float>& out, const std::byte* halves, std::ptrdiff_t count) {
  out.resize(count);
  for (std::ptrdiff_t i = 0; i < count; ++i) out[i] = load(halves + 2 * i, DType::kFloat16);
}

}  // namespace

void Tile::unpack(const Params& p, std::int64_t head, std::int64_t index) {
  format = format_of(p);
  const std::byte* tile = format.tile(p, head, index);
  std::memcpy(&header, tile + format.header_offset(), sizeof header);
  const auto* codes = reinterpret_cast<const std::int8_t*>(tile);
  const std::ptrdiff_t size = format.values_offset();
  keys.assign(codes, codes + size);
  if (format.precise) {
    widen(values, tile + size, size);
  } else {
    values.assign(codes + size, codes + 2 * size);
  }
  widen(terms, tile + format.terms_offset(), std::ptrdiff_t{kKeyTerms} * format.keys());
}

Weighed Tile::weigh(const Logits& logits, int first, int end) const {
  float top = kLowestLogit;
  float mass = 0;
  for (int key = first; key < end; ++key) {
    if (std::isnan(logits[key]) || logits[key] == kInfinity) mass = kNaN;
    top = std::fmax(top, logits[key]);
  }
  Row products{};
  const int dim = format.dim;
  for (int key = first; key < end; ++key) {
    const float exact = std::exp2(logits[key] - top + kLog2LargestWeight);
    const float weight = format.precise ? as_float16(exact) : rounded(exact);
    mass += weight + ((header.flags & kFractions) != 0 ? weight : exact) * term(kExcessGainTerm, key);
    if (weight == 0) continue;
    const float* value = values.data() + std::ptrdiff_t{key} * dim;
    for (int c = 0; c < dim; ++c) products[c] += weight * value[c];
  }
  return {top + header.bias, mass, products};
}

QuantisedQuery::QuantisedQuery(const Params& p, const Work& work, std::int64_t position) {
  const float* statistics = format_of(p).statistics(p, work.local_head);
  Row row = load_row(p.q.row(work.batch, work.head, work.row(position)), p.q, p.shape.dim);
  const std::span<float> used(row.data(), p.padded_dim);
  for (int c = 0; c < p.padded_dim; ++c) {
    centring_ += row[c] * statistics[kKeyMean * p.padded_dim + c];
    row[c] = (row[c] * p.query_gain - statistics[kQueryCentre * p.padded_dim + c]) *
             statistics[kQueryFactor * p.padded_dim + c];
  }
  centring_ *= p.scale * p.query_gain;
  rotate(used);
  const float size = peak(used);
  if (!is_finite(size)) return;
  const float factor = std::copysign(factor_for(size, kLargestCode), p.scale);
  scale_ = scale_of_query(size, p.scale, p.padded_dim);
  for (int c = 0; c < p.padded_dim; ++c) codes_[c] = static_cast<std::int16_t>(rounded(row[c] * factor));
}

float QuantisedQuery::logit(const Tile& tile, int key) const {
  const int dim = tile.format.dim;
  const std::int16_t* codes = tile.keys.data() + std::ptrdiff_t{key} * dim;
  int dot = 0;
  for (int c = 0; c < dim; ++c) dot += codes_[c] * codes[c];
  return static_cast<float>(dot) * tile.term(kScaleTerm, key) * (scale_ * tile.header.key_scale) +
         tile.term(kBiasTerm, key);
}

Logits QuantisedQuery::logits(const Tile& tile) const {
  Logits all{};
  for (int key = 0; key < tile.format.keys(); ++key) all[key] = logit(tile, key);
  return all;
}

}  // namespace keel::reference
