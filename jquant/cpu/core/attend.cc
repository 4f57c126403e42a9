// Checks a call of jq_attend, cuts the filled part of the cache into pieces, and joins them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "checks.h"
#include "kernels.h"
#include "pool.h"

namespace jquant {
namespace {

// Tokens that a thread takes at a time. With too few for that, the threads share their pieces.
int64_t tokens_at_once(int64_t tokens) {
  const int64_t share = tokens / (4 * thread_count());
  return share ? smaller(share, 8) : tokens;
}

const char* check(const jq_attention& a) {
  for (int64_t size : {a.batch, a.tokens, a.heads, a.kv_heads, a.length, a.depth}) {
    if (!is_size(size)) return "a size is out of range";
  }
  if (a.heads % a.kv_heads || a.depth % 16) return "the heads have an unsupported shape";
  if (!within(a.dtype, JQ_F32, JQ_E4M3) && a.dtype != JQ_I8) return "the cache has an unknown type";
  const int64_t peak_bytes = kDtypeBytes[a.dtype] == 1 ? 4 : 0;
  const bool fits =
      holds(a.queries.bytes, {a.batch, a.tokens, a.heads, a.depth, 4}) &&
      holds(a.keys.bytes, {a.batch, a.kv_heads, a.length, a.depth, kDtypeBytes[a.dtype]}) &&
      a.values.bytes == a.keys.bytes &&
      holds(a.key_peaks.bytes, {a.batch, a.kv_heads, a.length, peak_bytes}) &&
      a.value_peaks.bytes == a.key_peaks.bytes && (a.cap.bytes == 0 || a.cap.bytes == 4) &&
      (a.sinks.bytes == 0 || holds(a.sinks.bytes, {a.heads, 4})) &&
      holds(a.mask.bytes, {a.batch, a.tokens, a.length});
  return fits ? nullptr : "a buffer has the wrong size";
}

// From the first position that the mask allows to the last.
Range filled(const uint8_t* mask, int64_t length) {
  Range range = {0, length};
  constexpr uint8_t kNone[32] = {};
  while (range.end >= 32 && !std::memcmp(mask + range.end - 32, kNone, 32)) range.end -= 32;
  while (range.end > 0 && !mask[range.end - 1]) --range.end;
  while (range.begin < range.end && !mask[range.begin]) ++range.begin;
  return range;
}

const float* peaks_from(jq_buffer peaks, int64_t slot) {
  return peaks.bytes ? static_cast<const float*>(peaks.data) + slot : nullptr;
}

float float_at(jq_buffer buffer, int64_t index, float otherwise) {
  return buffer.bytes ? static_cast<const float*>(buffer.data)[index] : otherwise;
}

// Adds the pieces of each token's heads of keys and values, and where each head's pieces end.
void cut(const jq_attention& a, Range tokens, std::vector<AttentionPiece>& pieces,
         std::vector<size_t>& ends) {
  const int64_t sharing = a.heads / a.kv_heads, row_bytes = a.depth * kDtypeBytes[a.dtype];
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const uint8_t* mask = static_cast<const uint8_t*>(a.mask.data) + token * a.length;
    const float* queries = static_cast<const float*>(a.queries.data) + token * a.heads * a.depth;
    const Range range = filled(mask, a.length);
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      for (int64_t t = range.begin; t < range.end; t += kPiece) {
        const int64_t slot = (token / a.tokens * a.kv_heads + head) * a.length + t;
        const int64_t at = slot * row_bytes;
        pieces.push_back(
            {queries + head * sharing * a.depth, static_cast<const char*>(a.keys.data) + at,
             static_cast<const char*>(a.values.data) + at, peaks_from(a.key_peaks, slot),
             peaks_from(a.value_peaks, slot), mask + t, sharing, a.depth, a.dtype,
             smaller(kPiece, range.end - t), float_at(a.cap, 0, 0), nullptr});
      }
      ends.push_back(pieces.size());
    }
  }
}

// The softmax over all of one query head's pieces. With no position allowed, it gives zeros.
void join(const AttentionPiece* begin, const AttentionPiece* end, int64_t head, int64_t depth,
          float sink, float* y) {
  const int64_t at = head * (depth + 2);
  float top = sink;
  for (auto* piece = begin; piece < end; ++piece) top = std::max(top, piece->partial[at + depth]);
  float total = std::exp(sink - top);
  std::fill_n(y, depth, 0.0f);
  for (auto* piece = begin; piece < end; ++piece) {
    const float* partial = piece->partial + at;
    const float weight = std::exp(partial[depth] - top);
    total += weight * partial[depth + 1];
    for (int64_t d = 0; d < depth; ++d) y[d] += weight * partial[d];
  }
  const float share = begin < end ? 1 / total : 0;
  for (int64_t d = 0; d < depth; ++d) y[d] *= share;
}

// Tokens that read the same keys run one after another, while those are in the cache.
std::vector<AttentionPiece> by_keys(std::vector<AttentionPiece> pieces) {
  std::sort(pieces.begin(), pieces.end(), [](auto& a, auto& b) { return a.keys < b.keys; });
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i].is_cold = i == 0 || pieces[i - 1].keys != pieces[i].keys;
    if (i == 0 || !pieces[i].is_cold) continue;
    pieces[i - 1].next_keys = pieces[i].keys, pieces[i - 1].next_length = pieces[i].length;
  }
  return pieces;
}

void attend(const jq_attention& a, Range tokens) {
  std::vector<AttentionPiece> pieces;
  std::vector<size_t> ends = {0};
  cut(a, tokens, pieces, ends);
  const int64_t sharing = a.heads / a.kv_heads, size = sharing * (a.depth + 2);
  const std::unique_ptr<float[]> partials(new float[pieces.size() * size]);
  for (size_t i = 0; i < pieces.size(); ++i) pieces[i].partial = &partials[i * size];

  const std::vector<AttentionPiece> ordered = by_keys(pieces);
  const Kernels& kernels = active_kernels();
  parallel_for(ordered.size(), [&](int64_t i) { kernels.attend(ordered[i]); });

  parallel_for(tokens.end - tokens.begin, [&](int64_t token) {
    for (int64_t head = token * a.heads; head < (token + 1) * a.heads; ++head) {
      join(pieces.data() + ends[head / sharing], pieces.data() + ends[head / sharing + 1],
           head % sharing, a.depth, float_at(a.sinks, head % a.heads, -INFINITY),
           a.y + (tokens.begin * a.heads + head) * a.depth);
    }
  });
}

}  // namespace
}  // namespace jquant

const char* jq_attend(const jq_attention* attention) try {
  if (const char* error = jquant::check(*attention)) return error;
  const int64_t tokens = attention->batch * attention->tokens;
  jquant::for_each_range(tokens, jquant::tokens_at_once(tokens),
                         [&](jquant::Range range) { jquant::attend(*attention, range); });
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
