// Every attention kernel that Keel builds, and the resources that each takes.
#pragma once

#include <array>
#include <string_view>

#include "kernels/layout.h"

namespace keel {

enum class Family : std::uint8_t { kPortable, kHopper };

struct Variant {
  Family family;
  Format format;
  bool masked;          // Takes masks and causal calls too.
  int warps;            // That compute, on 16 rows each.
  int stages;           // Tiles in shared memory.
  bool bulk;            // Loads through TMA, which cards have from sm_90 on.
  bool sparse = false;  // Visits the tiles that routing chose, and summaries of the others.

  // Visits the tiles that a caller's block mask keeps.
  KEEL_HOST_DEVICE constexpr bool listed() const { return format.is_short; }

  // Two constant core matrices that Hopper's dot products start from.
  static constexpr int kSeedBytes = 256;

  KEEL_HOST_DEVICE constexpr int block_rows() const { return warps * 16; }
  KEEL_HOST_DEVICE constexpr int threads() const { return warps * 32; }
  // Hopper keeps Q, its scales, three terms for each channel and the seeds in shared memory, ahead of the ring of
  // tiles.
  KEEL_HOST_DEVICE constexpr int ring_offset() const {
    return family == Family::kHopper ? block_rows() * (format.dim + 4) + 12 * format.dim + kSeedBytes : 0;
  }
  KEEL_HOST_DEVICE constexpr int shared_bytes() const { return ring_offset() + stages * (format.tile_bytes() + 16); }
};

struct NamedVariant {
  std::string_view name;   // The kernel's symbol is "keel_" and this.
  std::string_view image;  // The stem of the .cu file that instantiates it.
  Variant variant;
};

// A call gets the first kernel here that fits it and the card, unless the user's tuning names another.
// clang-format off
inline constexpr auto kVariants = std::to_array<NamedVariant>({
    // name                      image            family              dim  precise masked warps stages bulk  sparse
    {"hopper_64",                "hopper_64",    {Family::kHopper,   { 64, false}, false, 12,   4,     true}},
    {"hopper_64_masked",         "hopper_64",    {Family::kHopper,   { 64, false}, true,  12,   4,     true}},
    {"hopper_128",               "hopper_128",   {Family::kHopper,   {128, false}, false, 12,   4,     true}},
    {"hopper_128_masked",        "hopper_128",   {Family::kHopper,   {128, false}, true,  12,   4,     true}},
    {"portable_64",              "portable_64",  {Family::kPortable, { 64, false}, false, 12,   3,     false}},
    {"portable_64_masked",       "portable_64",  {Family::kPortable, { 64, false}, true,   8,   3,     false}},
    {"portable_64_precise",      "portable_64",  {Family::kPortable, { 64, true},  true,   8,   3,     false}},
    {"portable_128_tma",         "portable_128", {Family::kPortable, {128, false}, false,  8,   3,     true}},
    {"portable_128",             "portable_128", {Family::kPortable, {128, false}, false,  8,   3,     false}},
    {"portable_128_masked_tma",  "portable_128", {Family::kPortable, {128, false}, true,   8,   3,     true}},
    {"portable_128_masked",      "portable_128", {Family::kPortable, {128, false}, true,   8,   3,     false}},
    {"portable_128_precise_tma", "portable_128", {Family::kPortable, {128, true},  true,   8,   2,     true}},
    {"portable_128_precise",     "portable_128", {Family::kPortable, {128, true},  true,   8,   2,     false}},
    {"portable_256_masked",      "portable_256", {Family::kPortable, {256, false}, true,   8,   3,     false}},
    {"portable_256_precise",     "portable_256", {Family::kPortable, {256, true},  true,   8,   3,     false}},
    // Each is named after its dense twin, if it has one.
    {"hopper_64_sparse",         "hopper_sparse",   {Family::kHopper,   { 64, false}, false, 12, 4,  true,  true}},
    {"hopper_128_sparse",        "hopper_sparse",   {Family::kHopper,   {128, false}, false, 12, 4,  true,  true}},
    {"portable_64_tma_sparse",   "portable_sparse", {Family::kPortable, { 64, false}, false,  8, 3,  true,  true}},
    {"portable_64_sparse",       "portable_sparse", {Family::kPortable, { 64, false}, false,  8, 3,  false, true}},
    {"portable_128_tma_sparse",  "portable_sparse", {Family::kPortable, {128, false}, false,  8, 3,  true,  true}},
    {"portable_128_sparse",      "portable_sparse", {Family::kPortable, {128, false}, false,  8, 3,  false, true}},
    {"portable_128_tma_blocks",  "portable_blocks", {Family::kPortable, {128, false, true}, false, 4, 2, true}},
    {"portable_128_blocks",      "portable_blocks", {Family::kPortable, {128, false, true}, false, 4, 2, false}},
});
// clang-format on

consteval Variant variant_named(std::string_view name) {
  for (const NamedVariant& entry : kVariants) {
    if (entry.name == name) return entry.variant;
  }
  throw "no such kernel in kVariants";
}

}  // namespace keel

// Instantiates the kernel that kVariants lists as `name`. Include the family's kernel.cuh first.
#define KEEL_ATTENTION_KERNEL(family, name)                  \
  constexpr keel::Variant name = keel::variant_named(#name); \
  KEEL_KERNEL(name, name.threads(), 1, keel::family::Block<name>::run(p))
