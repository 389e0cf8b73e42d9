// Which vectors of x a thread takes. tiling.py explains the two views.
#pragma once
#include "divisor.cuh"

constexpr int SLOTS = BY_ROWS ? VECTOR : 1;  // the elements of a vector that may belong to different channels

struct Tiling {
  i64 image_stride, channel_stride;  // in elements
  i64 row_stride;                    // BY_ROWS. Or else the gap between a channel's planes
  Divisor tiles, splits, columns, lanes, group_channels;
  Divisor plane;  // BY_ROWS a channel's elements in one row, or else the vectors in a plane
  int channels, tile_channels;
  int even_steps, last_rows;  // that each lane takes in the full rounds, and that are left for the last round
};

DEVICE int group_of(const Tiling& tiling, int channel) {
  return GROUPED ? divide(channel, tiling.group_channels) : channel;
}

struct Place {
  int image, split, first_channel, channels;  // of the block
  int column, lane;
  bool is_inside;  // the tile
  int steps;       // 0 outside it
  int first_row;
  i64 column_offset;

  DEVICE Place(const Tiling& tiling, int block) {
    first_channel = take_digit(block, tiling.tiles) * tiling.tile_channels;
    split = take_digit(block, tiling.splits);
    image = block;
    channels = min(tiling.tile_channels, tiling.channels - first_channel);
    int slower = threadIdx.x;  // neighbouring threads take neighbouring vectors
    const int faster = take_digit(slower, BY_ROWS ? tiling.columns : tiling.lanes);
    column = BY_ROWS ? faster : slower, lane = BY_ROWS ? slower : faster;
    first_row = split * tiling.lanes.value + lane;
    is_inside = lane < tiling.lanes.value && channel_in_tile(tiling, 0) < channels;
    if (!is_inside) column = 0;
    steps = is_inside ? steps_of(tiling, lane) : 0;
    column_offset = image * tiling.image_stride + first_channel * tiling.channel_stride +
                    (BY_ROWS ? column * VECTOR : column * tiling.channel_stride);
  }

  DEVICE int channel_in_tile(const Tiling& tiling, int slot) const {
    if constexpr (!BY_ROWS) return column;
    else return SPANS_PLANES ? divide(column * VECTOR + slot, tiling.plane) : column * VECTOR + slot;
  }

  // Threads outside the tile get channels inside it, so that their loads need no branch.
  DEVICE int channel(const Tiling& tiling, int slot) const { return first_channel + channel_in_tile(tiling, slot); }

  DEVICE int steps_of(const Tiling& tiling, int any_lane) const {
    return tiling.even_steps + (first_row - lane + any_lane < tiling.last_rows);
  }

  // Rows are dealt out in turn, so all blocks move through memory together.
  DEVICE i64 offset(const Tiling& tiling, int step) const {
    const int row = first_row + step * int(tiling.splits.value * tiling.lanes.value);
    if constexpr (BY_ROWS) return column_offset + row * tiling.row_stride;
    else return column_offset + i64(row) * VECTOR + divide(row, tiling.plane) * tiling.row_stride;
  }
};
