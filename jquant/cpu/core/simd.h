// The thin layer over each instruction set. The rest is written once, in vector extensions.
//
// These headers are compiled once per instruction set, so all in them has internal linkage, and
// they use no standard library template that the linker could share between two sets.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_UNROLL _Pragma("GCC unroll 32")
#if defined(__clang__)
#define JQ_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JQ_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

namespace jquant {
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint64_t U64 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(2 * kLanes)));
typedef uint8_t U8 __attribute__((vector_size(kLanes)));
typedef int8_t I8 __attribute__((vector_size(kLanes)));

template <class Vector>
JQ_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

JQ_INLINE void store(float* to, F32 vector) { memcpy(to, &vector, sizeof vector); }
JQ_INLINE F32 splat(float value) { return value - F32{}; }
JQ_INLINE I32 splat(int32_t value) { return value - I32{}; }
JQ_INLINE F32 to_float(I32 vector) { return __builtin_convertvector(vector, F32); }

// The second operand wins if either is NaN.
JQ_INLINE F32 minimum(F32 a, F32 b) { return a < b ? a : b; }
JQ_INLINE F32 maximum(F32 a, F32 b) { return a > b ? a : b; }

// Every second lane of a, and then of b.
template <int kFirst, int... kLane>
JQ_INLINE F32 alternate(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return JQ_SHUFFLE(I32, a, b, (2 * kLane + kFirst)...);
}

// Combines neighbouring lanes, and packs two vectors into one, until one is left. Of kLanes
// vectors, lane i then combines all of vector i. Spoils the vectors.
template <int kCount, class Combine>
JQ_INLINE F32 reduce_each(F32 (&vectors)[kCount], Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  JQ_UNROLL
  for (int count = kCount / 2; count > 0; count /= 2) {
    JQ_UNROLL
    for (int i = 0; i < count; ++i) {
      const F32 a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = combine(alternate<0>(a, b, lanes), alternate<1>(a, b, lanes));
    }
  }
  return vectors[0];
}

template <int kCount>
JQ_INLINE F32 sum_each(F32 (&vectors)[kCount]) {
  return reduce_each(vectors, [](F32 a, F32 b) { return a + b; });
}

// Adding this to a small float leaves its nearest integer in the low bits.
constexpr float kRounder = 1.5f * (1 << 23);

// Decodes the low bits of each lane as a float with a sign, an exponent and a mantissa. It makes
// no subnormal float32 on the way, since XLA's threads flush those to zero.
struct SmallFloat {
  SmallFloat(int bits, int mantissa_bits)
      : down(9 + mantissa_bits - bits),
        magnitude(((1u << (bits - 1)) - 1) << (23 - mantissa_bits)),
        rebias(uint32_t(128 - (1 << (bits - mantissa_bits - 2))) << 23),
        least_normal((F32)(U32{} + rebias + (1u << 23))) {}

  // `top` has the code in its highest bits; the lower ones are ignored.
  JQ_INLINE F32 operator()(U32 top) const {
    F32 normal = (F32)(((top >> down) & magnitude) + rebias);
    F32 value = minimum(normal, normal * 2 - least_normal);
    return (F32)((U32)value | (top & 0x80000000u));
  }

  int down;
  uint32_t magnitude, rebias;
  F32 least_normal;
};

#if defined(__AVX512BW__)

// GCC 12 warns falsely about the undefined vectors in the unmasked forms.
constexpr __mmask16 kAll = 0xFFFF;
JQ_INLINE U32 widen(U16 v) { return (U32)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)v); }
JQ_INLINE U32 widen(U8 v) { return (U32)_mm512_maskz_cvtepu8_epi32(kAll, (__m128i)v); }
JQ_INLINE I32 widen(I8 v) { return (I32)_mm512_maskz_cvtepi8_epi32(kAll, (__m128i)v); }
JQ_INLINE U16 to_halves(I8 v) { return (U16)_mm256_cvtepi8_epi16((__m128i)v); }
JQ_INLINE F32 from_half(U16 v) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)v); }

constexpr bool kCheapLookup = true, kCheapHalves = true;
// Reads a table of 16 at the low four bits of each lane.
JQ_INLINE F32 lookup(const float* table, U32 index) {
  return _mm512_maskz_permutexvar_ps(kAll, (__m512i)index, load<F32>(table));
}
JQ_INLINE U32 lookup(const uint8_t* table, U32 nibbles) {
  __m512i repeated = _mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(table));
  return (U32)_mm512_shuffle_epi8(repeated, (__m512i)nibbles);
}

#elif defined(__AVX2__)

JQ_INLINE U32 widen(U16 v) { return (U32)_mm256_cvtepu16_epi32((__m128i)v); }
JQ_INLINE U32 widen(U8 v) { return (U32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v)); }
JQ_INLINE I32 widen(I8 v) { return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)v)); }
JQ_INLINE U16 to_halves(I8 v) { return (U16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)v)); }
JQ_INLINE F32 from_half(U16 v) { return _mm256_cvtph_ps((__m128i)v); }

