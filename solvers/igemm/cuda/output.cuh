// Where a tile's elements go. An element's offset is its row's plus its column's, which serves any layout.
#pragma once
#include "epilogue.cuh"
#include "patch.cuh"
#include "tile_scheduler.cuh"

// DEPTH_TO_SPACE: where a patch's pixels go. Along each axis, those before `heads` are padding in the first
// patch, and those from `tails` on in the last.
struct Scatter {
  Patch patch;
  int channels, heads[3], tails[3];
  i64 strides[3];
};

// A's index is four digits with a limit and a stride each: (image, depth, height, width), or in WGRAD the taps
// and channels. `span` counts the lower three together, with any padding. B's index is the channel.
struct Output {
  char* result;
  Epilogue epilogue;
  Divisor span, radix_1, radix_2;
  int top_limit, limits[3], b_channels, store_vector;
  int odd_positions;  // with two TILE_PHASES: those of a line that have an odd pixel too
  i64 top_stride, strides[3], b_stride;
  Divisor a_group, b_group;  // STORES_DIAGONAL: the channels of one group
  Scatter scatter;
};

// An element is stored if the high bits of its two offsets add up to zero. OUTSIDE never does. With
// STORES_DIAGONAL, B adds its group's number there and A subtracts its own, so they cancel within a group.
constexpr i64 OUTSIDE = 1ll << 61, GROUP_MARK = 1ll << 48;
// With DEPTH_TO_SPACE, each end of each axis has two of those bits instead. A adds 1 there for a patch at that
// end, and B for a pixel that would be padding in it, so the element is dropped if the upper bit gets set.
// An offset before the result's start borrows from those bits, but then shows in bit 47.
constexpr i64 END_MARKS = 0x555ll << 48, DROPPED = ~END_MARKS & -(1ll << 47);
DEVICE i64 end_marks(int axis, bool first, bool last) { return i64(first + 4 * last) << 48 + 4 * axis; }
// With two TILE_PHASES, a line's last position may have no odd pixel. Twice this mark drops it.
constexpr i64 NO_ODD_PIXEL = GROUP_MARK / 2;
DEVICE i64 in_phase(i64 offset, bool is_odd) {
  return is_odd ? offset + 1 + (offset & NO_ODD_PIXEL) : offset & ~NO_ODD_PIXEL;
}

DEVICE bool is_stored(i64 offset) { return DEPTH_TO_SPACE ? !(offset & DROPPED) : u64(offset) < GROUP_MARK; }
DEVICE i64 unmarked(i64 offset) { return DEPTH_TO_SPACE ? offset & ~END_MARKS : offset; }

DEVICE i64 a_offset(const Output& output, const Tile& tile, int index) {
  int digits[3];
  digits[0] = take_digit(index, output.span);
  digits[2] = take_digit(digits[0], output.radix_2);
  digits[1] = take_digit(digits[0], output.radix_1);
  bool inside = index < output.top_limit;
  i64 offset = index * output.top_stride;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    inside &= digits[i] < output.limits[i] - tile.shortfall[i];
    offset += digits[i] * output.strides[i];
    if (DEPTH_TO_SPACE) offset += end_marks(i, digits[i] == 0, digits[i] + 1 == output.limits[i]);
  }
  if (TILE_PHASES > 1 && digits[2] >= output.odd_positions) offset += NO_ODD_PIXEL;
  if constexpr (STORES_DIAGONAL) {
    const int group = divide(digits[0] * output.radix_2.value + digits[2], output.a_group);
    offset -= group * (GROUP_MARK + output.a_group.value);
  }
  return inside ? offset : OUTSIDE;
}

DEVICE i64 b_offset(const Output& output, const Tile& tile, int index) {
  if constexpr (DEPTH_TO_SPACE) {
    const Scatter& scatter = output.scatter;
    int pixel[3];
    i64 offset = tile.result_offset + find_in_patch(scatter.patch, index, pixel) * output.b_stride;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      offset += (pixel[i] - scatter.heads[i]) * scatter.strides[i];
      offset += end_marks(i, pixel[i] < scatter.heads[i], pixel[i] >= scatter.tails[i]);
    }
    return index < output.b_channels ? offset : OUTSIDE;
  }
  const i64 mark = STORES_DIAGONAL ? divide(index, output.b_group) * GROUP_MARK : 0;
  return index < output.b_channels ? tile.result_offset + index * output.b_stride + mark : OUTSIDE;
}

// The result's channel at an index of B, for its bias. Past the end it is the last one.
DEVICE int result_channel(const Output& output, const Tile& tile, int index) {
  int pixel[3];
  index = min(index, output.b_channels - 1);
  if (DEPTH_TO_SPACE) return tile.gemm * output.scatter.channels + find_in_patch(output.scatter.patch, index, pixel);
  return tile.gemm * output.b_channels + index;
}
