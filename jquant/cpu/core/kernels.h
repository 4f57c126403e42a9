// What the code for one instruction set offers to the code that splits the work.
#pragma once

#include "jquant.h"

namespace jquant {

constexpr int kBlock = 32;  // Inputs packed together.
constexpr int kPanel = 16;  // Outputs packed together.
constexpr int kHalf = kBlock / 2;

// A tile's sums stay in the L1 cache. Its buffers are padded to a multiple of kTileStep.
constexpr int kTileStep = 64;
constexpr int kShareStep = 32;  // Threads share out outputs in these steps.
constexpr int kTileSums = 4096;
constexpr int kRowStep = 4;  // Rounded rows are padded to a multiple of this.
constexpr int kWidestTile = kTileSums / kRowStep;
constexpr int kExactRows = 192;  // The most rows of a tile with float activations.

// The kinds and widths of code that have kernels.
#define JQ_FORMATS(X) \
  X(JQ_INT, 2)        \
  X(JQ_INT, 3)        \
  X(JQ_INT, 4)        \
  X(JQ_INT, 5)        \
  X(JQ_INT, 6)        \
  X(JQ_INT, 8)        \
  X(JQ_TABLE, 2) X(JQ_TABLE, 3) X(JQ_TABLE, 4) X(JQ_FLOAT, 6) X(JQ_FLOAT, 8) X(JQ_FLOAT, 12)

constexpr int64_t kDtypeBytes[JQ_DTYPES] = {4, 2, 2, 1, 1, 1, 1};

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Into the L2 cache. On Zen 4, fetching into L1 reads memory a third slower. The address need not
// be valid.
__attribute__((always_inline)) static inline void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     2);
}

// One matrix of a stack.
struct Weight {
  const jq_spec* spec;
  const uint32_t* codes;
  const char* grids[JQ_GRIDS];
  int64_t group;  // No grid changes within a run of this many inputs.
};

// 32 activations of one row, rounded to int8 and ordered as a weight's quads.
struct alignas(64) RoundedBlock {
  int32_t quads[8];
  float scale;
  // Of the whole block and zero, or of each half if a group is half a block.
  int32_t corrections[2];  // Take the code of zero off an integer sum.
  float sums[2];
};

struct Activations {
  const float* values;  // [rows, stride], padded with zeros to whole blocks.
  int64_t rows, stride;
  RoundedBlock* rounded;  // [blocks, rounded_rows], or null for an exact product.
  int64_t rounded_rows;
};

struct Range {
  int64_t begin, end;
};

// The query heads that share one head of keys and values, over a piece of the cache.
constexpr int kPiece = 256;
struct AttentionPiece {
  const float* queries;  // [heads, depth]
  const char *keys, *values;
  const float *key_peaks, *value_peaks;  // Null, unless the cache has 8 bits.
  const uint8_t* mask;
  int64_t heads, depth, dtype, length;
  float cap;       // Or zero.
  float* partial;  // [heads, depth + 2]: the weighted values, the top score, the weights' sum.
  // Memory is kept busy by fetching the values with the keys, and the next keys with the values.
  bool is_cold = false;
  const char* next_keys = nullptr;
  int64_t next_length = 0;
};

struct Kernels {
  // Null where the instruction set has no byte products.
  void (*round_rows)(const Weight&, const Activations&, Range rows);
  void (*multiply)(const Weight&, const Activations&, Range rows, Range outputs, float* y);
  void (*attend)(const AttentionPiece&);
};

const Kernels& active_kernels();

}  // namespace jquant
