// jq_gathered_matmul: rows that name the same member of a stack share one product.
#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <vector>

#include "checks.h"
#include "jquant.h"

namespace jquant {
namespace {

jq_buffer slice(jq_buffer buffer, int64_t index, int64_t count) {
  const int64_t bytes = buffer.bytes / count;
  return {static_cast<const char*>(buffer.data) + index * bytes, bytes};
}

const char* multiply(const float* x, int64_t rows, jq_product product, int64_t member,
                     int64_t stack, float* y, int fast) {
  const jq_spec& spec = *product.spec;
  if (!within(member, 0, stack - 1)) return std::fill_n(y, rows * spec.outputs, NAN), nullptr;
  product.codes = slice(product.codes, member, stack);
  for (jq_buffer& grid : product.grids) grid = slice(grid, member, stack);
  product.y = y, product.y_bytes = rows * spec.outputs * 4;
  return jq_matmul({x, rows * spec.inputs * 4}, 1, rows, &product, 1, fast);
}

}  // namespace
}  // namespace jquant

const char* jq_gathered_matmul(jq_buffer x, const int32_t* members, int64_t rows, int64_t stack,
                               const jq_product* product, int fast) try {
  using namespace jquant;
  const int64_t inputs = product->spec->inputs, outputs = product->spec->outputs;
  if (!is_size(rows) || !is_size(stack) || !is_size(inputs) || !is_size(outputs) ||
      !holds(x.bytes, {rows, inputs, 4}) || !holds(product->y_bytes, {rows, outputs, 4})) {
    return "x or y has the wrong size";
  }
  const float* values = static_cast<const float*>(x.data);
  if (std::count(members, members + rows, *members) == rows) {
    return multiply(values, rows, *product, *members, stack, product->y, fast);
  }
  std::vector<int64_t> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](auto a, auto b) { return members[a] < members[b]; });
  std::vector<float> from, to;
  for (int64_t begin = 0, end = 0; begin < rows; begin = end) {
    const int32_t member = members[order[begin]];
    for (from.clear(); end < rows && members[order[end]] == member; ++end) {
      from.insert(from.end(), values + order[end] * inputs, values + (order[end] + 1) * inputs);
    }
    to.resize((end - begin) * outputs);
    const char* error =
        multiply(from.data(), end - begin, *product, member, stack, to.data(), fast);
    if (error) return error;
    for (int64_t i = begin; i < end; ++i) {
      std::copy_n(&to[(i - begin) * outputs], outputs, product->y + order[i] * outputs);
    }
  }
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
