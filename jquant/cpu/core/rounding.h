// Rounds activations to int8, with a scale for each block of 32. A block that holds int8 codes
// already keeps them, which is how activations rounded elsewhere get integer products.
#pragma once

#include "codes.h"

namespace jquant {
namespace {

typedef uint8_t HalfBlock __attribute__((vector_size(kHalf)));

template <int kPlane, int... kByte>
JQ_INLINE HalfBlock as_quads(HalfBlock bytes, std::integer_sequence<int, kByte...>) {
  return JQ_SHUFFLE(HalfBlock, bytes, bytes, input_of(kPlane, kByte / 4, kByte % 4)...);
}

// The largest magnitude of each block. Compared as integers, NaN is the largest of all.
JQ_INLINE F32 peaks_of(const float* const (&blocks)[kLanes]) {
  auto larger_bits = [](F32 a, F32 b) { return (F32)((I32)a > (I32)b ? (I32)a : (I32)b); };
  F32 peaks[kLanes] = {};
  JQ_UNROLL
  for (int block = 0; block < kLanes; ++block) {
    JQ_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      peaks[block] = larger_bits(peaks[block], (F32)(load<I32>(blocks[block] + i) & INT32_MAX));
    }
  }
  return reduce_each(peaks, larger_bits);
}

// Whether a block has only whole numbers. It is judged rightly if they are small.
JQ_INLINE bool is_whole(const float* block) {
  if (block[0] + kRounder - kRounder != block[0]) return false;
  I32 broken = {};
  JQ_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const F32 values = load<F32>(block + i);
    broken |= values + kRounder - kRounder != values;
  }
  const I32 none = {};
  return memcmp(&broken, &none, sizeof none) == 0;
}

// What a weight's format needs folded into the activations.
struct Rounding {
  int zero_byte;
  float byte_step;
  bool by_halves;
};

// Up to kLanes blocks at once, so that every division and sum is a whole vector's.
template <int kPlane>
JQ_INLINE void round_blocks(const float* x, int64_t count, Rounding how, RoundedBlock* to,
                            int64_t stride) {
  const float* blocks[kLanes];
  for (int block = 0; block < kLanes; ++block)
    blocks[block] = x + smaller(block, count - 1) * kBlock;
  F32 peaks = peaks_of(blocks);
  for (int block = 0; block < count; ++block) {
    if (is_whole(blocks[block]) && peaks[block] < 127) peaks[block] = 127;
  }
  const F32 steps = peaks / 127;
  const F32 per_step = peaks > 1e-36f ? 127 / peaks : F32{};

  uint8_t bytes[kLanes][kBlock];
  F32 sums[2][kLanes];
  for (int block = 0; block < kLanes; ++block) {
    F32 halves[2] = {};
    JQ_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      const F32 shifted = load<F32>(blocks[block] + i) * per_step[block] + kRounder;
      // In one step, GCC narrows lane by lane.
      const U8 low_bytes = __builtin_convertvector(__builtin_convertvector((U32)shifted, U16), U8);
      memcpy(&bytes[block][i], &low_bytes, sizeof low_bytes);
      halves[i / kHalf] += shifted - kRounder;
    }
    sums[0][block] = halves[0], sums[1][block] = halves[1];
  }
  F32 totals[2] = {sum_each(sums[0]), sum_each(sums[1])};
  if (!how.by_halves) totals[0] += totals[1];

  for (int block = 0; block < count; ++block, to += stride) {
    to->scale = steps[block] * how.byte_step;
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const HalfBlock quads = as_quads<kPlane>(load<HalfBlock>(&bytes[block][half * kHalf]),
                                               std::make_integer_sequence<int, kHalf>{});
      memcpy(to->quads + 4 * half, &quads, sizeof quads);
      to->corrections[half] =
          __builtin_convertvector(totals[half] * float(-how.zero_byte), I32)[block];
      to->sums[half] = (totals[half] * steps)[block];
    }
  }
}

#if JQ_BYTE_DOT
template <class Format>
void round_rows(const Weight& weight, const Activations& x, Range rows) {
  const jq_spec& spec = *weight.spec;
  const bool table = spec.kind == JQ_TABLE;
  const int lowered = kSignedBytes && Format::kByteBits == 8 ? 128 : 0;
  const Rounding how = {(table ? 128 : int(spec.zero_code)) - lowered,
                        table ? float(spec.byte_step) : 1, weight.group % kBlock != 0};
  const int64_t blocks = x.stride / kBlock;
  for (int64_t row = rows.begin; row < smaller(rows.end, x.rows); ++row) {
    for (int64_t block = 0; block < blocks; block += kLanes) {
      round_blocks<Format::kPlane>(x.values + row * x.stride + block * kBlock,
                                   smaller(blocks - block, kLanes), how,
                                   x.rounded + block * x.rounded_rows + row, x.rounded_rows);
    }
  }
  for (int64_t row = larger(rows.begin, x.rows); row < rows.end; ++row) {
    for (int64_t block = 0; block < blocks; ++block) x.rounded[block * x.rounded_rows + row] = {};
  }
}
#endif

}  // namespace
}  // namespace jquant
