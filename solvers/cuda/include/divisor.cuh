// Division by a run-time constant as one multiplication. The host works out the multiplier.
#pragma once
#include "types.cuh"

struct Divisor {
  u32 value, multiplier, shift;
};

// For numbers below 2^31.
DEVICE int divide(int number, const Divisor& by) {
  return (__umulhi(number, by.multiplier) + u32(number)) >> by.shift;
}

// Takes the lowest digit off a mixed-radix number.
DEVICE int take_digit(int& number, const Divisor& radix) {
  const int rest = divide(number, radix), digit = number - rest * radix.value;
  number = rest;
  return digit;
}
