// fp32 values as the TF32 parts that tensor cores multiply. Those ignore a word's lowest 13 bits.
#pragma once
#include "types.cuh"

DEVICE bool can_round(u32 bits) { return fabsf(__uint_as_float(bits)) < 3.4e38f; }
DEVICE u32 nearest_tf32(u32 bits) { return bits + 0x1000 & ~0x1fffu; }

// Leaves the high part in `bits`, and with EXACT gives the rest. An infinity then moves to the low
// part, which only meets high parts: a low part of zero or of the other sign would make it NaN.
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
