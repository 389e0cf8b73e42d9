// fp8 (e4m3) in plain arithmetic, for GPUs before sm_89. It has a sign, four bits of exponent with a bias
// of 7, and three of fraction. There is no infinity: 0x7e is 448, and 0x7f is NaN.
#pragma once
#include "types.cuh"

DEVICE float decode_e4m3(u32 bits) {
  const u32 magnitude = bits & 0x7f;
  // In a float's lowest exponents, subnormal numbers line up too. 2^120 is the difference of the biases.
  const float value = __uint_as_float((bits & 0x80) << 24 | magnitude << 20) * 0x1p120f;
  return magnitude == 0x7f ? __uint_as_float(0x7fffffff) : value;
}

// To nearest even, and saturated.
DEVICE u32 encode_e4m3(float value) {
  if (value != value) return 0x7f;
  const float magnitude = fminf(fabsf(value), 448.0f);
  const u32 sign = __float_as_uint(value) >> 24 & 0x80, bits = __float_as_uint(magnitude);
  // A float near 2^14 counts in steps of 2^-9, which is the subnormal step, so the addition rounds.
  if (magnitude < 0x1p-6f) return sign | __float_as_uint(magnitude + 0x1p14f) & 0xf;
  return sign | (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}