constexpr bool kCheapLookup = false, kCheapHalves = true;
JQ_INLINE F32 lookup(const float* table, U32 index) {
  F32 low = _mm256_permutevar8x32_ps(load<F32>(table), (__m256i)index);
  F32 high = _mm256_permutevar8x32_ps(load<F32>(table + 8), (__m256i)index);
  return _mm256_blendv_ps(low, high, (F32)(index << 28));
}
JQ_INLINE U32 lookup(const uint8_t* table, U32 nibbles) {
  __m256i repeated = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (U32)_mm256_shuffle_epi8(repeated, (__m256i)nibbles);
}

#else

JQ_INLINE U32 widen(U16 v) { return __builtin_convertvector(v, U32); }
JQ_INLINE U32 widen(U8 v) { return __builtin_convertvector(v, U32); }
JQ_INLINE I32 widen(I8 v) { return __builtin_convertvector(v, I32); }
JQ_INLINE U16 to_halves(I8 v) { return __builtin_convertvector(v, U16); }
JQ_INLINE F32 from_half(U16 v) {
  U32 top = widen(v) << 16;
  F32 special = (F32)((top & 0x80000000u) | 0x7F800000u | ((top >> 3) & 0x007FE000u));
  return (top & 0x7C000000u) == 0x7C000000u ? special : SmallFloat(16, 10)(top);
}

constexpr bool kCheapLookup = false, kCheapHalves = false;
#if defined(__ARM_FEATURE_DOTPROD)
JQ_INLINE F32 lookup(const float* table, U32 index) {
  U32 bytes = (index & 15) * 0x04040404u + 0x03020100u;
  return (F32)vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), (uint8x16_t)bytes);
}
JQ_INLINE U32 lookup(const uint8_t* table, U32 nibbles) {
  return (U32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}
#else
JQ_INLINE F32 lookup(const float* table, U32 index) {
  index &= 15;
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
#endif

#endif

// ByteDot sums, in each lane, the products of four codes of kBits bits and four int8 activations.
// Where kSignedBytes, 8-bit codes must come with 128 taken off. `add` is told its turn, from 0.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define JQ_BYTE_DOT 1

template <int kBits, int kRows>
struct ByteDot {
  I32 sum;
  JQ_INLINE void add(U32 codes, const int32_t& quad, int /*turn*/, int /*turns*/) {
    const I32 x = splat(quad);
#if defined(__AVX512VNNI__)
    // Several rows do not fit in registers, and a broadcast is free only as an operand.
    if (kRows > 1) asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(quad));
    if (kRows == 1) sum = (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#elif defined(__AVXVNNI__)
    sum = (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
#else
    sum = (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#endif
  }
};
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kSignedBytes = true;
#else
constexpr bool kSignedBytes = false;
#endif

#elif defined(__AVX2__)
#define JQ_BYTE_DOT 1

typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));

// `pair_products` takes unsigned codes, so a signed code hands its sign to the activation.
#if defined(__AVX512BW__)
JQ_INLINE Pairs pair_products(Bytes w, Bytes x) {
  return (Pairs)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}
JQ_INLINE U32 pair_sums(Pairs v) {
  return (U32)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1));
}
JQ_INLINE Bytes magnitude(Bytes w) { return (Bytes)_mm512_abs_epi8((__m512i)w); }
JQ_INLINE Bytes times_sign(Bytes x, Bytes w) { return w > 127 ? -x : x; }
#else
JQ_INLINE Pairs pair_products(Bytes w, Bytes x) {
  return (Pairs)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}
JQ_INLINE U32 pair_sums(Pairs v) {
  return (U32)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1));
}
JQ_INLINE Bytes magnitude(Bytes w) { return (Bytes)_mm256_abs_epi8((__m256i)w); }
JQ_INLINE Bytes times_sign(Bytes x, Bytes w) {
  return (Bytes)_mm256_sign_epi8((__m256i)x, (__m256i)w);
}
#endif

// GCC would put off integer additions until all their terms are made, and spill each of those.
template <class Vector>
JQ_INLINE void keep_order(Vector& sum) {
  asm("" : "+v"(sum));
}

template <int kBits, int kRows>
struct ByteDot {
  I32 sum;
  Pairs pairs{};
  JQ_INLINE void add(U32 codes, const int32_t& quad, int turn, int turns) {
    // So many sums of two products fit in int16.
    constexpr int kRun = kBits == 8 ? 1 : 128 >> kBits;
    Bytes w = (Bytes)codes, v = (Bytes)splat(quad);
    Pairs products =
        kBits == 8 ? pair_products(magnitude(w), times_sign(v, w)) : pair_products(w, v);
    pairs = turn % kRun == 0 ? products : pairs + products;
    if ((turn + 1) % kRun == 0 || turn + 1 == turns) {
      // It must wrap, as a NaN among the activations starts the sum at INT32_MIN.
      sum = (I32)((U32)sum + pair_sums(pairs));
      keep_order(sum);
    } else {
      keep_order(pairs);
    }
  }
};
constexpr bool kSignedBytes = true;

#endif

}  // namespace
}  // namespace jquant
