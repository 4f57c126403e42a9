// The core against plain double-precision loops, from several threads at once. It needs no Python,
// so it runs under the sanitizers and under an emulator. Buffers have their exact sizes.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "jquant.h"

namespace {

using Random = std::mt19937;
std::atomic<int> passed{0}, failed{0};

template <class T>
jq_buffer buffer(const std::vector<T>& values) {
  return {values.data(), int64_t(values.size() * sizeof(T))};
}

void expect(bool holds, const char* what, int seed) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED: %s, seed %d\n", what, seed);
}

bool is_close(const std::vector<float>& got, const std::vector<double>& want) {
  double error = 0, size = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += (got[i] - want[i]) * (got[i] - want[i]), size += want[i] * want[i];
  }
  return std::sqrt(error) <= 1e-4 * std::sqrt(size);
}

// Sets one code, as formats/layout.py describes.
void put_code(std::vector<uint32_t>& words, const jq_spec& spec, int k, int n, uint32_t code) {
  const int first = spec.bits >= 8 ? 8 : spec.bits >= 4 ? 4 : 2, fields = 8 / first;
  const int quad = k % 32 / (4 * fields) * fields + k % fields, byte = k / fields % 4;
  const int64_t panel = k / 32 * ((spec.outputs + 15) / 16) + n / 16;
  for (int width = 8, low = 0; width > 0; width /= 2) {
    if (!(spec.bits & width)) continue;
    const int word = low + quad / (8 / width), shift = 8 * byte + quad % (8 / width) * width;
    words[(panel * spec.bits + word) * 16 + n % 16] |= (code >> low & ((1 << width) - 1)) << shift;
    low += width;
  }
}

double value_of(const jq_spec& spec, int code) {
  if (spec.kind == JQ_INT) return code - spec.zero_code;
  if (spec.kind == JQ_TABLE) return spec.table[code];
  const int m = spec.mantissa_bits, e = spec.bits - 1 - m, exponent = (code >> m) & ((1 << e) - 1);
  const double significand = (code & ((1 << m) - 1)) / double(1 << m) + (exponent > 0);
  return std::ldexp(code >> (spec.bits - 1) ? -significand : significand,
                    std::max(exponent, 1) - (1 << (e - 1)) + 1);
}

jq_spec random_spec(Random& random) {
  constexpr int kFormats[][3] = {
      {JQ_INT, 2, 0},   {JQ_INT, 3, 0},   {JQ_INT, 4, 0},   {JQ_INT, 5, 0},   {JQ_INT, 6, 0},
      {JQ_INT, 8, 0},   {JQ_TABLE, 2, 0}, {JQ_TABLE, 3, 0}, {JQ_TABLE, 4, 0}, {JQ_FLOAT, 6, 2},
      {JQ_FLOAT, 8, 3}, {JQ_FLOAT, 8, 2}, {JQ_FLOAT, 12, 7}};
  const int* format = kFormats[random() % std::size(kFormats)];
  jq_spec spec = {};
  spec.inputs = 1 + random() % 300, spec.outputs = 1 + random() % 400;
  spec.kind = format[0], spec.bits = format[1], spec.mantissa_bits = format[2];
  spec.zero_code = spec.kind == JQ_INT && random() % 2 ? 1 << (spec.bits - 1) : 0;
  spec.byte_step = 0.25;
  for (int i = 0; i < 16; ++i) {
    spec.bytes[i] = random();
    spec.table[i] = spec.kind == JQ_TABLE ? (spec.bytes[i] - 128) * 0.25f : i - spec.zero_code;
  }
  for (int i = 0; i < JQ_GRIDS; ++i) {
    if (i != JQ_SCALE && random() % 3) continue;
    const int64_t group = 16 * (1 + random() % 5), width = random() % 3 ? 1 : 1 + random() % 70;
    spec.grids[i] = {int64_t(random() % JQ_DTYPES), random() % 4 ? group : spec.inputs, width};
  }
  return spec;
}

// Values of 1, 2 and 4, which every type of grid holds.
struct Grid {
  Grid(const jq_spec& spec, const jq_grid& tile, Random& random) : tile(tile) {
    constexpr uint32_t kBits[JQ_DTYPES][3] = {{0x3F800000, 0x40000000, 0x40800000},
                                              {0x3F80, 0x4000, 0x4080},
                                              {0x3C00, 0x4000, 0x4400},
                                              {0x38, 0x40, 0x48},
                                              {127, 128, 129},
                                              {1, 2, 4},
                                              {1, 2, 4}};
    if (!tile.inputs) return;
    across = (spec.outputs + tile.outputs - 1) / tile.outputs;
    powers.resize((spec.inputs + tile.inputs - 1) / tile.inputs * across);
    const int size = tile.dtype == JQ_F32 ? 4 : tile.dtype <= JQ_F16 ? 2 : 1;
    bytes.resize(powers.size() * size);
    for (size_t i = 0; i < powers.size(); ++i) {
      std::memcpy(&bytes[i * size], &kBits[tile.dtype][powers[i] = random() % 3], size);
    }
  }

