// A packed tile's header and key terms, as the lanes that attend to it read them.
#pragma once

#include "kernels/layout.h"
#include "kernels/row.cuh"

namespace keel {

// Dot products are summed on top of the bits of this float. They stay under 2^22, so the result is the float
// `kOrigin + dot` with no conversion, and it still orders as an integer.
constexpr float kOrigin = 12582912.F;
constexpr int kOriginBits = 0x4B400000;

// A tile in shared memory, as a quad's two rows see it.
struct Tile {
  TileHeader header;
  const std::byte* terms;
  float unit[2];           // From a dot product to a logit in log2 units.
  float origin = kOrigin;  // The score of a dot product of zero.

  KEEL_DEVICE Tile(Format format, const std::byte* stage, const float (&query_scale)[2])
      : header(*reinterpret_cast<const TileHeader*>(stage + format.header_offset())),
        terms(stage + format.terms_offset()),
        unit{query_scale[0] * header.key_scale, query_scale[1] * header.key_scale} {}

  KEEL_DEVICE bool has(std::uint32_t flags) const { return (header.flags & flags) != 0; }
  // The fractions of this lane's keys.
  KEEL_DEVICE const uint4* fractions(int keys) const {
    const int offset =
        has(kFractions) ? kExcessGainTerm * keys * 2 + quad_lane() * (keys / 4) : -Format::kUnitFractionBytes;
    return reinterpret_cast<const uint4*>(terms + offset);
  }
  KEEL_DEVICE float logit(float score, int row) const { return fmaf(score - origin, unit[row], header.bias); }
  // The same tile, for scores that have taken their keys' scales if `scaled`.
  KEEL_DEVICE Tile after_scales(bool scaled) const {
    Tile tile = *this;
    if (scaled) tile.origin = reinterpret_cast<const TileHeader*>(terms - Format::kHeaderBytes)->scaled_origin;
    return tile;
  }
};

// One array of a tile's key terms, as this lane's scores need it.
class Terms {
 public:
  KEEL_DEVICE Terms(const std::byte* terms, KeyTerm which, int keys)
      : runs_(reinterpret_cast<const uint4*>(terms + which * keys * 2) + quad_lane()) {}

  // For this lane's two keys in a band of 8.
  KEEL_DEVICE std::uint32_t word(int band) const {
    const uint4 run = runs_[band / 4 * 4];
    const std::uint32_t words[4] = {run.x, run.y, run.z, run.w};
    return words[band % 4];
  }
  KEEL_DEVICE float2 pair(int band) const { return widen(word(band)); }
  KEEL_DEVICE static float2 widen(std::uint32_t word) {
    return {ptx::widen_float16(word), ptx::widen_float16(word >> 16U)};
  }

 private:
  const uint4* runs_;
};

}  // namespace keel
