// From packed words to bytes and floats. layout.py describes the order of the words.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace jquant {
namespace {

constexpr int first_plane(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }

// Which of a block's inputs a byte of a quad belongs to.
constexpr int input_of(int plane, int quad, int byte) {
  int fields = 8 / plane;
  return quad / fields * 4 * fields + byte * fields + quad % fields;
}

// A quad of the plane that starts at word kWord, moved to bit kTo of each byte.
template <int kWidth, int kWord, int kTo>
JQ_INLINE U32 plane_quad(const uint32_t* words, int quad) {
  constexpr int kFields = 8 / kWidth;
  constexpr uint32_t kMask = (((1u << kWidth) - 1) << kTo) * 0x01010101u;
  U32 word = load<U32>(words + (kWord + quad / kFields) * kPanel);
  int from = quad % kFields * kWidth;
  return (from >= kTo ? word >> (from - kTo) : word << (kTo - from)) & kMask;
}

// Decodes one block of kLanes outputs, whose first word is at `words`.
template <int kKind, int kBits>
struct Codes {
  static constexpr int kWidth = kBits, kPlane = first_plane(kBits);
  static constexpr bool kHasBytes = kKind != JQ_FLOAT, kHasHalves = kCheapHalves && !kHasBytes;
  static constexpr int kByteBits = kKind == JQ_TABLE ? 8 : kBits;

  explicit Codes(const jq_spec& spec)
      : small_float(kKind == JQ_FLOAT ? SmallFloat(kBits, spec.mantissa_bits) : SmallFloat(8, 3)),
        zero_code(spec.zero_code),
        exponent_bits(kBits - 1 - spec.mantissa_bits) {
    for (int i = 0; i < 16; ++i) {
      table[i] = spec.table[i % (1 << smaller(kBits, 4))];
      byte_table[i] = spec.bytes[i];
    }
  }

  // The low eight bits of four codes.
  static JQ_INLINE U32 quad(const uint32_t* words, int index) {
    U32 low = plane_quad<kPlane, 0, 0>(words, index);
    if constexpr (kBits == kPlane || kBits > 8) {
      return low;
    } else {
      return low | plane_quad<kBits - kPlane, kPlane, kPlane>(words, index);
    }
  }

  JQ_INLINE F32 value(const uint32_t* words, int index, int byte) const {
    constexpr bool kLookUp = kKind == JQ_TABLE || (kKind == JQ_INT && kBits <= 4 && kCheapLookup);
    U32 code = quad(words, index) >> 8 * byte;
    if constexpr (kBits == kPlane) {
      // One shift of the word does it, as the bits above the code are masked or ignored later.
      constexpr int kFields = 8 / kBits;
      code = load<U32>(words + index / kFields * kPanel) >> (index % kFields * kBits + 8 * byte);
    }
    if constexpr (kLookUp) {
      return lookup(table, code);
    } else if constexpr (kKind == JQ_INT) {
      // As a float, these bits are 2^23 plus the code.
      return (F32)((code & ((1 << kBits) - 1)) | 0x4B000000u) - float((1 << 23) + zero_code);
    } else if constexpr (kBits <= 8) {
      return small_float(quad(words, index) << (32 - kBits - 8 * byte));
    } else {
      U32 high = plane_quad<kBits - 8, 8, 16 - kBits>(words, index) << (24 - 8 * byte);
      return small_float((high & ~0u << (40 - kBits)) | (code & 0xFF) << (32 - kBits));
    }
  }

  // Whether float16 holds every code, once divided by `half_gain`.
  static bool fits_halves(const jq_spec& spec) { return kBits - 1 - spec.mantissa_bits < 5; }

  float half_gain() const { return 1 << (16 - (1 << (exponent_bits - 1))); }

  // Bytes 0 and 2 of a quad, or 1 and 3, as two float16 in each lane.
  JQ_INLINE U32 halves(const uint32_t* words, int index, int odd) const {
    U32 top = quad(words, index);
    if constexpr (kBits <= 8) {
      top <<= 16 - kBits - 8 * odd;
    } else {
      const U32 high = plane_quad<4, 8, 4>(words, index) << (8 - 8 * odd);
      top = (high & 0xF000F000u) | ((odd ? top >> 4 : top << 4) & 0x0FFF0FFFu);
    }
    const uint32_t magnitude = ((1u << (kBits - 1)) - 1) << (11 - kBits + exponent_bits);
    return (U32)((Shorts)top >> (5 - exponent_bits)) & (0x8000 | magnitude) * 0x10001u;
  }

#if JQ_BYTE_DOT
  // Four codes as ByteDot takes them.
  JQ_INLINE U32 bytes(const uint32_t* words, int index) const {
    U32 codes = quad(words, index);
    if constexpr (kKind == JQ_TABLE) codes = lookup(byte_table, codes);
    return kSignedBytes && kByteBits == 8 ? codes ^ 0x80808080u : codes;
  }
#endif

  SmallFloat small_float;
  int zero_code, exponent_bits;
  float table[16];
  uint8_t byte_table[16];
};

// Finds the words of a tile's outputs, and fetches them ahead of their use. The tile is read in
// passes over its outputs, with `streams` blocks in each.
template <int kBits>
class Words {
 public:
  Words(const Weight& weight, Range outputs, int streams = 1)
      : first_(weight.codes + outputs.begin * kBits),
        stride_(round_up(weight.spec->outputs, kPanel) * kBits),
        last_(round_up(outputs.end, kPanel) - outputs.begin - kLanes) {
    const int64_t width = last_ + kLanes, pass = streams * stride_ * 4;
    const int64_t lead = round_up(kFetchAhead / (streams * kBits * 4), kPanel);  // In outputs.
    ahead_ = lead / width * pass + lead % width * kBits * 4;
    wrap_ = width - lead % width;
    wrapped_ = ahead_ + pass - width * kBits * 4;
  }

  // `output` is a multiple of kLanes. One past the padding repeats the last ones, so that loops
  // need no tail.
  JQ_INLINE const uint32_t* at(int64_t block, int64_t output, bool may_overrun) const {
    const uint64_t held = may_overrun ? smaller(output, last_) : output;
    const uint64_t lane = kLanes == kPanel ? 0 : held % kPanel;
    const uint32_t* words = first_ + block * stride_ + (held - lane) * kBits;
    if (lane == 0) {
      const int64_t ahead = output < wrap_ ? ahead_ : wrapped_;
      JQ_UNROLL
      for (int line = 0; line < kBits; ++line) prefetch(words, ahead + 64 * line);
    }
    return words + lane;
  }

 private:
  static constexpr int64_t kFetchAhead = 8192;  // Bytes.
  const uint32_t* first_;
  int64_t stride_, last_;
  int64_t ahead_, wrap_, wrapped_;  // From the output `wrap_` on, the fetch is of the next pass.
};

}  // namespace
}  // namespace jquant