  double at(int k, int n, double absent) const {
    return tile.inputs ? 1 << powers[k / tile.inputs * across + n / tile.outputs] : absent;
  }

  jq_grid tile;
  int64_t across = 0;
  std::vector<int> powers;
  std::vector<char> bytes;
};

void check_product(int seed) {
  Random random(seed);
  const jq_spec spec = random_spec(random);
  const int64_t rows = seed % 3 == 0 ? 1 : 1 + random() % (seed % 16 == 1 ? 200 : 9);
  // Whole numbers with 127 in every block, which rounding to int8 leaves as they are.
  std::vector<float> x(rows * spec.inputs), y(rows * spec.outputs);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = i % spec.inputs % 32 ? int(random() % 255) - 127 : 127;
  std::vector<Grid> grids;
  for (const jq_grid& tile : spec.grids) grids.emplace_back(spec, tile, random);

  std::vector<uint32_t> words((spec.inputs + 31) / 32 * ((spec.outputs + 15) / 16) * 16 *
                              spec.bits);
  std::vector<double> want(y.size());
  for (int k = 0; k < spec.inputs; ++k) {
    for (int n = 0; n < spec.outputs; ++n) {
      const int code = random() % (1 << spec.bits);
      put_code(words, spec, k, n, code);
      const double scale = grids[JQ_SCALE].at(k, n, 1) * grids[JQ_OUTER_SCALE].at(k, n, 1);
      const double offset = grids[JQ_OFFSET].at(k, n, 0) * grids[JQ_OUTER_OFFSET].at(k, n, 1);
      const double w = scale * (value_of(spec, code) - grids[JQ_ZERO].at(k, n, 0)) + offset;
      for (int row = 0; row < rows; ++row)
        want[row * spec.outputs + n] += x[row * spec.inputs + k] * w;
    }
  }

  jq_product product = {&spec, buffer(words), {}, y.data(), buffer(y).bytes};
  for (int i = 0; i < JQ_GRIDS; ++i) product.grids[i] = buffer(grids[i].bytes);
  for (int fast : {0, 1}) {
    expect(!jq_matmul(buffer(x), 1, rows, &product, 1, fast) && is_close(y, want), "product", seed);
  }
  std::vector<int32_t> members(rows);
  for (int row = 1; row < rows; row += 2) members[row] = row % 3 - 4;
  const bool ran = !jq_gathered_matmul(buffer(x), members.data(), rows, 1, &product, 1);
  for (size_t i = 0; i < y.size(); ++i) {
    if (members[i / spec.outputs]) y[i] = std::isnan(y[i]) ? want[i] : NAN;
  }
  expect(ran && is_close(y, want), "gathered product", seed);

  // As a stack of two equal members, which take turns by rows, then by halves, then share x.
  const auto twice = [](auto items) {
    const auto copy = items;
    return items.insert(items.end(), copy.begin(), copy.end()), items;
  };
  const auto both_words = twice(words);
  std::vector<char> both_grids[JQ_GRIDS];
  jq_product pair = {&spec, buffer(both_words), {}, y.data(), buffer(y).bytes};
  for (int i = 0; i < JQ_GRIDS; ++i) pair.grids[i] = buffer(both_grids[i] = twice(grids[i].bytes));
  for (int64_t run : {int64_t(1), (rows + 1) / 2}) {
    for (int row = 0; row < rows; ++row) members[row] = row / run % 2;
    y.assign(y.size(), NAN);
    const char* error = jq_gathered_matmul(buffer(x), members.data(), rows, 2, &pair, seed / 2 % 2);
    expect(!error && is_close(y, want), "grouped product", seed);
  }
  std::vector<float> both_y(2 * y.size(), NAN);
  pair.y = both_y.data(), pair.y_bytes *= 2;
  const char* error = jq_matmul(buffer(x), 2, rows, &pair, 1, seed / 2 % 2);
  expect(!error && is_close(both_y, twice(want)), "product with a shared x", seed);

  // The rotation undoes itself, but for a factor. These numbers are exact in float32.
  jq_spec rotating = spec;
  const int64_t side = rotating.hadamard = spec.inputs & -spec.inputs;
  std::vector<float> turned(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    for (int64_t k = 0; k < side; ++k) {
      turned[i] += x[i - i % side + k] / (__builtin_parityll(i & k) ? -side : side);
    }
  }
  product.spec = &rotating;
  error = jq_matmul(buffer(turned), 1, rows, &product, 1, seed / 2 % 2);
  expect(side < 4 ? error != nullptr : !error && is_close(y, want), "rotated product", seed);

  product.spec = &spec;
  product.codes.bytes -= 4;
  expect(jq_matmul(buffer(x), 1, rows, &product, 1, 0), "refusal of short codes", seed);
}

