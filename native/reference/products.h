// A quantised query's two products with a packed tile.
#pragma once

#include <vector>

#include "reference/rows.h"

namespace keel::reference {

using Logits = std::array<float, 128>;  // In log2 units, relative to the bias in their tile's header.

// Some keys' weights, rounded against the largest of them, and their product with the codes of V.
struct Weighed {
  float top;  // The logit of that largest one.
  float mass;
  Row products;
};

// A tile, unpacked into types that the CPU multiplies quickly.
struct Tile {
  Format format{};
  TileHeader header{};
  std::vector<std::int16_t> keys;
  std::vector<float> values;
  std::vector<float> terms;

  void unpack(const Params& p, std::int64_t head, std::int64_t index);
  float term(KeyTerm which, int key) const { return terms[which * format.keys() + key]; }
  // Of the keys in [first, end).
  Weighed weigh(const Logits& logits, int first, int end) const;
};

class QuantisedQuery {
 public:
  QuantisedQuery(const Params& p, const Work& work, std::int64_t position);

  // What subtracting the mean key took from all of the row's logits, in natural units.
  float centring() const { return centring_; }
  float logit(const Tile& tile, int key) const;
  Logits logits(const Tile& tile) const;

 private:
  std::array<std::int16_t, 256> codes_{};
  float scale_ = kNaN;
  float centring_ = 0;
};

}  // namespace keel::reference
