// The loads and stores of vectors in each tensor dtype.
#pragma once

#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "lanes.h"

typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES)));

// Typed unaligned access. Unlike memcpy, it tells the compiler that a store leaves pointers and sizes alone.
typedef float LooseVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t LooseHalfBits __attribute__((vector_size(2 * LANES), aligned(2)));

typedef float float32;
enum class bfloat16 : uint16_t {};
enum class float16 : uint16_t {};

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE float sum(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[LANES / 4];
  memcpy(quads, &v, sizeof v);
  UNROLL for (int i = 1; i < LANES / 4; i++) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// GCC splits these two conversions into halves on x86, where each has an instruction or two of its own.
INLINE Bits widen(HalfBits h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

INLINE HalfBits narrow(Bits b) {
#if defined(__AVX512F__)
  return (HalfBits)_mm512_cvtepi32_epi16((__m512i)b);
#elif defined(__AVX2__)
  return (HalfBits)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)b), _mm256_extracti128_si256((__m256i)b, 1));
#else
  return __builtin_convertvector(b, HalfBits);
#endif
}

// The nearest value of a streams' dtype, ties to even. A NaN is cut short, lest it carry into the sign.
INLINE Vec rounded(Vec v, float32) { return v; }
INLINE Vec rounded(Vec v, bfloat16) {
  Bits b = (Bits)v;
  return (Vec)((b + ((0x7fff + (b >> 16 & 1)) & (Bits)(v == v))) & 0xffff0000);
}

// The same bits for magnitudes from 2⁻¹²⁶ to 2¹¹¹, in half the work: beside a value 2¹⁶ times as large, float32 keeps
// what bfloat16 does. A replay can take it, since streams beyond that have long overflowed their norm.
INLINE Vec rounded_again(Vec v, float32) { return v; }
INLINE Vec rounded_again(Vec v, bfloat16) {
  Vec large = (Vec)((Bits)v & 0x7f800000) * 0x1.8p16f;
  return (v + large) - large;
}

INLINE Vec load(const float* p) { return *(const LooseVec*)p; }
INLINE Vec load(const bfloat16* p) { return (Vec)(widen(*(const LooseHalfBits*)p) << 16); }
INLINE Vec load(const float16* p) {
  Bits h = widen(*(const LooseHalfBits*)p), magnitude = (h & 0x7fff) << 13;
  Bits finite = (Bits)((Vec)magnitude * 0x1p112f);  // moves the exponent's bias from 15 to 127
  return (Vec)(where((h & 0x7c00) == 0x7c00, magnitude | 0x7f800000, finite) | (h & 0x8000) << 16);
}

INLINE HalfBits bfloat16_bits(Vec v) { return narrow((Bits)rounded(v, bfloat16{}) >> 16); }

INLINE void store(float* p, Vec v) { *(LooseVec*)p = v; }
INLINE void store(bfloat16* p, Vec v) { *(LooseHalfBits*)p = bfloat16_bits(v); }
INLINE void store(float16* p, Vec v) {
  Bits b = (Bits)v & 0x7fffffff;
  Bits normal = (b - (112 << 23) + 0xfff + (b >> 13 & 1)) >> 13;
  Bits subnormal = (Bits)((Vec)b + 0.5f) & 0x7ff;  // beside 0.5, float32 steps by float16's least value
  Bits h = where((Vec)b < 0x1p-14f, subnormal, normal);
  h = where((Vec)b >= 65520.0f, Bits{} + 0x7c00, h);
  h = where(v == v, h, Bits{} + 0x7e00);
  *(LooseHalfBits*)p = narrow(h | ((Bits)v >> 16 & 0x8000));
}

// A store that passes the caches by, so the line is not read first. `p` is aligned to a vector.
template <class T>
INLINE void store_uncached(T* p, Vec v) {
  store(p, v);
}
#if defined(__AVX512F__)
INLINE void store_uncached(float* p, Vec v) { _mm512_stream_ps(p, (__m512)v); }
INLINE void store_uncached(bfloat16* p, Vec v) { _mm256_stream_si256((__m256i*)p, (__m256i)bfloat16_bits(v)); }
#elif defined(__AVX2__)
INLINE void store_uncached(float* p, Vec v) { _mm256_stream_ps(p, (__m256)v); }
INLINE void store_uncached(bfloat16* p, Vec v) { _mm_stream_si128((__m128i*)p, (__m128i)bfloat16_bits(v)); }
#endif

#if defined(__AVX2__)
constexpr bool HAS_UNCACHED_STORES = true;
INLINE void finish_uncached_stores() { _mm_sfence(); }
#else
constexpr bool HAS_UNCACHED_STORES = false;
INLINE void finish_uncached_stores() {}
#endif

// A step along a row: `VECTORS` whole vectors.
template <int U, bool UNCACHED = false>
struct Whole {
  static constexpr int VECTORS = U;
  template <class T>
  INLINE Vec get(const T* p) const {
    return load(p);
  }
  template <class T>
  INLINE void put(T* p, Vec v) const {
    UNCACHED ? store_uncached(p, v) : store(p, v);
  }
};

// A step at the end of a row: up to one vector. The lanes past the end read as zero and are never written.
struct Edge {
  static constexpr int VECTORS = 1;
  int count;
  template <class T>
  NOINLINE static void copy(T* to, const T* from, int count) {
    memcpy(to, from, count * sizeof(T));
  }
  template <class T>
  INLINE Vec get(const T* p) const {
    if (count == LANES) return load(p);
    T padded[LANES] = {};
    copy(padded, p, count);
    return load(padded);
  }
  template <class T>
  INLINE void put(T* p, Vec v) const {
    if (count == LANES) return store(p, v);
    T padded[LANES];
    store(padded, v);
    copy(p, padded, count);
  }
};

// Calls body(column, step) along a row, U vectors at a time while they last. `uncached` is for its `put`s.
template <int U, class Body>
INLINE void along(int64_t width, bool uncached, Body body) {
  int64_t column = 0;
  if (uncached)
    for (; column + U * LANES <= width; column += U * LANES) body(column, Whole<U, true>{});
  for (; column + U * LANES <= width; column += U * LANES) body(column, Whole<U>{});
  for (; column < width; column += LANES) body(column, Edge{(int)lesser(LANES, width - column)});
}
