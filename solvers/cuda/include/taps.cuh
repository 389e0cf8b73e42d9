// Which filter taps join one coordinate of the result to the source, along one axis.
// The source is x and the result y, or with BACKWARD the other way round.
#pragma once
#include "divisor.cuh"

// Taps that hit lie `tap_step` apart. The source moves by `source_step` with each, BACKWARD downwards.
struct Axis {
  int taps, pad, dilation, source_size;
  int inverse;  // of source_step, modulo tap_step
  Divisor stride, common_factor, tap_step, source_step;
};

struct Hits {
  int count, first_tap, first_source;
};

DEVICE Hits forward_hits(const Axis& axis, int coordinate) {
  const int start = coordinate * int(axis.stride.value) - axis.pad, room = axis.source_size - 1 - start;
  if (room < 0) return {};
  const int skipped = start < 0 ? divide(-start - 1, axis.source_step) + 1 : 0;
  const int count = min(axis.taps, divide(room, axis.source_step) + 1) - skipped;
  if (count <= 0) return {};
  return {count, skipped, start + skipped * axis.dilation};
}

// Solves coordinate + pad = source * stride + tap * dilation.
DEVICE Hits backward_hits(const Axis& axis, int coordinate) {
  int reduced = coordinate + axis.pad;
  if (take_digit(reduced, axis.common_factor)) return {};
  int tap = take_digit(reduced, axis.tap_step);
  if (axis.inverse > 1) tap = int(u64(tap) * axis.inverse % axis.tap_step.value);
  if (tap >= axis.taps || tap * axis.dilation > coordinate + axis.pad) return {};
  const int source = divide(coordinate + axis.pad - tap * axis.dilation, axis.stride);
  const int skipped = source < axis.source_size ? 0 : divide(source - axis.source_size, axis.source_step) + 1;
  const int count = min(divide(axis.taps - 1 - tap, axis.tap_step), divide(source, axis.source_step)) + 1 - skipped;
  if (count <= 0) return {};
  return {count, tap + skipped * int(axis.tap_step.value), source - skipped * int(axis.source_step.value)};
}

DEVICE Hits hits_along(const Axis& axis, int coordinate) {
  return BACKWARD ? backward_hits(axis, coordinate) : forward_hits(axis, coordinate);
}

// Where the weight between a result channel and a source channel of its group lies.
struct FilterStrides {
  i64 group, result_channel, source_channel, tap;
};
