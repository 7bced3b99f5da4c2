// x86-64 with AVX2 and FMA. simd.h lists what belongs here.
#pragma once
#include "x86.h"

constexpr int LANES = 8;
constexpr int VECTORS = 2;
// dot_bytes adds two neighbouring products in 16 bits. It is exact only while the two unsigned bytes sum to at most
// 258, or the two signed ones to between -128 and 128. Quantising to suit that is 1.4 times as fast as avoiding it.
constexpr bool PAIRS_SATURATE = true;
constexpr int BYTE_BIAS = 0;

#include "vectors.h"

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
INLINE void evens_first(uint8_t* bytes) {
  const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  write(bytes, _mm_shuffle_epi8(read<__m128i>(bytes), order));
}
