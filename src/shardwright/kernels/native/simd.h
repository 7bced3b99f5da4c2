// Vectors for AVX2 and AVX-512. Everything that depends on the instruction set is in this file.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

using i64 = int64_t;
using Word = int32_t;   // One fp32, two bf16, four int8 or eight int4 values, consecutive along a product's sum.
using Half = uint16_t;  // bf16

#ifdef __AVX512VNNI__
constexpr int LANES = 16, VECTORS = 4;
constexpr bool PAIRS_SATURATE = false;
#else
constexpr int LANES = 8, VECTORS = 2;
// dot_bytes adds two neighbouring products in 16 bits. It is exact only while the two unsigned bytes sum to at most
// 258, or the two signed ones to between -128 and 128. Quantising to suit that is 1.4 times as fast as avoiding it.
constexpr bool PAIRS_SATURATE = true;
#endif
constexpr int PANEL = LANES * VECTORS;  // The outputs that one tile computes.

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Narrow __attribute__((vector_size(LANES)));

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// The first `count` lanes; the others read as zero and are not written.
template <class Vector>
INLINE Vector read(const void* from, i64 count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    Vector whole;
    __builtin_memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part = {};
  if (count > 0) memcpy(&part, from, count * sizeof part / LANES);
  return part;
}

template <class Vector>
INLINE void write(void* to, Vector value, i64 count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    __builtin_memcpy(to, &value, sizeof value);
  } else if (count > 0) {
    Vector part = value;
    memcpy(to, &part, count * sizeof part / LANES);
  }
}

INLINE Floats all(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats absolute(Floats value) { return (Floats)((Ints)value & 0x7fffffff); }
// Each lane plus its neighbour in dot_bytes' pairs.
INLINE Floats pair_sums(Floats value) { return value + (Floats)((Pairs)value << 32 | (Pairs)value >> 32); }
// bf16, rounded to nearest even, in the high half of each lane.
INLINE Bits rounded_bits(Floats value) { return ((Bits)value + 0x7fff + ((Bits)value >> 16 & 1)) & 0xffff0000; }

#ifdef __AVX512VNNI__
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float sum_of(Floats value) { return _mm512_reduce_add_ps(value); }
INLINE float max_of(Floats value) { return _mm512_reduce_max_ps(value); }
INLINE Ints nearest(Floats value) { return (Ints)_mm512_cvtps_epi32(value); }
INLINE Narrow to_bytes(Ints value) { return __builtin_convertvector(value, Narrow); }
INLINE Ints widen(Halves value) { return (Ints)_mm512_cvtepu16_epi32((__m256i)value); }
INLINE Ints widen_bytes(const void* from) { return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Floats round_down(Floats value) { return _mm512_roundscale_ps(value, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC); }
INLINE Floats times_two_to(Floats value, Floats power) { return _mm512_scalef_ps(value, power); }
INLINE Ints dot_bytes(Ints sum, Ints activations, Ints weights) {
  // As assembly, because GCC before 13 copies the accumulator around each use of the intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(activations), "v"(weights));
  return sum;
}
#else
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE float sum_of(Floats value) {
  __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
INLINE float max_of(Floats value) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  return std::max({four[0], four[1], four[2], four[3]});
}
INLINE Ints nearest(Floats value) { return (Ints)_mm256_cvtps_epi32(value); }
INLINE Narrow to_bytes(Ints value) {
  const __m256i lows = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
  return (Narrow)_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1)));
}
INLINE Ints widen(Halves value) { return (Ints)_mm256_cvtepu16_epi32((__m128i)value); }
INLINE Ints widen_bytes(const void* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Floats round_down(Floats value) { return _mm256_floor_ps(value); }
INLINE Floats times_two_to(Floats value, Floats power) { return (Floats)((Ints)value + (nearest(power) << 23)); }
INLINE Ints dot_bytes(Ints sum, Ints activations, Ints weights) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)activations, (__m256i)weights);
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sum;
}
#endif

#ifdef __AVX512BF16__
INLINE Halves to_halves(Floats value) { return (Halves)_mm512_cvtneps_pbh(value); }
INLINE Floats dot_halves(Floats sum, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
INLINE Halves to_halves(Floats value) { return __builtin_convertvector(rounded_bits(value) >> 16, Halves); }
INLINE Floats dot_halves(Floats sum, Ints a, Ints b) {
  sum += (Floats)(a & -65536) * (Floats)(b & -65536);
  return sum + (Floats)(a << 16) * (Floats)(b << 16);
}
#endif

INLINE Floats load(const float* from, i64 count = LANES) { return read<Floats>(from, count); }
INLINE Floats load(const Half* from, i64 count = LANES) { return (Floats)(widen(read<Halves>(from, count)) << 16); }
INLINE void store(float* to, Floats value, i64 count = LANES) { write(to, value, count); }
INLINE void store(Half* to, Floats value, i64 count = LANES) { write(to, to_halves(value), count); }

// 2^x for x <= 0, as precise as type T can show. For bytes it is scaled by `top`, which it never exceeds.
template <class T>
INLINE Floats two_to(Floats x, float top = 1) {
  x = larger(all(-100.f), x);  // Smaller results would become denormal, and slow, in the products that follow.
  Floats whole = round_down(x), f = x - whole, p;
  if constexpr (sizeof(T) == 1) {
    p = (0.3398f * top * f + 0.6602f * top) * f + top;
  } else if constexpr (sizeof(T) == 2) {
    p = ((0.0780245f * f + 0.2260672f) * f + 0.6958335f) * f + 0.9999252f;
  } else {
    p = ((0.0018775767f * f + 0.0089893397f) * f + 0.055826318f) * f + 0.24015361f;
    p = (p * f + 0.69315308f) * f + 0.99999994f;
  }
  return times_two_to(p, whole);
}

// The exact GELU, by Abramowitz and Stegun's formula 7.1.26 for erf, which errs by at most 1.5e-7.
INLINE Floats gelu(Floats x) {
  Floats size = absolute(x), t = 1.f / (1.f + 0.23164189f * size);
  Floats p = ((((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f) * t;
  return larger(Floats{}, x) - size * p * two_to<float>(x * x * -0.72134752f);
}

// This thread's working memory, aligned to a cache line. Each call ends the use of the last.
static inline float* scratch(i64 count) {
  static thread_local std::vector<float> memory;
  if ((i64)memory.size() < count + 16) memory = std::vector<float>(count + 16);
  return (float*)round_up((i64)memory.data(), 64);
}
