// Attention of one token over a piece of the cache.
#pragma once

#include "grids.h"

namespace jquant {
namespace {

constexpr float kNoScore = -1e30f;

// e^x for x <= 0, to about one part in ten million.
JQ_INLINE F32 exp_negative(F32 x) {
  const F32 bounded = maximum(splat(-87.0f), x);
  const F32 shifted = bounded * 1.44269504f + kRounder, power = shifted - kRounder;
  const F32 rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;
  F32 series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  JQ_UNROLL
  for (int i = 0; i < 7; ++i) series = series * rest + kTerms[i];
  return x < -87.0f ? F32{} : series * (F32)(((U32)shifted + 127) << 23);
}

JQ_INLINE F32 soft_capped(F32 x, float cap) {
  const F32 ratio = x / cap, decay = exp_negative(-2 * maximum(ratio, -ratio));
  const F32 size = cap * (1 - decay) / (1 + decay);
  return ratio < 0 ? -size : size;
}

// An e4m3 code is read as the float16 of the same fields, which is 256 times smaller.
template <int kDtype>
JQ_INLINE F32 load_cached(const char* from) {
  if constexpr (kDtype == JQ_E4M3) return from_half(to_halves(load<I8>(from)) << 7 & 0xBFFF);
  return load_floats<kDtype>(from);
}

// What multiplies the 8-bit codes of kLanes positions from `first`; zero past the end.
template <int kDtype>
JQ_INLINE F32 steps_of(const float* peaks, int64_t first, int64_t length) {
  constexpr float kPerPeak = kDtype == JQ_I8 ? 1.0f / 127 : 256.0f / 448;
  if (first + kLanes <= length) return load<F32>(peaks + first) * kPerPeak;
  F32 tail = {};
  memcpy(&tail, peaks + first, (length - first) * sizeof(float));
  return tail * kPerPeak;
}

// How many sums each head keeps in registers. Eight in all keep the units busy.
constexpr int sums_per_head(int heads) { return 4 * heads <= kRegisters * 3 / 4 ? 4 : 2; }

JQ_INLINE void fetch_rows(const char* rows, int64_t row_bytes, int64_t first, int count) {
  for (int64_t at = first * row_bytes; at < (first + count) * row_bytes; at += 64)
    prefetch(rows, at);
}

// Each head's products with kLanes positions from `first`. Positions past the end repeat the last.
// A key is converted once for all the heads.
template <int kDtype, int kHeads>
JQ_INLINE void multiply_keys(const AttentionPiece& piece, const float* queries, int64_t first,
                             F32 (&dots)[kHeads]) {
  constexpr int64_t kBytes = kDtypeBytes[kDtype];
  constexpr int kKeys = smaller(kLanes, kHeads > 2 ? sums_per_head(kHeads) : kRegisters / 4);
  const int64_t row_bytes = piece.depth * kBytes;
  F32 folded[kHeads][kLanes / kKeys];
  for (int t = 0; t < kLanes; t += kKeys) {
    if (piece.is_cold) {
      fetch_rows(piece.keys, row_bytes, first + t + 2 * kLanes, kKeys);
      fetch_rows(piece.values, row_bytes, first + t, kKeys);
    }
    const char* keys[kKeys];
    JQ_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      keys[k] = piece.keys + smaller(first + t + k, piece.length - 1) * row_bytes;
    }
    F32 sums[kHeads][kKeys] = {};
    for (int64_t d = 0; d < piece.depth; d += kLanes) {
      JQ_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const F32 key = load_cached<kDtype>(keys[k] + d * kBytes);
        JQ_UNROLL
        for (int head = 0; head < kHeads; ++head) {
          sums[head][k] += load<F32>(queries + head * piece.depth + d) * key;
        }
      }
    }
    JQ_UNROLL
    for (int head = 0; head < kHeads; ++head) folded[head][t / kKeys] = sum_each(sums[head]);
  }
  JQ_UNROLL
  for (int head = 0; head < kHeads; ++head) dots[head] = sum_each(folded[head]);
}

