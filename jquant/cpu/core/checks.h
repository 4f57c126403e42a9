// Checks on sizes that come from a caller, and so perhaps from a file.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace jquant {

inline bool within(int64_t value, int64_t least, int64_t most) {
  return least <= value && value <= most;
}

inline bool is_size(int64_t value) { return within(value, 1, INT32_MAX); }

// Whether `bytes` is exactly the product of `factors`.
inline bool holds(int64_t bytes, std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) return false;
  }
  return product == bytes;
}

}  // namespace jquant
