// What every kernel is told. Shared by the device code, the CPU reference and the runtime.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define KEEL_SHARED __host__ __device__ __forceinline__
#define KEEL_DEVICE __device__ __forceinline__
#else
#define KEEL_SHARED inline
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
KEEL_SHARED constexpr T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

enum class DType : std::int32_t { kBFloat16, kFloat16, kFloat32, kBool };

KEEL_SHARED constexpr int element_bytes(DType dtype) {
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

  [[nodiscard]] KEEL_SHARED std::byte* row(std::int64_t batch, std::int64_t head, std::int64_t index) const {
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

  // Query heads that share one key head.
  [[nodiscard]] KEEL_SHARED std::uint32_t sharing() const {
    return static_cast<std::uint32_t>(heads) / static_cast<std::uint32_t>(kv_heads);
  }
  // A slot is one key head of one batch entry: the unit that is quantised.
  [[nodiscard]] KEEL_SHARED std::int64_t slots() const { return batch * kv_heads; }
};

// A mask's sizes before broadcasting: each is 1 or the call's. No mask has no batch.
struct MaskShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
};

enum class MaskForm : std::int32_t {
  kNone,
  kPerKey,    // One value for each key of a slot, so it is folded into the tiles as they are quantised.
  kPerScore,  // Read by the attention kernel, in the tiles where it matters.
};

// What a mask does to one tile of keys, for one block of queries.
enum class Cover : std::uint8_t { kHidden, kVisible, kMixed };

struct RowRange {
  std::int32_t start;
  std::int32_t stop;
};

// What a sparse call asks for: a tolerance or a density. With neither, the call is dense.
struct Sparsity {
  static constexpr int kMostRanges = 16;

  float tolerance = 0;
  float density = 0;
  std::int32_t ranges = 0;
  RowRange exact[kMostRanges] = {};  // In order, and apart.

  [[nodiscard]] KEEL_SHARED bool wanted() const { return tolerance > 0 || density > 0; }
};

namespace sparse {

struct Outcome;
struct Features;
struct Probe;
struct Pilot;
struct Job;

// What the stages of a sparse call hand to each other. "Heads" are the query heads of the slots. See sparse/scheme.h.
struct Routing {
  std::int32_t exact_tiles = 0;   // The first tiles of the grouped order, which every block keeps.
  std::int32_t exact_blocks = 0;  // Its first blocks, which keep every tile.
  std::int32_t pilot_size = 0;    // In rows.
  std::int32_t pilot_rounds = 0;  // How many pilots each head has. The first chooses its cut.
  std::int32_t round = 0;         // The pilot that this launch runs.
  std::uint32_t wave_blocks = 0;  // The attention blocks that the card runs at one time.
  std::int32_t depth = 0;         // Of the halving that this launch does.

  // Kept until the slots have been attended.
  std::uint32_t* orders = nullptr;      // [slots][keys, then each head's queries]: the row at each grouped position.
  float* variances = nullptr;           // [slots][runs]: of a logit within the run.
  std::uint32_t* pilot_rows = nullptr;  // [heads][pilot rounds][pilot size]
  Pilot* pilots = nullptr;              // The same.

  // Only while grouping.
  float* covariances = nullptr;        // [slots][Side][padded dim][padded dim]
  float* projections = nullptr;        // [slots], each a Projection.
  Features* features = nullptr;        // As `orders`, by row.
  std::uint32_t* binned = nullptr;     // As `orders`: the row, above its bin along the axis of its node.
  float* mean_query_logits = nullptr;  // [slots][keys], by row, in log2 units and with the key's bias.
  float* oddities = nullptr;           // [heads][row blocks][block rows, and then their sum]

  // For the group.
  float* summary_keys = nullptr;        // [slots][runs][padded dim]
  float* summary_values = nullptr;      // The same.
  float* summary_biases = nullptr;      // [slots][runs]
  float* risks = nullptr;               // [slots][runs]. Zero for a run that is hidden.
  float* query_means = nullptr;         // [heads][row blocks][kMeansPerBlock][padded dim]
  std::uint8_t* levels = nullptr;       // [heads][row blocks][tiles]
  std::uint32_t* histograms = nullptr;  // [heads][kLevels]
  Probe* probes = nullptr;              // [heads][pilot size][in full, summarised][tiles]
  float* ladders = nullptr;             // [heads][pilot size][kLevels]
  std::uint32_t* visits = nullptr;      // [heads][row blocks][a bit for each of `slot_tiles`]
  Job* jobs = nullptr;                  // [heads * row blocks], in the order of their launch.
  Outcome* outcomes = nullptr;          // [heads]
};

}  // namespace sparse

struct Params {
  View q, k, v, mask, out;
  float* lse = nullptr;  // [batch, heads, queries], or null.
  Shape shape;
  float scale = 0;
  bool causal = false;
  MaskForm mask_form = MaskForm::kNone;
  std::uint32_t repeats = 1;  // How many of the shape's key heads in a row are one and the same head of `k` and `v`.
  MaskShape mask_shape;

  // How the attention kernel divides the work.
  std::int32_t padded_dim = 0;
  bool precise = false;
  std::int32_t tile_keys = 0;
  std::int32_t tiles = 0;
  std::int32_t slot_tiles = 0;  // The tiles, and in a sparse call the tiles of summaries that follow them.
  std::int32_t splits = 0;
  std::int32_t block_rows = 0;
  std::uint32_t row_blocks = 0;

  // The group of slots that is in scratch, and this launch's run of the group's blocks.
  std::uint32_t first_slot = 0;
  std::uint32_t slots = 0;
  std::uint32_t first_block = 0;
  std::uint32_t blocks = 0;
  bool packs_summaries = false;
  bool beside_attention = false;  // These slots are packed while attention runs on others.
  bool may_centre_queries = false;

  // Scratch. See layout.h.
  Cover* covers = nullptr;       // [mask batch][mask heads][row blocks or 1][tiles]
  float* statistics = nullptr;   // [slots][Statistic][padded dim]
  std::byte* packed = nullptr;   // [slots][slot tiles][tile bytes]
  float* partial_out = nullptr;  // [slots][sharing][splits][queries][padded dim]
  float* partial_lse = nullptr;  // [slots][sharing][splits][queries]

  Sparsity sparsity;
  sparse::Routing sparse;
};

}  // namespace keel