void check_attention(int seed) {
  Random random(seed);
  const int heads = 1 + random() % 6, length = 1 + random() % 600, depth = 16 * (1 + random() % 5);
  std::normal_distribution<float> normal;
  std::vector<float> queries(heads * depth), keys(length * depth), values(keys), y(queries);
  for (auto* array : {&queries, &keys, &values}) {
    for (float& value : *array) value = normal(random);
  }
  // Every other cache has 8 bits.
  const bool rounded = seed % 4 > 1;
  std::vector<int8_t> key_codes, value_codes;
  std::vector<float> peaks(rounded ? length : 0);
  for (float& peak : peaks) peak = 1 + random() % 3;
  for (int i = 0; rounded && i < length * depth; ++i) {
    keys[i] = key_codes.emplace_back(int(random() % 255) - 127) * peaks[i / depth] / 127;
    values[i] = value_codes.emplace_back(int(random() % 255) - 127) * peaks[i / depth] / 127;
  }
  std::vector<uint8_t> mask(length);
  for (int t = 0; t < length; ++t) mask[t] = t == length / 2 || random() % 4;

  std::vector<double> want(y.size());
  for (int head = 0; head < heads; ++head) {
    double total = 0;
    for (int t = 0; t < length; ++t) {
      double score = 0;
      for (int d = 0; d < depth; ++d) score += queries[head * depth + d] * keys[t * depth + d];
      const double weight = mask[t] * std::exp(score);
      for (int d = 0; d < depth; ++d) want[head * depth + d] += weight * values[t * depth + d];
      total += weight;
    }
    for (int d = 0; d < depth; ++d) want[head * depth + d] /= total;
  }
  const jq_attention call = {1,
                             1,
                             heads,
                             1,
                             length,
                             depth,
                             rounded ? JQ_I8 : JQ_F32,
                             buffer(queries),
                             rounded ? buffer(key_codes) : buffer(keys),
                             rounded ? buffer(value_codes) : buffer(values),
                             buffer(mask),
                             y.data(),
                             buffer(peaks),
                             buffer(peaks),
                             {},
                             {}};
  expect(!jq_attend(&call) && is_close(y, want), "attention", seed);
}

// A fuzzer's values. A buffer mostly has the size that the mutated fields imply, so that the call
// gets past the checks whenever they allow it. The sanitizers judge what happens then.
class Fuzzer {
 public:
  explicit Fuzzer(int seed) : random(seed) {}

  int64_t size(int most) { return 1 + random() % most; }

  void mutate(const std::vector<int64_t*>& fields) {
    constexpr int64_t kOdd[] = {
        0,  -1, -16, 1,   2,   3,         4,         5,         7,         12,        15,
        16, 17, 48,  128, 129, INT32_MAX, 1LL << 31, 1LL << 32, 1LL << 62, INT64_MAX, INT64_MIN};
    for (int count = random() % 3; count > 0; --count) {
      *fields[random() % fields.size()] = kOdd[random() % std::size(kOdd)];
    }
  }

  // Any bits, so floats are often NaN, infinite or subnormal.
  jq_buffer bytes(std::initializer_list<double> factors) {
    double count = 1;
    for (double factor : factors) count *= factor;
    if (!(0 <= count && count < 1 << 18) || random() % 50 == 0) count = random() % 64;
    std::vector<uint8_t>& data = held.emplace_back(size_t(count));
    const int fill = random() % 4 ? -1 : random() % 2 * 255;
    for (uint8_t& byte : data) byte = fill < 0 ? random() : fill;
    return buffer(data);
  }

  Random random;

 private:
  std::vector<std::vector<uint8_t>> held;
};

double width_of(int64_t dtype) { return dtype == JQ_F32 ? 4 : dtype <= JQ_F16 ? 2 : 1; }
double tiles(int64_t size, int64_t side) { return side ? std::ceil(double(size) / side) : 0; }
float* writable(jq_buffer buffer) { return static_cast<float*>(const_cast<void*>(buffer.data)); }

