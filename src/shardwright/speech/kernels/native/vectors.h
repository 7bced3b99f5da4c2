// Vector types, and what the compiler can do with them on any architecture. An architecture's file sets LANES and
// VECTORS, and then includes this.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

using i64 = int64_t;
using Word = int32_t;   // One fp32, two bf16, four int8 or eight int4 values, consecutive along a product's sum.
using Half = uint16_t;  // bf16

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