// Turns scores into weights, and writes the top score and the weights' sum to `totals`.
JQ_INLINE void weigh(float* scores, int64_t length, float* totals) {
  F32 tops = splat(kNoScore), sums = {};
  for (int64_t t = 0; t < length; t += kLanes) tops = maximum(tops, load<F32>(scores + t));
  float top = kNoScore, sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (int64_t t = 0; t < length; t += kLanes) {
    F32 weights = exp_negative(load<F32>(scores + t) - top);
    store(scores + t, weights);
    sums += weights;
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  totals[0] = top, totals[1] = sum;
}

template <int kDtype, int kHeads, int kVectors>
JQ_INLINE void mix_values(const AttentionPiece& piece, const float (*weights)[kPiece], int64_t d,
                          float* partial) {
  constexpr int64_t kBytes = kDtypeBytes[kDtype];
  F32 sums[kHeads][kVectors] = {};
  for (int64_t t = 0; t < piece.length; ++t) {
    if (t < piece.next_length)
      fetch_rows(piece.next_keys + (t * piece.depth + d) * kBytes, kVectors * kLanes * kBytes, 0,
                 1);
    JQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      F32 value = load_cached<kDtype>(piece.values + (t * piece.depth + d + v * kLanes) * kBytes);
      JQ_UNROLL
      for (int head = 0; head < kHeads; ++head) sums[head][v] += value * weights[head][t];
    }
  }
  JQ_UNROLL
  for (int i = 0; i < kHeads * kVectors; ++i) {
    store(partial + i / kVectors * (piece.depth + 2) + d + i % kVectors * kLanes,
          sums[i / kVectors][i % kVectors]);
  }
}

// Up to four heads from `first` share each pass over the keys and the values.
template <int kDtype, int kHeads>
void attend_heads(const AttentionPiece& piece, int64_t first) {
  constexpr bool kRounded = kDtypeBytes[kDtype] == 1;
  alignas(64) float scores[kHeads][kPiece];
  uint8_t mask[kPiece] = {};
  memcpy(mask, piece.mask, piece.length);
  for (int64_t t = 0; t < piece.length; t += kLanes) {
    const I32 allowed = widen(load<U8>(mask + t)) != 0;
    F32 products[kHeads];
    multiply_keys<kDtype>(piece, piece.queries + first * piece.depth, t, products);
    JQ_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      F32 dots = products[head];
      if constexpr (kRounded) dots *= steps_of<kDtype>(piece.key_peaks, t, piece.length);
      if (piece.cap) dots = soft_capped(dots, piece.cap);
      store(scores[head] + t, allowed ? dots : splat(-__builtin_inff()));
    }
  }
  float* partial = piece.partial + first * (piece.depth + 2);
  for (int head = 0; head < kHeads; ++head) {
    weigh(scores[head], piece.length, partial + head * (piece.depth + 2) + piece.depth);
    for (int64_t t = 0; kRounded && t < piece.length; t += kLanes) {
      store(scores[head] + t,
            load<F32>(scores[head] + t) * steps_of<kDtype>(piece.value_peaks, t, piece.length));
    }
  }
  constexpr int kVectors = sums_per_head(kHeads);
  int64_t d = 0;
  for (; d + kVectors * kLanes <= piece.depth; d += kVectors * kLanes) {
    mix_values<kDtype, kHeads, kVectors>(piece, scores, d, partial);
  }
  for (; d < piece.depth; d += kLanes) mix_values<kDtype, kHeads, 1>(piece, scores, d, partial);
}

template <int kDtype>
void attend_as(const AttentionPiece& piece) {
  constexpr decltype(&attend_heads<kDtype, 1>) kLoops[] = {
      attend_heads<kDtype, 1>, attend_heads<kDtype, 2>, attend_heads<kDtype, 3>,
      attend_heads<kDtype, 4>};
  for (int64_t first = 0; first < piece.heads; first += 4) {
    kLoops[smaller(piece.heads - first, 4) - 1](piece, first);
  }
}

}  // namespace
}  // namespace jquant
