// Checks a call of jq_matmul, and cuts it into tiles for the threads.
#include "matmul.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "checks.h"
#include "pool.h"
#include "rotation.h"

namespace jquant {
namespace {

// Less work than this, in weights times rows, is not worth another thread.
constexpr int64_t kLeastWork = 1 << 14;
// The share of a product's time that is saved where its weight is in the cache.
constexpr double kFetchedGain = 0.3;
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

bool is_known_rotation(const jq_spec& spec) {
  const int64_t side = spec.hadamard;
  return side == 0 || (side >= kLeastHadamard && !(side & (side - 1)) && spec.inputs % side == 0);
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

void add_strips(Reads& reads, const Weight& weight, Range outputs) {
  if (outputs.begin >= outputs.end) return;
  const jq_spec& spec = *weight.spec;
  const auto add = [&](const void* data, int64_t bytes, int64_t stride, int64_t rows) {
    reads.add({static_cast<const char*>(data) + outputs.begin * bytes,
               (outputs.end - outputs.begin) * bytes, stride * bytes, rows});
  };
  for (int i = 0; i < JQ_GRIDS; ++i) {
    const jq_grid& grid = spec.grids[i];
    if (!weight.grids[i] || grid.outputs > 1) continue;
    add(weight.grids[i], kDtypeBytes[grid.dtype], spec.outputs, ceil_div(spec.inputs, grid.inputs));
  }
  add(weight.codes, 4 * spec.bits, round_up(spec.outputs, kPanel), ceil_div(spec.inputs, kBlock));
}

bool takes_rounded(const jq_spec& spec, bool fast) {
  return fast && active_kernels().round_rows && spec.kind != JQ_FLOAT;
}

int64_t tallest_tile(bool rounded) { return rounded ? kRoundedRows : kExactRows; }

// The height of the fewest bands of rows that fit a tile.
int64_t band_height(int64_t rows, bool rounded) {
  return round_up(ceil_div(rows, ceil_div(rows, tallest_tile(rounded))), kRowStep);
}

// How many tasks to cut `work` into, which is spread over `matrices` and `steps` of outputs. Wide
// shares read memory best. Long jobs get more, in case a thread is held up, and so do jobs of many
// matrices, whose shares are no narrower for it.
int64_t share_count(int64_t work, int64_t matrices, int64_t steps) {
  const int64_t threads = thread_count();
  const int64_t each = std::max(std::clamp<int64_t>(work / threads >> 23, 1, 4),
                                std::min<int64_t>(matrices / threads, 8));
  return std::clamp<int64_t>(work / kLeastWork, 1, std::min(threads * each, steps));
}

// Whether activations rounded for one weight serve the other.
bool round_alike(const Weight& a, const Weight& b) {
  return a.spec->kind == b.spec->kind && a.spec->bits == b.spec->bits &&
         a.spec->zero_code == b.spec->zero_code && a.spec->byte_step == b.spec->byte_step &&
         a.group % kBlock == b.group % kBlock;
}

// The products of one x with several weights, which the threads share as one job.
class Job {
 public:
  // Every weight has the inputs and the rotation of `spec`.
  Job(const float* x, int64_t rows, const jq_spec& spec, bool fast)
      : kernels_(active_kernels()),
        fast_(fast),
        exact_{x, rows, round_up(spec.inputs, kBlock), nullptr, 0} {
    if (exact_.stride == spec.inputs && !spec.hadamard) return;
    copy_.resize(rows * exact_.stride);
    for (int64_t row = 0; row < rows; ++row) {
      float* own = &copy_[row * exact_.stride];
      std::copy_n(x + row * spec.inputs, spec.inputs, own);
      if (spec.hadamard) rotate(own, spec.inputs, spec.hadamard);
    }
    exact_.values = copy_.data();
  }

  void add(const Weight& weight, float* y) {
    Activations x = takes_rounded(*weight.spec, fast_) ? rounded_for(weight) : exact_;
    parts_.push_back({weight, x, y, steps_});
    steps_ += ceil_div(weight.spec->outputs, kShareStep);
  }

  // A task is a share of all the parts' outputs, for a band of rows. Every output is summed in
  // the same order however the work is cut, so results do not depend on the number of threads.
  void run() const {
    const int64_t rows = exact_.rows, band = band_height(rows, parts_[0].x.rounded);
    const int64_t work = steps_ * kShareStep * exact_.stride * std::min(rows, band);
    const int64_t shares = share_count(work, parts_.size(), steps_), first = first_share(shares);
    const auto edge = [&](int64_t share) {
      return share == 0 ? 0 : first + (steps_ - first) * (share - 1) / larger(shares - 1, 1);
    };
    parallel_for(ceil_div(rows, band) * shares, [&](int64_t task) {
      const int64_t share = task % shares, row = task / shares * band;
      const Range steps = {edge(share), edge(share + 1)};
      will_read(reads_of(steps));
      run_share({row, std::min(row + band, rows)}, steps);
    });
  }

  // Computes, on this thread, some steps of the parts' outputs, which are counted end to end.
  void run_share(Range rows, Range steps) const {
    for (const Part& part : parts_) run_part(part, rows, part.outputs_of(steps));
  }

 private:
  struct Part {
    Weight weight;
    Activations x;
    float* y;
    int64_t first_step;

    Range outputs_of(Range steps) const {
      return {larger(steps.begin - first_step, 0) * kShareStep,
              smaller((steps.end - first_step) * kShareStep, weight.spec->outputs)};
    }
  };

  // The steps of the caller, who takes fewer so as to end with the workers, who have fetched ahead.
  int64_t first_share(int64_t shares) const {
    if (shares == 1 || shares > thread_count()) return steps_ / shares;
    const Weight& weight = parts_[0].weight;
    const double step_bytes = exact_.stride * kShareStep * weight.spec->bits / 8;
    const double lead = kFetchedGain * head_start(weight.codes) / step_bytes / exact_.rows;
    return larger(std::lround((steps_ - (shares - 1) * lead) / shares), 0);
  }

  Reads reads_of(Range steps) const {
    Reads reads;
    reads.job = parts_[0].weight.codes;
    for (const Part& part : parts_) add_strips(reads, part.weight, part.outputs_of(steps));
    return reads;
  }

  void run_part(const Part& part, Range rows, Range outputs) const {
    const auto [begin, end] = outputs;
    if (begin >= end) return;
    const int64_t most_rows = tallest_tile(part.x.rounded);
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
    if (x.rows == 1) return kWidestTile;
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
  std::vector<float> copy_;
  std::vector<std::unique_ptr<RoundedBlock[]>> rounded_;
  std::vector<Part> parts_;
  int64_t steps_ = 0;
};

// With enough rows, each thread rounds and multiplies its own. Otherwise they share the outputs.
int64_t rows_at_once(int64_t rows, const jq_product* products, int64_t count, bool fast) {
  const auto is_rounded = [&](const jq_product& each) { return takes_rounded(*each.spec, fast); };
  if (rows < thread_count() * kRoundedRows / 2) return rows;
  // The exact kernel would sum a last band of one row in another order.
  if (!std::all_of(products, products + count, is_rounded)) return rows;
  return round_up(ceil_div(rows, round_up(ceil_div(rows, kRoundedRows), thread_count())), kRowStep);
}

// Some rows of x times consecutive members of each stack, whose results follow each other in y.
void multiply_members(const float* x, Range rows, const jq_product* products, int64_t count,
                      Range members, bool fast) {
  const int64_t inputs = products[0].spec->inputs, height = rows.end - rows.begin;
  for_each_range(height, rows_at_once(height, products, count, fast), [&](Range band) {
    Job job(x + (rows.begin + band.begin) * inputs, band.end - band.begin, *products->spec, fast);
    for (const jq_product* product = products; product < products + count; ++product) {
      for (int64_t index = members.begin; index < members.end; ++index) {
        const int64_t row = (index - members.begin) * height + rows.begin + band.begin;
        job.add(member(*product, index), product->y + row * product->spec->outputs);
      }
    }
    job.run();
  });
}

// The mark is -0, since a row of plain zeros must still show a weight that is NaN.
bool is_padding(const float* row, int64_t inputs) {
  const bool starts_so = row[0] == 0 && std::signbit(row[0]);
  return starts_so && std::memcmp(row, row + 1, (inputs - 1) * sizeof(float)) == 0;
}

// Padding and the idle rows of a batch cost nothing. The other rows are multiplied side by side,
// and their results then move apart.
void multiply_unpadded(const float* x, int64_t rows, const jq_product* products, int64_t count,
                       bool fast) {
  const int64_t inputs = products[0].spec->inputs;
  std::vector<int64_t> kept;
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_padding(x + row * inputs, inputs)) kept.push_back(row);
  }
  const int64_t height = kept.size();
  std::vector<float> close;
  if (height && kept.back() >= height) {
    close.reserve(height * inputs);
    for (int64_t row : kept) close.insert(close.end(), x + row * inputs, x + (row + 1) * inputs);
    x = close.data();
  }
  if (height) multiply_members(x, {0, height}, products, count, {0, 1}, fast);
  for (const jq_product* product = products; product < products + count; ++product) {
    const int64_t outputs = product->spec->outputs;
    for (int64_t row = rows - 1, at = height - 1; row > at; --row) {
      float* y = product->y + row * outputs;
      if (at >= 0 && kept[at] == row) {
        std::copy_n(product->y + at-- * outputs, outputs, y);
      } else {
        std::fill_n(y, outputs, 0.0f);
      }
    }
  }
}

// Rows of a group that fit one tile. Laid end to end, the bands' steps cover a line of costs, and
// each task takes an equal length of it.
struct Band : Group {
  int64_t start;

