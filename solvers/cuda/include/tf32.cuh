// fp32 values as the TF32 parts that tensor cores multiply. Those ignore a word's lowest 13 bits.
#pragma once
#include "types.cuh"

// Rounding would carry a NaN's bits into its sign, and the largest finite values into infinity.
// The bound is just under the largest TF32 value, 3.401e38.
DEVICE bool can_round(u32 bits) { return fabsf(__uint_as_float(bits)) < 3.4e38f; }
DEVICE u32 nearest_tf32(u32 bits) { return bits + (1 << 12) & ~0u << 13; }
// Half the instructions, for a value that goes straight to the tensor cores. It leaves the lowest bits to them.
DEVICE u32 rounded_for_mma(u32 bits) { return can_round(bits) ? bits + (1 << 12) : bits; }

// Leaves the high part in `bits`, and returns the low part. With EXACT, an infinity becomes a high part of
// +-1 and an infinite low part. As a high part it would meet the other operand's low part, which may be zero
// or of the opposite sign, and so give NaN.
template <bool EXACT>
DEVICE u32 split_tf32(u32& bits) {
  const float value = __uint_as_float(bits);
  const u32 signed_one = bits & 0x80000000 | 0x3f800000;
  bits = can_round(bits) ? nearest_tf32(bits) : EXACT ? signed_one : bits;
  return __float_as_uint(value - __uint_as_float(bits));
}

template <bool EXACT>
DEVICE void split_fragment(u32 (&high)[4], u32 (&low)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) low[i] = split_tf32<EXACT>(high[i]);
}
