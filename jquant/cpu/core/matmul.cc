// Checks a call of jq_matmul, and cuts it into tiles for the threads.
#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "checks.h"
#include "kernels.h"
#include "pool.h"

namespace jquant {
namespace {

// Less work than this, in weights times rows, is not worth another thread.
constexpr int64_t kLeastWork = 1 << 16;
constexpr int64_t kRoundedRows = kTileSums / kTileStep;

int64_t code_words(const jq_spec& spec) {
  return ceil_div(spec.inputs, kBlock) * round_up(spec.outputs, kPanel) * spec.bits;
}

int64_t grid_entries(const jq_spec& spec, const jq_grid& grid) {
  return grid.inputs ? ceil_div(spec.inputs, grid.inputs) * ceil_div(spec.outputs, grid.outputs)
                     : 0;
}

int64_t grid_bytes(const jq_spec& spec, const jq_grid& grid) {
  return grid_entries(spec, grid) * kDtypeBytes[grid.dtype];
}

bool is_known_format(const jq_spec& spec) {
#define JQ_MATCHES(kind_, bits_) (spec.kind == kind_ && spec.bits == bits_) ||
  if (!(JQ_FORMATS(JQ_MATCHES) false)) return false;
#undef JQ_MATCHES
  if (spec.kind == JQ_FLOAT && !within(spec.mantissa_bits, spec.bits - 8, spec.bits - 3))
    return false;
  return within(spec.zero_code, 0, 128) && spec.mantissa_bits >= 0;
}

const char* check_grid(const jq_spec& spec, const jq_grid& grid, jq_buffer buffer, int64_t stack) {
  if (grid.inputs == 0) return nullptr;
  if (!within(grid.dtype, 0, JQ_DTYPES - 1)) return "a grid has an unknown type";
  if (!is_size(grid.inputs) || !is_size(grid.outputs)) return "a tile is out of range";
  if (grid.inputs < spec.inputs && grid.inputs % kHalf) return "a group is not a multiple of 16";
  if (!holds(buffer.bytes, {stack, grid_entries(spec, grid), kDtypeBytes[grid.dtype]})) {
    return "a grid does not have the size that its tile implies";
  }
  return nullptr;
}

const char* check(jq_buffer x, int64_t stack, int64_t rows, const jq_product& product) {
  const jq_spec& spec = *product.spec;
  if (!is_size(stack) || !is_size(rows) || !is_size(spec.inputs) || !is_size(spec.outputs)) {
    return "a size is out of range";
  }
  if (!is_known_format(spec)) return "there is no kernel for this format";
  if (!holds(x.bytes, {stack, rows, spec.inputs, 4})) return "x has the wrong size";
  if (!holds(product.y_bytes, {stack, rows, spec.outputs, 4})) return "y has the wrong size";
  if (!holds(product.codes.bytes, {stack, code_words(spec), 4}))
    return "the codes have the wrong size";
  if (spec.grids[JQ_SCALE].inputs == 0) return "the scale is missing";
  for (int i = 0; i < JQ_GRIDS; ++i) {
    if (const char* error = check_grid(spec, spec.grids[i], product.grids[i], stack)) return error;
  }
  return nullptr;
}

Weight member(const jq_product& product, int64_t index) {
  const jq_spec& spec = *product.spec;
  const auto* codes = static_cast<const uint32_t*>(product.codes.data);
  Weight weight = {&spec, codes + index * code_words(spec), {}, 0};
  for (int i = 0; i < JQ_GRIDS; ++i) {
    const jq_grid& grid = spec.grids[i];
    if (grid.inputs == 0) continue;
    weight.grids[i] =
        static_cast<const char*>(product.grids[i].data) + index * grid_bytes(spec, grid);
    if (grid.inputs < spec.inputs) weight.group = std::gcd(weight.group, grid.inputs);
  }
  if (weight.group == 0) weight.group = round_up(spec.inputs, kBlock);
  return weight;
}

bool takes_rounded(const jq_spec& spec, bool fast) {
  return fast && active_kernels().round_rows && spec.kind != JQ_FLOAT;
}

int64_t tallest_tile(const Activations& x) { return x.rounded ? kRoundedRows : kExactRows; }

// Whether activations rounded for one weight serve the other.
bool round_alike(const Weight& a, const Weight& b) {
  return a.spec->kind == b.spec->kind && a.spec->bits == b.spec->bits &&
         a.spec->zero_code == b.spec->zero_code && a.spec->byte_step == b.spec->byte_step &&
         a.group % kBlock == b.group % kBlock;
}

// The products of one x with several weights, which the threads share as one job.
class Job {
 public:
  Job(const float* x, int64_t rows, int64_t inputs, bool fast)
      : kernels_(active_kernels()),
        fast_(fast),
        exact_{x, rows, round_up(inputs, kBlock), nullptr, 0} {
    if (exact_.stride == inputs) return;
    padded_.resize(rows * exact_.stride);
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(&padded_[row * exact_.stride], x + row * inputs, inputs * sizeof(float));
    }
    exact_.values = padded_.data();
  }

  void add(const Weight& weight, float* y) {
    Activations x = takes_rounded(*weight.spec, fast_) ? rounded_for(weight) : exact_;
    parts_.push_back({weight, x, y, steps_});
    steps_ += ceil_div(weight.spec->outputs, kTileStep);
  }