  // Reading and decoding a weight takes about as long as four rows' products with it.
  int64_t step_cost() const { return rows.end - rows.begin + 4; }

  // How many of its steps start before this place on the line.
  int64_t steps_before(int64_t place, int64_t steps) const {
    return std::clamp<int64_t>(ceil_div(place - start, step_cost()), 0, steps);
  }
};

}  // namespace

const char* check(jq_buffer x, int64_t x_rows, int64_t y_rows, int64_t stack,
                  const jq_product& product) {
  const jq_spec& spec = *product.spec;
  if (!is_size(spec.inputs) || !is_size(spec.outputs)) return "a size is out of range";
  if (!is_known_format(spec)) return "there is no kernel for this format";
  if (!is_known_rotation(spec)) return "there is no kernel for these Hadamard blocks";
  if (!holds(x.bytes, {x_rows, spec.inputs, 4})) return "x has the wrong size";
  if (!holds(product.y_bytes, {y_rows, spec.outputs, 4})) return "y has the wrong size";
  if (!holds(product.codes.bytes, {stack, code_words(spec), 4}))
    return "the codes have the wrong size";
  if (spec.grids[JQ_SCALE].inputs == 0) return "the scale is missing";
  for (int i = 0; i < JQ_GRIDS; ++i) {
    if (const char* error = check_grid(spec, spec.grids[i], product.grids[i], stack)) return error;
  }
  return nullptr;
}

void multiply_groups(const float* x, const jq_product& product, const std::vector<Group>& groups,
                     bool fast) {
  if (groups.size() == 1) {
    const auto [index, rows] = groups[0];
    return multiply_members(x, rows, &product, 1, {index, index + 1}, fast);
  }
  const jq_spec& spec = *product.spec;
  const int64_t steps = ceil_div(spec.outputs, kShareStep);
  std::vector<Band> bands;
  int64_t cost = 0, all_rows = 0;
  for (const auto [index, rows] : groups) {
    const int64_t height = band_height(rows.end - rows.begin, takes_rounded(spec, fast));
    for (int64_t row = rows.begin; row < rows.end; row += height) {
      bands.push_back({{index, {row, std::min(row + height, rows.end)}}, cost});
      cost += steps * bands.back().step_cost();
    }
    all_rows += rows.end - rows.begin;
  }
  const int64_t work = all_rows * spec.inputs * spec.outputs;
  const int64_t shares = share_count(work, bands.size(), bands.size() * steps);
  // Each task rounds the rows that it needs, so no thread waits for another until the end.
  const auto run = [&](Range share) {
    will_read({product.codes.data, {}, 0});  // Which members it reads cannot be foreseen.
    for (const Band& band : bands) {
      const Range own = {band.steps_before(cost * share.begin / shares, steps),
                         band.steps_before(cost * share.end / shares, steps)};
      if (own.begin == own.end) continue;
      const int64_t first = band.rows.begin, height = band.rows.end - first;
      Job job(x + first * spec.inputs, height, spec, fast);
      job.add(member(product, band.member), product.y + first * spec.outputs);
      job.run_share({0, height}, own);
    }
  };
  for_each_range(shares, 1, run);
}

}  // namespace jquant

const char* jq_matmul(jq_buffer x, int64_t stack, int64_t rows, const jq_product* products,
                      int64_t count, int fast) try {
  using namespace jquant;
  if (count < 1) return "there is no weight";
  if (!is_size(stack) || !is_size(rows)) return "a size is out of range";
  const bool shared = holds(x.bytes, {rows, products[0].spec->inputs, 4});
  for (int64_t i = 0; i < count; ++i) {
    const char* error = check(x, shared ? rows : stack * rows, stack * rows, stack, products[i]);
    if (error) return error;
    if (products[i].spec->hadamard != products->spec->hadamard) return "the rotations differ";
  }
  const float* values = static_cast<const float*>(x.data);
  if (stack == 1) {
    multiply_unpadded(values, rows, products, count, fast);
    return nullptr;
  }
  if (shared) {
    multiply_members(values, {0, rows}, products, count, {0, stack}, fast);
    return nullptr;
  }
  std::vector<Group> groups;
  for (int64_t i = 0; i < stack; ++i) groups.push_back({i, {i * rows, (i + 1) * rows}});
  for (const jq_product* product = products; product < products + count; ++product) {
    multiply_groups(values, *product, groups, fast);
  }
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
