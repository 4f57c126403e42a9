// The fast Hadamard transform, for weights that are stored rotated.
#pragma once

#include <cstdint>

namespace jquant {

constexpr int64_t kLeastHadamard = 4;

// Multiplies each run of `side` values by Sylvester's matrix, in place. `side` is a power of two
// from kLeastHadamard up, and divides `count`. Four lanes suffice beside the product that follows.
inline void rotate(float* values, int64_t count, int64_t side) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  Four* const first = reinterpret_cast<Four*>(values);
  for (Four* block = first; block < first + count / 4; block += side / 4) {
    for (Four* v = block; v < block + side / 4; ++v) {
      const Four x = *v, pairs = Four{x[1], x[0], x[3], x[2]} + x * Four{1, -1, 1, -1};
      *v = Four{pairs[2], pairs[3], pairs[0], pairs[1]} + pairs * Four{1, 1, -1, -1};
    }
    for (int64_t gap = 1; gap < side / 4; gap *= 2) {
      for (int64_t pair = 0; pair < side / 8; ++pair) {
        Four* low = block + pair + (pair & -gap);
        const Four a = low[0], b = low[gap];
        low[0] = a + b, low[gap] = a - b;
      }
    }
  }
}

}  // namespace jquant