  // A task is a share of all the parts' outputs, for a band of rows. Every output is summed in
  // the same order however the work is cut, so results do not depend on the number of threads.
  void run() const {
    const int64_t rows = exact_.rows, threads = thread_count();
    const int64_t most_rows = tallest_tile(parts_[0].x);
    const int64_t bands = ceil_div(rows, most_rows),
                  band = round_up(ceil_div(rows, bands), kRowStep);
    const int64_t work = steps_ * kTileStep * exact_.stride * std::min(rows, band);
    // Wide shares read memory best. Long jobs get more, in case a thread is held up.
    const int64_t wanted = threads * std::clamp<int64_t>(work / threads >> 23, 1, 4);
    const int64_t shares = std::clamp<int64_t>(work / kLeastWork, 1, std::min(wanted, steps_));
    parallel_for(
        bands * shares,
        [&](int64_t task) {
          const int64_t share = task % shares, first = task / shares * band;
          for (const Part& part : parts_) {
            run_part(part, {first, std::min(first + band, rows)},
                     {steps_ * share / shares, steps_ * (share + 1) / shares});
          }
        },
        reads());
  }

 private:
  struct Part {
    Weight weight;
    Activations x;
    float* y;
    int64_t first_step;
  };

  Reads reads() const {
    Reads reads;
    for (const Part& part : parts_) {
      const jq_spec& spec = *part.weight.spec;
      reads.add({part.weight.codes, code_words(spec) * 4});
      for (int i = 0; i < JQ_GRIDS; ++i) {
        if (part.weight.grids[i])
          reads.add({part.weight.grids[i], grid_bytes(spec, spec.grids[i])});
      }
    }
    return reads;
  }

  void run_part(const Part& part, Range rows, Range steps) const {
    const int64_t begin = std::max<int64_t>(steps.begin - part.first_step, 0) * kTileStep;
    const int64_t end =
        std::min((steps.end - part.first_step) * kTileStep, part.weight.spec->outputs);
    if (begin >= end) return;
    const int64_t most_rows = tallest_tile(part.x);
    for (int64_t row = rows.begin; row < rows.end; row += most_rows) {
      const Range band = {row, std::min(row + most_rows, rows.end)};
      const int64_t tiles = ceil_div(end - begin, widest_tile(part.x, band));
      const int64_t width = round_up(ceil_div(end - begin, tiles), kTileStep);
      for (int64_t n = begin; n < end; n += width) {
        kernels_.multiply(part.weight, part.x, band, {n, std::min(n + width, end)}, part.y);
      }
    }
  }

  static int64_t widest_tile(const Activations& x, Range rows) {
    if (x.rows == 1) return kTileSums / 4;
    if (!x.rounded) return kTileStep;
    return kTileSums / round_up(rows.end - rows.begin, kRowStep) / kTileStep * kTileStep;
  }

  Activations rounded_for(const Weight& weight) {
    for (const Part& part : parts_) {
      if (part.x.rounded && round_alike(part.weight, weight)) return part.x;
    }
    Activations x = exact_;
    x.rounded_rows = x.rows == 1 ? 1 : round_up(x.rows, kRowStep);
    rounded_.emplace_back(new RoundedBlock[x.stride / kBlock * x.rounded_rows]);
    x.rounded = rounded_.back().get();
    parallel_for(ceil_div(x.rounded_rows, kRowStep), [&](int64_t task) {
      const int64_t row = task * kRowStep;
      kernels_.round_rows(weight, x, {row, std::min(row + kRowStep, x.rounded_rows)});
    });
    return x;
  }

  const Kernels& kernels_;
  bool fast_;
  Activations exact_;
  std::vector<float> padded_;
  std::vector<std::unique_ptr<RoundedBlock[]>> rounded_;
  std::vector<Part> parts_;
  int64_t steps_ = 0;
};

// With enough rows, each thread rounds and multiplies its own. Otherwise they share the outputs.
int64_t rows_at_once(int64_t rows, const jq_spec& spec, bool fast) {
  if (!takes_rounded(spec, fast) || rows < thread_count() * kRoundedRows / 2) return rows;
  return round_up(ceil_div(rows, round_up(ceil_div(rows, kRoundedRows), thread_count())), kRowStep);
}

}  // namespace
}  // namespace jquant

const char* jq_matmul(jq_buffer x, int64_t stack, int64_t rows, const jq_product* products,
                      int64_t count, int fast) try {
  if (count < 1) return "there is no weight";
  for (int64_t i = 0; i < count; ++i) {
    if (const char* error = jquant::check(x, stack, rows, products[i])) return error;
  }
  const int64_t inputs = products[0].spec->inputs;
  const int64_t step = jquant::rows_at_once(rows, *products[0].spec, fast);
  for (int64_t index = 0; index < stack; ++index) {
    jquant::for_each_range(rows, step, [&](jquant::Range band) {
      const int64_t first = index * rows + band.begin, height = band.end - band.begin;
      jquant::Job job(static_cast<const float*>(x.data) + first * inputs, height, inputs, fast);
      for (const jq_product* product = products; product < products + count; ++product) {
        job.add(jquant::member(*product, index), product->y + first * product->spec->outputs);
      }
      job.run();
    });
  }
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
