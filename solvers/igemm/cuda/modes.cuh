// A layout as in CuTe: an index is split into up to five modes, fastest first, each with its own stride.
#pragma once
#include "divisor.cuh"

struct Modes {
  int count;
  Divisor sizes[4];  // the last mode takes what is left
  i64 strides[5];
};

DEVICE i64 offset_of(int index, const Modes& modes) {
  i64 offset = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i + 1 == modes.count) return offset + index * modes.strides[i];
    offset += take_digit(index, modes.sizes[i]) * modes.strides[i];
  }
  return offset + index * modes.strides[4];
}
