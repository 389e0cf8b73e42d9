// Where a tile's elements go. An element's offset is its row's plus its column's, which serves any layout.
#pragma once
#include "epilogue.cuh"
#include "schedule.cuh"

// The image's index is (top, digit 0, digit 1, digit 2): (image, depth, height, width) for pixels.
struct Target {
  char* result;
  Epilogue epilogue;
  Divisor span, radix_1, radix_2;
  int top_limit, limits[3], matrix_limit;
  i64 top_stride, strides[3], matrix_stride;
  Divisor image_group, matrix_group;  // the channels of one group, where only the DIAGONAL is stored
};

// The high bits of a sum of offsets are only zero for an element that is stored. A group's number goes
// there with either sign, and so cancels on the diagonal.
constexpr i64 OUTSIDE = 1ll << 61, GROUP_MARK = 1ll << 48;
DEVICE bool is_stored(i64 offset) { return u64(offset) < GROUP_MARK; }

DEVICE i64 image_offset(const Target& target, const Tile& tile, int index) {
  int digits[3];
  digits[0] = take_digit(index, target.span);
  digits[2] = take_digit(digits[0], target.radix_2);
  digits[1] = take_digit(digits[0], target.radix_1);
  bool inside = index < target.top_limit;
  i64 offset = index * target.top_stride;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    inside &= digits[i] < target.limits[i] - tile.shortfall[i];
    offset += digits[i] * target.strides[i];
  }
  if constexpr (DIAGONAL) {
    const int group = divide(digits[0] * target.radix_2.value + digits[2], target.image_group);
    offset -= group * (GROUP_MARK + target.image_group.value);
  }
  return inside ? offset : OUTSIDE;
}

DEVICE i64 matrix_offset(const Target& target, const Tile& tile, int index) {
  const i64 mark = DIAGONAL ? divide(index, target.matrix_group) * GROUP_MARK : 0;
  return index < target.matrix_limit ? tile.result_offset + index * target.matrix_stride + mark : OUTSIDE;
}
