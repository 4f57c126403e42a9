// Products with activations rounded to int8. A block of weights stays in registers while the
// tile's rows pass over it, so one loop serves a single token and a whole prompt.
#pragma once

#include "codes.h"
#include "grids.h"
#include "rounding.h"

#if JQ_BYTE_DOT

namespace jquant {
namespace {

// With 16 registers this spills some codes, and is still faster than one.
constexpr int kFastVectors = 2;
// The blocks that one row reads in turn. Four stream a third faster on Zen 3, and slower on Zen 4.
constexpr int kStreams = kLanes == 16 ? 1 : 4;

// Adds to `sums` one span of a block: the inputs that share a scale.
template <int kBits, int kRows, int kQuads>
JQ_INLINE void accumulate_span(const U32 (&codes)[kFastVectors][8], int span,
                               const F32 (&scales)[kFastVectors], const float* offsets,
                               const RoundedBlock* __restrict x, float* __restrict sums) {
  ByteDot<kBits, kRows> dots[kRows][kFastVectors];
  JQ_UNROLL
  for (int turn = 0; turn < kQuads; ++turn) {
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int32_t& input = x[row].quads[span * kQuads + turn];
      JQ_UNROLL
      for (int v = 0; v < kFastVectors; ++v) {
        if (turn == 0) dots[row][v].sum = splat(x[row].corrections[span]);
        dots[row][v].add(codes[v][span * kQuads + turn], input, turn, kQuads);
      }
    }
  }
  JQ_UNROLL
  for (int i = 0; i < kRows * kFastVectors; ++i) {
    const int row = i / kFastVectors, v = i % kFastVectors;
    F32 sum = load<F32>(sums + i * kLanes);
    sum += to_float(dots[row][v].sum) * (scales[v] * x[row].scale);
    store(sums + i * kLanes, sum);
  }
  if (!offsets) return;
  JQ_UNROLL
  for (int i = 0; i < kRows * kFastVectors; ++i) {
    F32 offset = load<F32>(offsets + i % kFastVectors * kLanes);
    store(sums + i * kLanes,
          load<F32>(sums + i * kLanes) + offset * x[i / kFastVectors].sums[span]);
  }
}

template <class Format, int kRows, int kSpans>
void multiply_rounded(const Weight& weight, const Activations& x, Range rows, Range outputs,
                      float* y) {
  constexpr int kStep = kFastVectors * kLanes;
  const Format format(*weight.spec);
  const int64_t width = outputs.end - outputs.begin, blocks = x.stride / kBlock;
  const int64_t height = kRows == 1 ? 1 : round_up(rows.end - rows.begin, kRows);
  constexpr int kBlocks = kRows == 1 ? kStreams : 1;
  const Words<Format::kWidth> words(weight, outputs, kBlocks);
  AffineReader<kWidestTile, kBlocks> affines(weight, outputs, kStep);
  alignas(64) float sums[kTileSums];  // [steps, height, kStep]
  memset(sums, 0, round_up(width, kStep) * height * sizeof(float));

  for (int64_t first = 0; first < blocks; first += kBlocks) {
    const int count = kBlocks == 1 ? 1 : smaller(kBlocks, blocks - first);
    Affine spans[kBlocks * kSpans];
    for (int span = 0; span < count * kSpans; ++span) {
      spans[span] = affines.at(first * kBlock + span * kBlock / kSpans);
    }
    const RoundedBlock* inputs = x.rounded + first * x.rounded_rows + rows.begin;
    const RoundedBlock held = *inputs;  // A copy can stay in registers.
    if (kRows * kBlocks == 1) inputs = &held;
    for (int64_t n = 0; n < width; n += kStep) {
      for (int block = 0; block < count; ++block) {
        U32 codes[kFastVectors][8];
        JQ_UNROLL
        for (int v = 0; v < kFastVectors; ++v) {
          const uint32_t* from = words.at(first + block, n + v * kLanes, v * kLanes >= kPanel);
          JQ_UNROLL
          for (int quad = 0; quad < 8; ++quad) codes[v][quad] = format.bytes(from, quad);
        }
        F32 scales[kSpans][kFastVectors];
        const float* offsets[kSpans];
        JQ_UNROLL
        for (int span = 0; span < kSpans; ++span) {
          const Affine& affine = spans[block * kSpans + span];
          offsets[span] = affine.offset ? affine.offset + n : nullptr;
          JQ_UNROLL
          for (int v = 0; v < kFastVectors; ++v) scales[span][v] = affine.scale.at(n + v * kLanes);
        }
        for (int64_t row = 0; row < height; row += kRows) {
          JQ_UNROLL
          for (int span = 0; span < kSpans; ++span) {
            accumulate_span<Format::kByteBits, kRows, 8 / kSpans>(
                codes, span, scales[span], offsets[span], inputs + block + row,
                sums + n * height + row * kStep);
          }
        }
      }
    }
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* to = y + row * weight.spec->outputs + outputs.begin;
    const float* from = sums + (row - rows.begin) * kStep;
    int64_t n = 0;
    for (; n + kStep <= width; n += kStep) memcpy(to + n, from + n * height, kStep * sizeof(float));
    if (n < width) memcpy(to + n, from + n * height, (width - n) * sizeof(float));
  }
}

template <class Format>
void multiply_fast(const Weight& weight, const Activations& x, Range rows, Range outputs,
                   float* y) {
  constexpr decltype(&multiply_fast<Format>) kLoops[2][2] = {
      {multiply_rounded<Format, 1, 1>, multiply_rounded<Format, 1, 2>},
      {multiply_rounded<Format, kRowStep, 1>, multiply_rounded<Format, kRowStep, 2>}};
  kLoops[x.rows > 1][weight.group % kBlock != 0](weight, x, rows, outputs, y);
}

}  // namespace
}  // namespace jquant

#endif
