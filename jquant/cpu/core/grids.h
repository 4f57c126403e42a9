// A weight's scales and offsets as float32, for the outputs of one tile.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jquant {
namespace {

template <int kDtype>
JQ_INLINE F32 load_floats(const char* from) {
  if constexpr (kDtype == JQ_F32) {
    return load<F32>(from);
  } else if constexpr (kDtype == JQ_BF16) {
    return (F32)(widen(load<U16>(from)) << 16);
  } else if constexpr (kDtype == JQ_F16) {
    return from_half(load<U16>(from));
  } else if constexpr (kDtype == JQ_I8) {
    return to_float(widen(load<I8>(from)));
  } else {
    U32 byte = widen(load<U8>(from));
    F32 nan = splat(__builtin_nanf(""));
    if (kDtype == JQ_E4M3) return (byte & 0x7F) == 0x7F ? nan : SmallFloat(8, 3)(byte << 24);
    if (kDtype == JQ_E8M0) return byte == 0xFF ? nan : (F32)(byte << 23);
    return to_float((I32)byte);
  }
}

// Writes whole vectors, but reads only `count` values.
template <int kDtype>
void convert(const char* from, int64_t count, float* to) {
  constexpr int64_t kBytes = kDtypeBytes[kDtype];
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats<kDtype>(from + i * kBytes));
  if (i < count) {
    char tail[sizeof(F32)] = {};
    memcpy(tail, from + i * kBytes, (count - i) * kBytes);
    store(to + i, load_floats<kDtype>(tail));
  }
}

using Convert = void(const char*, int64_t, float*);
constexpr Convert* kConvert[JQ_DTYPES] = {convert<0>, convert<1>, convert<2>, convert<3>,
                                          convert<4>, convert<5>, convert<6>};

// A grid's row for the outputs of one tile, in 16 or 32 bits.
struct Floats {
  const char* data;
  int64_t dtype;

  JQ_INLINE F32 at(int64_t output) const {
    if (dtype == JQ_BF16) return load_floats<JQ_BF16>(data + 2 * output);
    if (dtype == JQ_F16) return load_floats<JQ_F16>(data + 2 * output);
    return load_floats<JQ_F32>(data + 4 * output);
  }
};

// Walks down one grid, over a range of outputs.
class GridReader {
 public:
  GridReader(const Weight& weight, int which, Range outputs)
      : grid_(weight.spec->grids[which]), outputs_(outputs) {
    if (!*this) return;
    int64_t bytes = kDtypeBytes[grid_.dtype], first = outputs.begin / grid_.outputs;
    stride_ = ceil_div(weight.spec->outputs, grid_.outputs) * bytes;
    count_ = ceil_div(outputs.end, grid_.outputs) - first;
    row_ = weight.grids[which] + first * bytes;
    end_ = grid_.inputs;
    for (int row = 0; row < smaller(kRowsAhead, ceil_div(weight.spec->inputs, end_)); ++row)
      fetch(row);
  }

  explicit operator bool() const { return grid_.inputs != 0; }

  // Inputs must come in rising order.
  JQ_INLINE void read(int64_t input, float* to) {
    kConvert[grid_.dtype](point(input).data, count_, to);
    if (grid_.outputs > 1) spread(to);
  }

  // Whether a kernel that takes so many outputs at a time can load the values where they lie.
  bool is_plain(int64_t step) const {
    return grid_.dtype <= JQ_F16 && grid_.outputs == 1 && count_ % step == 0;
  }

  // As `read`, for a plain grid, with no copy.
  JQ_INLINE Floats point(int64_t input) {
    for (; input >= end_; end_ += grid_.inputs) row_ += stride_;
    fetch(kRowsAhead);
    return {row_, grid_.dtype};
  }

  // As `read`, where `to` still holds what the last call wrote.
  JQ_INLINE void update(int64_t input, float* to) {
    if (input == 0 || input >= end_) read(input, to);
  }

 private:
  static constexpr int kRowsAhead = 8;

  JQ_INLINE void fetch(int rows_ahead) const {
    for (int64_t byte = 0; byte < count_ * kDtypeBytes[grid_.dtype]; byte += 64) {
      prefetch(row_, rows_ahead * stride_ + byte);
    }
  }

