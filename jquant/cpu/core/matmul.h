// What jq_gathered_matmul takes from the plain product.
#pragma once

#include <vector>

#include "kernels.h"

namespace jquant {

// Rows of x, and so of y, that multiply the same member of a stack.
struct Group {
  int64_t member;
  Range rows;
};

// Checks a stack of weights, and that x and y hold these numbers of rows.
const char* check(jq_buffer x, int64_t x_rows, int64_t y_rows, int64_t stack,
                  const jq_product& product);

// The threads share all the groups as one job.
void multiply_groups(const float* x, const jq_product& product, const std::vector<Group>& groups,
                     bool fast);

}  // namespace jquant
