// x86-64 with AVX-512, and with VNNI and bf16 products where the build allows them. simd.h lists what belongs here.
#pragma once
#include "x86.h"

constexpr int LANES = 16;
constexpr int VECTORS = 4;
#ifdef __AVX512VNNI__
constexpr bool PAIRS_SATURATE = false;
#else
constexpr bool PAIRS_SATURATE = true;  // As avx2.h explains.
#endif
constexpr int BYTE_BIAS = 0;

#include "vectors.h"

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
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(activations), "v"(weights));
#else
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)activations, (__m512i)weights);
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
#endif
  return sum;
}
INLINE void evens_first(uint8_t* bytes) {
  const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  write(bytes, _mm_shuffle_epi8(read<__m128i>(bytes), order));
}

#ifdef __AVX512BF16__
#define HAS_BF16
INLINE Halves to_halves(Floats value) { return (Halves)_mm512_cvtneps_pbh(value); }
INLINE Floats dot_halves(Floats sum, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif
