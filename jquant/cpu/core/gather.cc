// jq_gathered_matmul: rows that name the same member of a stack share one pass over it.
#include <algorithm>
#include <cmath>
#include <memory>
#include <new>
#include <vector>

#include "checks.h"
#include "matmul.h"

namespace jquant {
namespace {

// The runs of rows that name one member, in the order of the members.
std::vector<Group> runs_of(const int32_t* members, int64_t rows) {
  std::vector<Group> runs;
  for (int64_t row = 0; row < rows; ++row) {
    if (runs.empty() || runs.back().member != members[row]) {
      runs.push_back({members[row], {row, row}});
    }
    ++runs.back().rows.end;
  }
  std::stable_sort(runs.begin(), runs.end(), [](auto a, auto b) { return a.member < b.member; });
  return runs;
}

// Multiplies a copy of x in which each member's rows lie together, and puts the results back.
void multiply_scattered(const float* x, const jq_product& product, const std::vector<Group>& runs,
                        bool fast) {
  const int64_t inputs = product.spec->inputs, outputs = product.spec->outputs;
  std::vector<Group> groups;
  int64_t rows = 0;
  for (const Group& run : runs) {
    if (groups.empty() || groups.back().member != run.member) {
      groups.push_back({run.member, {rows, rows}});
    }
    groups.back().rows.end = rows += run.rows.end - run.rows.begin;
  }
  const std::unique_ptr<float[]> sorted_x(new float[rows * inputs]);
  const std::unique_ptr<float[]> sorted_y(new float[rows * outputs]);
  float* to = sorted_x.get();
  for (const Group& run : runs) {
    to = std::copy(x + run.rows.begin * inputs, x + run.rows.end * inputs, to);
  }
  jq_product sorted = product;
  sorted.y = sorted_y.get();
  multiply_groups(sorted_x.get(), sorted, groups, fast);
  const float* from = sorted_y.get();
  for (const Group& run : runs) {
    const int64_t count = (run.rows.end - run.rows.begin) * outputs;
    std::copy_n(from, count, product.y + run.rows.begin * outputs);
    from += count;
  }
}

}  // namespace
}  // namespace jquant

const char* jq_gathered_matmul(jq_buffer x, const int32_t* members, int64_t rows, int64_t stack,
                               const jq_product* product, int fast) try {
  using namespace jquant;
  if (!is_size(rows) || !is_size(stack)) return "a size is out of range";
  if (const char* error = check(x, rows, rows, stack, *product)) return error;
  const int64_t outputs = product->spec->outputs;
  std::vector<Group> runs;
  bool scattered = false;
  for (const Group& run : runs_of(members, rows)) {
    if (within(run.member, 0, stack - 1)) {
      scattered |= !runs.empty() && runs.back().member == run.member;
      runs.push_back(run);
    } else {
      std::fill(product->y + run.rows.begin * outputs, product->y + run.rows.end * outputs, NAN);
    }
  }
  const float* values = static_cast<const float*>(x.data);
  if (scattered) {
    multiply_scattered(values, *product, runs, fast);
  } else if (!runs.empty()) {
    multiply_groups(values, *product, runs, fast);
  }
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
