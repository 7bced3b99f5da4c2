// 64-bit ARM with NEON and its dot products. simd.h lists what belongs here.
#pragma once
#include <arm_neon.h>

constexpr int LANES = 4;
constexpr int VECTORS = 4;
constexpr bool PAIRS_SATURATE = false;
// sdot takes signed bytes on both sides. Flipping an unsigned byte's top bit gives the signed byte that is 128 less.
constexpr int BYTE_BIAS = 128;

#include "vectors.h"

INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE float sum_of(Floats value) { return vaddvq_f32(value); }
INLINE float max_of(Floats value) { return vmaxvq_f32(value); }
INLINE Ints nearest(Floats value) { return vcvtnq_s32_f32(value); }
INLINE Narrow to_bytes(Ints value) {
  const uint8x8_t lows = vqtbl1_u8((uint8x16_t)value, vcreate_u8(0x0c080400));
  return (Narrow)vget_lane_u32((uint32x2_t)lows, 0);
}
INLINE Ints widen(Halves value) { return (Ints)vmovl_u16(value); }
INLINE Ints widen_bytes(const void* from) { return widen(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(from))))); }
INLINE Floats round_down(Floats value) { return vrndmq_f32(value); }
INLINE Floats times_two_to(Floats value, Floats power) { return (Floats)((Ints)value + (nearest(power) << 23)); }
INLINE Ints dot_bytes(Ints sum, Ints activations, Ints weights) {
  return vdotq_s32(sum, (int8x16_t)((Bits)activations ^ 0x80808080), (int8x16_t)weights);
}
INLINE bool streams_past_caches() { return false; }
INLINE void evens_first(uint8_t* bytes) {
  const uint8x16_t order = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  vst1q_u8(bytes, vqtbl1q_u8(vld1q_u8(bytes), order));
}
