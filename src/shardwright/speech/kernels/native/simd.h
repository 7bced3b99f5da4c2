// The vector operations that kernels are written in. Instructions are named only in an architecture's own file:
//
//   LANES, VECTORS            The 32-bit lanes in a vector, and the vectors across a tile.
//   larger, smaller           Lane by lane. sum_of and max_of work across the lanes.
//   nearest, round_down       Rounding. times_two_to multiplies by a whole power of two.
//   to_bytes                  Each lane's low byte. widen and widen_bytes fill lanes from unsigned 16 and 8 bits.
//   evens_first               Reorders 16 bytes: in each eight, the even ones and then the odd ones.
//   dot_bytes                 Adds four products to each lane: an unsigned byte less BYTE_BIAS, times a signed byte.
//   PAIRS_SATURATE            Whether dot_bytes needs neighbouring bytes to be small together.
//   streams_past_caches       Whether data that is read once is best fetched without a place in the outer caches.
//   to_halves, dot_halves     bf16, for an architecture that defines HAS_BF16.
#pragma once

#if defined(__aarch64__)
#include "neon.h"
#elif defined(__AVX512BW__)
#include "avx512.h"
#else
#include "avx2.h"
#endif

#ifndef HAS_BF16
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

constexpr float LOG2_E = 1.44269504f;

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

INLINE Floats sigmoid(Floats x) {
  const Floats small = two_to<float>(absolute(x) * -LOG2_E);
  return (x < 0 ? small : all(1.f)) / (1.f + small);
}

// This thread's working memory, aligned to a cache line. Each call ends the use of the last.
static inline float* scratch(i64 count) {
  static thread_local std::vector<float> memory;
  if ((i64)memory.size() < count + 16) memory = std::vector<float>(count + 16);
  return (float*)round_up((i64)memory.data(), 64);
}