  // Repeats each value over its tile's outputs; in place, so from the back.
  void spread(float* values) const {
    int64_t first = outputs_.begin / grid_.outputs, end = outputs_.end - outputs_.begin;
    for (int64_t tile = count_ - 1; tile >= 0; --tile) {
      int64_t begin = larger((first + tile) * grid_.outputs - outputs_.begin, 0);
      float value = values[tile];
      for (int64_t i = begin; i < end; ++i) values[i] = value;
      end = begin;
    }
  }

  jq_grid grid_;
  Range outputs_;
  const char* row_ = nullptr;
  int64_t stride_ = 0, count_ = 0, end_ = 0;
};

// A weight is `scale * value + offset`. The offset is null if there is none.
struct Affine {
  Floats scale;
  const float* offset;
};

// Folds a weight's grids into an Affine per half block, for a kernel that takes `step` outputs at a
// time.
template <int kWidth, int kBlocks = 1>
class AffineReader {
 public:
  AffineReader(const Weight& weight, Range outputs, int step)
      : grids_{{weight, 0, outputs},
               {weight, 1, outputs},
               {weight, 2, outputs},
               {weight, 3, outputs},
               {weight, 4, outputs}},
        group_(weight.group),
        inputs_(weight.spec->inputs),
        width_(outputs.end - outputs.begin),
        kept_(group_ % kBlock ? 2 * kBlocks : kBlocks),
        is_plain_(grids_[JQ_SCALE].is_plain(step) && !grids_[JQ_OUTER_SCALE]) {
    // The kernels compute, and then drop, the outputs up to the next whole step.
    size_t slack = (round_up(width_, kTileStep) - width_) * sizeof(float);
    // An empty memset may be a masked store, which is slow on a page that nothing has touched.
    if (slack == 0) return;
    for (int row = 0; row < 3 + 2 * kept_; ++row) memset(rows_[row] + width_, 0, slack);
  }

  // Inputs must come in rising order. The results for the last kBlocks blocks stay valid.
  JQ_INLINE Affine at(int64_t input) {
    if (input >= next_ && input < inputs_) {
      refill(input);
      next_ += group_;
    }
    return current_;
  }

 private:
  void refill(int64_t input) {
    turn_ = turn_ + 1 < kept_ ? turn_ + 1 : 0;
    float *scale = rows_[3 + 2 * turn_], *offset = rows_[4 + 2 * turn_], *other = rows_[0];
    if (!is_plain_) read_two_level(JQ_SCALE, JQ_OUTER_SCALE, input, scale);
    const Floats scales =
        is_plain_ ? grids_[JQ_SCALE].point(input) : Floats{reinterpret_cast<char*>(scale), JQ_F32};
    if (grids_[JQ_OFFSET]) read_two_level(JQ_OFFSET, JQ_OUTER_OFFSET, input, offset);
    if (grids_[JQ_ZERO]) {
      grids_[JQ_ZERO].read(input, other);
      for (int64_t i = 0; i < width_; i += kLanes) {
        F32 base = grids_[JQ_OFFSET] ? load<F32>(offset + i) : F32{};
        store(offset + i, base - scales.at(i) * load<F32>(other + i));
      }
    }
    current_ = {scales, grids_[JQ_OFFSET] || grids_[JQ_ZERO] ? offset : nullptr};
  }

  JQ_INLINE void read_two_level(int inner, int outer, int64_t input, float* to) {
    grids_[inner].read(input, to);
    if (!grids_[outer]) return;
    float* factors = rows_[outer == JQ_OUTER_SCALE ? 1 : 2];
    grids_[outer].update(input, factors);
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(to + i, load<F32>(to + i) * load<F32>(factors + i));
    }
  }

  GridReader grids_[JQ_GRIDS];
  int64_t group_, inputs_, width_, next_ = 0;
  int kept_, turn_ = 0;
  bool is_plain_;
  Affine current_ = {};
  // Zero points, two outer grids, and a ring of scales and offsets. The extra line keeps the rows
  // from sharing cache sets.
  alignas(64) float rows_[3 + 4 * kBlocks][kWidth + 16];
};

}  // namespace
}  // namespace jquant
