// Products with float32 activations.
#pragma once

#include "codes.h"
#include "grids.h"

namespace jquant {
namespace {

// Multiplies one block of a row by kVectors of outputs, and sums each half of the block apart. Each
// weight is used as soon as it is decoded.
template <class Format>
struct ByValues {
  static constexpr int kVectors = 2;

  JQ_INLINE void multiply(const uint32_t* const* codes, F32 (*dots)[2]) const {
    JQ_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      const int half = i / 4 % 2, quad = 4 * half + i / 8, byte = i % 4;
      const F32 input = splat(x[input_of(Format::kPlane, quad, byte)]);
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        dots[v][half] += format.value(codes[v], quad, byte) * input;
      }
    }
  }

  const Format& format;
  const float* x;
};

// The same for small floats, in half as many steps. An output has two lanes until the end.
template <class Format>
struct ByFloat16 {
  static constexpr int kVectors = kPanel / kLanes;

  ByFloat16(const Format& format, const float* x) : format(format) {
    for (int i = 0; i < kBlock; ++i) {
      const int input = input_of(Format::kPlane, i / 4, i % 2 * 2 + i / 2 % 2);
      pairs[i / 2][i % 2] = x[input];
    }
  }

  JQ_INLINE void multiply(const uint32_t* const* codes, F32 (*dots)[2]) const {
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      F32 sums[kVectors][2] = {};
      JQ_UNROLL
      for (int i = 8 * half; i < 8 * half + 8; ++i) {
        const F32 inputs = (F32)(U64{} + load<uint64_t>(pairs[i]));
        JQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const U32 halves = format.halves(codes[v], i / 2, i % 2);
          sums[v][0] += from_half(load<U16>(&halves)) * inputs;
          sums[v][1] += from_half(load<U16>(reinterpret_cast<const U16*>(&halves) + 1)) * inputs;
        }
      }
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[v][half] = sum_each(sums[v]) * format.half_gain();
    }
  }

  const Format& format;
  float pairs[kHalf][2];
};

template <class Format, class Block>
void multiply_row(const Weight& weight, const float* x, Range outputs, float* y) {
  constexpr int kVectors = Block::kVectors;
  const Format format(*weight.spec);
  const Words<Format::kWidth> words(weight, outputs);
  AffineReader<kWidestTile> affines(weight, outputs, kVectors * kLanes);
  const int64_t width = outputs.end - outputs.begin;
  alignas(64) float sums[kWidestTile];
  memset(sums, 0, round_up(width, kTileStep) * sizeof(float));

  for (int64_t block = 0; block * kBlock < weight.spec->inputs; ++block, x += kBlock) {
    const Affine halves[2] = {affines.at(block * kBlock), affines.at(block * kBlock + kHalf)};
    const Block inputs{format, x};
    float x_sums[2] = {};
    for (int i = 0; halves[0].offset && i < kBlock; ++i) x_sums[i / kHalf] += x[i];
    for (int64_t n = 0; n < width; n += kVectors * kLanes) {
      const uint32_t* codes[kVectors];
      F32 dots[kVectors][2] = {};
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v) codes[v] = words.at(block, n + v * kLanes, v > 0);
      inputs.multiply(codes, dots);
      JQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = n + v * kLanes;
        F32 sum = load<F32>(sums + at);
        JQ_UNROLL
        for (int half = 0; half < 2; ++half) {
          sum += dots[v][half] * halves[half].scale.at(at);
          if (halves[0].offset) sum += x_sums[half] * load<F32>(halves[half].offset + at);
        }
        store(sums + at, sum);
      }
    }
  }
  memcpy(y + outputs.begin, sums, width * sizeof(float));
}

// More rows: a chunk of weights is decoded into the L1 cache, and all rows pass over it.
constexpr int kChunkInputs = 96, kChunkRows = 6, kChunkVectors = kRegisters / 8;
using Chunk = float[kChunkInputs][kTileStep];

template <int kRows>
void accumulate_chunk(const Chunk& chunk, int64_t inputs, const float* x, int64_t x_stride,
                      float (*sums)[kTileStep]) {
  for (int n = 0; n < kTileStep; n += kChunkVectors * kLanes) {
    F32 dots[kRows][kChunkVectors] = {};
    for (int64_t k = 0; k < inputs; ++k) {
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const F32 input = splat(x[row * x_stride + k]);
        JQ_UNROLL
        for (int v = 0; v < kChunkVectors; ++v) {
          dots[row][v] += load<F32>(&chunk[k][n + v * kLanes]) * input;
        }
      }
    }
    JQ_UNROLL
    for (int i = 0; i < kRows * kChunkVectors; ++i) {
      float* sum = &sums[i / kChunkVectors][n + i % kChunkVectors * kLanes];
      store(sum, load<F32>(sum) + dots[i / kChunkVectors][i % kChunkVectors]);
    }
  }
}

template <class Format>
JQ_INLINE void decode_block(const Format& format, const uint32_t* codes, const Affine (&halves)[2],
                            int n, float (*to)[kTileStep]) {
  JQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    const F32 scale = halves[half].scale.at(n);
    const F32 offset = halves[half].offset ? load<F32>(halves[half].offset + n) : F32{};
    JQ_UNROLL
    for (int i = half * kHalf; i < (half + 1) * kHalf; ++i) {
      F32 value = format.value(codes, i / 4, i % 4);
      store(&to[input_of(Format::kPlane, i / 4, i % 4)][n], value * scale + offset);
    }
  }
}

template <class Format>
void multiply_rows(const Weight& weight, const Activations& x, Range rows, Range outputs,
                   float* y) {
  constexpr decltype(&accumulate_chunk<1>) kAccumulate[kChunkRows] = {
      accumulate_chunk<1>, accumulate_chunk<2>, accumulate_chunk<3>,
      accumulate_chunk<4>, accumulate_chunk<5>, accumulate_chunk<6>};
  const Format format(*weight.spec);
  const Words<Format::kWidth> words(weight, outputs);
  AffineReader<kTileStep> affines(weight, outputs, kTileStep);
  const int64_t count = rows.end - rows.begin;
  alignas(64) Chunk chunk;
  alignas(64) float sums[kExactRows][kTileStep];
  memset(sums, 0, count * sizeof sums[0]);

  for (int64_t start = 0; start < x.stride; start += kChunkInputs) {
    const int64_t inputs = smaller(kChunkInputs, x.stride - start);
    for (int64_t k = start; k < start + inputs; k += kBlock) {
      const Affine halves[2] = {affines.at(k), affines.at(k + kHalf)};
      for (int n = 0; n < kTileStep; n += kLanes) {
        decode_block(format, words.at(k / kBlock, n, true), halves, n, chunk + (k - start));
      }
    }
    for (int64_t row = 0; row < count; row += kChunkRows) {
      const float* from = x.values + (rows.begin + row) * x.stride + start;
      kAccumulate[smaller(count - row, kChunkRows) - 1](chunk, inputs, from, x.stride, sums + row);
    }
  }
  for (int64_t row = 0; row < count; ++row) {
    memcpy(y + (rows.begin + row) * weight.spec->outputs + outputs.begin, sums[row],
           (outputs.end - outputs.begin) * sizeof(float));
  }
}

}  // namespace
}  // namespace jquant