// Each gives whether the core took the call.
bool fuzz_product(int seed) {
  Fuzzer f(seed);
  jq_spec specs[2];
  int64_t stack = f.size(3), rows = f.size(seed % 8 ? 5 : 70), inputs = f.size(100);
  std::vector<int64_t*> fields = {&stack, &rows};
  for (jq_spec& spec : specs) {
    spec = random_spec(f.random);
    for (jq_grid& grid : spec.grids) {
      if (grid.inputs == spec.inputs) grid.inputs = inputs;
      fields.insert(fields.end(), {&grid.dtype, &grid.inputs, &grid.outputs});
    }
    spec.inputs = inputs, spec.outputs = f.size(80);
    if (f.random() % 4 == 0) spec.byte_step = spec.table[1] = f.random() % 2 ? NAN : 0;
    fields.insert(fields.end(), {&spec.inputs, &spec.outputs, &spec.bits, &spec.kind,
                                 &spec.zero_code, &spec.mantissa_bits});
  }
  f.mutate(fields);
  const bool gathered = seed % 3 == 0, fast = f.random() % 2;
  const double members = stack, all_rows = double(rows) * (gathered ? 1 : stack);
  jq_product products[2] = {};
  for (int i : {0, 1}) {
    const jq_spec& spec = specs[i];
    const jq_buffer y = f.bytes({all_rows, double(spec.outputs), 4});
    const double blocks = tiles(spec.inputs, 32) * tiles(spec.outputs, 16);
    products[i] = {&spec, f.bytes({members, blocks, 64.0 * spec.bits}), {}, writable(y), y.bytes};
    for (int g = 0; g < JQ_GRIDS; ++g) {
      const jq_grid& grid = spec.grids[g];
      products[i].grids[g] = f.bytes({members, tiles(spec.inputs, grid.inputs),
                                      tiles(spec.outputs, grid.outputs), width_of(grid.dtype)});
    }
  }
  const jq_buffer x = f.bytes({all_rows, double(specs[0].inputs), 4});
  if (!gathered) return !jq_matmul(x, stack, rows, products, f.random() % 8 ? f.size(2) : 0, fast);
  std::vector<int32_t> chosen(0 < rows && rows < 1 << 16 ? rows : 0);
  for (int32_t& member : chosen) member = f.random() % 8 ? f.random() % 4 : f.random();
  return !jq_gathered_matmul(x, chosen.data(), rows, stack, products, fast);
}

bool fuzz_attention(int seed) {
  Fuzzer f(seed);
  jq_attention a = {};
  a.batch = f.size(2), a.tokens = f.size(seed % 16 ? 3 : 70), a.kv_heads = f.size(2);
  a.heads = a.kv_heads * f.size(5), a.length = f.size(seed % 4 ? 20 : 300);
  constexpr int64_t kDtypes[] = {JQ_F32, JQ_BF16, JQ_F16, JQ_E4M3, JQ_I8};
  a.depth = 16 * f.size(3), a.dtype = kDtypes[f.random() % std::size(kDtypes)];
  f.mutate({&a.batch, &a.tokens, &a.heads, &a.kv_heads, &a.length, &a.depth, &a.dtype});
  const double tokens = double(a.batch) * a.tokens, width = width_of(a.dtype);
  const double slots = double(a.batch) * a.kv_heads * a.length;
  a.queries = f.bytes({tokens, double(a.heads), 4.0 * a.depth});
  a.keys = f.bytes({slots, width * a.depth}), a.values = f.bytes({slots, width * a.depth});
  a.key_peaks = f.bytes({slots, 4.0 * (width == 1)});
  a.value_peaks = f.bytes({slots, 4.0 * (width == 1)});
  a.cap = f.bytes({4.0 * (seed % 2)}), a.sinks = f.bytes({double(a.heads), 4.0 * (seed % 3 == 0)});
  a.mask = f.bytes({tokens, double(a.length)});
  std::vector<char> y(a.queries.bytes);
  a.y = reinterpret_cast<float*>(y.data());
  return !jq_attend(&a);
}

void fuzz(bool (*attempt)(int), const char* what, int count) {
  const char* effort = std::getenv("JQUANT_FUZZ");
  count *= effort ? std::atoi(effort) : 1;
  int taken = 0;
  for (int seed = 0; seed < count; ++seed) taken += attempt(seed);
  expect(count / 4 < taken && taken < count * 3 / 4, what, taken);
}

}  // namespace

int main() {
  jq_use_threads(3);
  for (int i = 0; const char* isa = jq_isa(i); ++i) {
    std::printf("%s\n", isa);
    jq_use_isa(isa);
    std::vector<std::thread> callers;
    for (int first : {0, 1}) {
      callers.emplace_back([first] {
        for (int seed = first; seed < 240; seed += 2) check_product(seed);
        for (int seed = first; seed < 16; seed += 2) check_attention(seed);
      });
    }
    for (std::thread& caller : callers) caller.join();
    fuzz(fuzz_product, "a fair share of fuzzed products taken", 600);
    fuzz(fuzz_attention, "a fair share of fuzzed attention taken", 200);
  }
  std::printf("core: %d passed, %d failed\n", passed.load(), failed.load());
  return failed > 0;
}
