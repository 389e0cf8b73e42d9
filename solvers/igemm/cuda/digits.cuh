// An index read as up to five digits, fastest first, each with its own stride.
#pragma once
#include "divisor.cuh"

struct Digits {
  int count;
  Divisor radices[4];
  i64 strides[5];
};

DEVICE i64 offset_of(int index, const Digits& digits) {
  i64 offset = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i + 1 == digits.count) return offset + index * digits.strides[i];
    offset += take_digit(index, digits.radices[i]) * digits.strides[i];
  }
  return offset + index * digits.strides[4];
}
