// What every kernel is told. Shared by the device code, the CPU reference and the runtime.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define KEEL_HOST_DEVICE __host__ __device__ __forceinline__
#define KEEL_DEVICE __device__ __forceinline__
#else
#define KEEL_HOST_DEVICE inline
#endif

// Whether to use only what sm_75 has. A build may define it, so that a later card runs the same source.
#ifndef KEEL_TURING
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define KEEL_TURING 1
#else
#define KEEL_TURING 0
#endif
#endif

namespace keel {

template <class T>
KEEL_HOST_DEVICE constexpr T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

enum class DType : std::int32_t { kBFloat16, kFloat16, kFloat32, kBool };

KEEL_HOST_DEVICE constexpr int element_bytes(DType dtype) {
  if (dtype == DType::kFloat32) return 4;
  return dtype == DType::kBool ? 1 : 2;
}

// A [batch, heads, rows, columns] tensor, read or written where it lies. Strides are in bytes; 0 broadcasts.
struct View {
  std::byte* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::kFloat32;
  bool vectorised = false;  // Rows are whole runs of 8 adjacent elements, each aligned to 16 bytes.

  KEEL_HOST_DEVICE std::byte* row(std::int64_t batch, std::int64_t head, std::int64_t index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// Batch times heads is under 2^31.
struct Shape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t dim = 0;

  KEEL_HOST_DEVICE std::int64_t all_heads() const { return batch * heads; }
  bool operator==(const Shape&) const = default;
};

// A mask's sizes before broadcasting: each is 1 or the call's. No mask has no batch.
struct MaskShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;

  bool operator==(const MaskShape&) const = default;
};

enum class MaskForm : std::int32_t {
  kNone,
  kPerKey,    // One value for each key of a head, so it is folded into the tiles as they are quantised.
  kPerScore,  // Read by the attention kernel, in the tiles where it matters.
};

// What a mask does to one tile of keys, for one block of queries.
enum class BlockMask : std::uint8_t { kHidden, kVisible, kMixed };

struct RowRange {
  std::int32_t start;
  std::int32_t stop;
};

// The rows of a sparse call that stay dense, as queries and as keys.
struct ExactRows {
  static constexpr int kMostRanges = 16;

  std::int32_t count = 0;
  RowRange ranges[kMostRanges] = {};  // In order, and apart.
};

namespace sparse {

struct Outcome;
struct Features;
struct Sketch;
struct Pilot;
struct Job;

// What the stages of a sparse call hand to each other. See select/route/routing.h.
struct Routing {
  float tolerance = 0;  // One of these two is given.
  float density = 0;
  ExactRows exact;
  std::int32_t exact_tiles = 0;   // The first tiles of the grouped order, which every block keeps.
  std::int32_t exact_blocks = 0;  // Its first blocks, which keep every tile.
  std::int32_t pilot_size = 0;    // In rows.
  std::int32_t pilot_rounds = 0;  // How many pilots each head has. The first chooses its cut.
  std::int32_t round = 0;         // The pilot that this launch runs.
  std::uint32_t wave_blocks = 0;  // The attention blocks that the card runs at one time.
  std::int32_t depth = 0;         // Of the halving that this launch does.

  // Kept until the heads have been attended.
  std::uint32_t* orders = nullptr;        // [heads][keys, then queries]: the row at each grouped position.
  float* variances = nullptr;             // [heads][runs]: of a logit within the run.
  std::uint32_t* witness_rows = nullptr;  // [heads][tiles, then row blocks][kLeaves]
  std::uint32_t* pilot_rows = nullptr;    // [heads][pilot rounds][pilot size]
  Pilot* pilots = nullptr;                // The same.

  // Only while grouping.
  float* covariances = nullptr;        // [heads][Side][padded dim][padded dim]
  float* projections = nullptr;        // [heads], each a Projection.
  Features* features = nullptr;        // As `orders`, by row.
  Features* sketches = nullptr;        // The same.
  std::uint32_t* binned = nullptr;     // As `orders`: the row, above its bin along the axis of its node.
  float* mean_query_logits = nullptr;  // [heads][keys], by row, in log2 units and with the key's bias.
  float* outlier_scores = nullptr;     // [heads][row blocks][block rows, and then their sum]

  // For the group.
  float* added_rows = nullptr;          // [heads], each an AddedRows.
  float* moments = nullptr;             // [heads][kMomentParts], each a Moment.
  float* risks = nullptr;               // [heads][runs]. Zero for a run that is hidden.
  float* ranking_rows = nullptr;        // [heads][row blocks][kRankingRows][padded dim]
  std::uint8_t* levels = nullptr;       // [heads][row blocks][tiles]
  std::uint32_t* histograms = nullptr;  // [heads][kLevels]
  float* probe_masses = nullptr;        // [heads][pilot size][tiles in full, the same summarised, the term]
  Sketch* probe_sketches = nullptr;     // The same.
  float* ladders = nullptr;             // [heads][pilot size][without the term, with it][kLevels]
  std::uint32_t* visits = nullptr;      // [heads][row blocks][visit words]
  Job* jobs = nullptr;                  // [heads * row blocks], in the order of their launch.
  Outcome* outcomes = nullptr;          // [heads]
};

}  // namespace sparse

struct Params {
  View q, k, v, mask, out;
  float* lse = nullptr;  // [batch, heads, queries], or null.
  Shape shape;
  float scale = 0;       // The softmax's, by which K was packed.
  float query_gain = 1;  // Q is multiplied by this, to attend to held tiles at another scale.
  bool causal = false;
  MaskForm mask_form = MaskForm::kNone;
  std::uint32_t gqa_ratio = 1;  // Query heads to each head of `k` and `v`.
  MaskShape mask_shape;

  // How the attention kernel divides the work.
  std::int32_t padded_dim = 0;
  bool precise = false;
  std::int32_t tile_keys = 0;
  std::int32_t tiles = 0;
  std::int32_t head_tiles = 0;   // The tiles, and those that a sparse call adds. See pack/summaries.h.
  std::int32_t visit_words = 0;  // In a block's list of tiles, which has a bit for each that it could visit.
  std::int32_t splits = 0;
  std::int32_t block_rows = 0;
  std::uint32_t row_blocks = 0;

  // The group of heads that is in scratch, and this launch's run of the group's blocks.
  std::uint32_t first_head = 0;
  std::uint32_t group_heads = 0;
  std::uint32_t first_block = 0;
  std::uint32_t blocks = 0;
  bool packs_summaries = false;   // And the other tiles that a sparse call adds.
  bool beside_attention = false;  // These heads are packed while attention runs on others.
  bool folds_biases = false;      // The attention kernel reads `kFractions`.

  // Scratch. See layout.h.
  BlockMask* block_mask = nullptr;  // [mask batch][mask heads][row blocks or 1][tiles]
  float* statistics = nullptr;      // [heads][Statistic][padded dim]
  std::byte* packed = nullptr;      // [heads][head tiles][tile bytes]
  float* partial_out = nullptr;     // [heads][splits][queries][padded dim]
  float* partial_lse = nullptr;     // [heads][splits][queries]

  sparse::Routing sparse;
};

}  // namespace keel
