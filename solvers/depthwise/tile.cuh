// A block's tile of the result, the box of the source that it needs, and its threads' shares.
// Backward-weights is tiled as forward is: its "result" is y.
//
// A line is one (image, depth, row or band) of the tile. A thread keeps to LANE_CHANNELS channels, takes a strip
// of neighbouring columns, and walks down the lines. What depends on the line is worked out once, in a table.
#pragma once
#include "band.cuh"
#include "box.cuh"
#include "taps.cuh"

// The source's origin is max(0, origin * scale + shift) / divisor * factor.
struct TileAxis {
  Divisor tiles, extent, divisor;
  int size, scale, shift, factor;
};

struct Tiling {
  TileAxis axes[5];
  Axis depth, height;
  Box source, result;
  Divisor results_per_group;
  int sources_per_group, source_width;
  int row_step_bytes, depth_step_bytes;  // in the source's box, from one hit to the next
  int lines, line_lanes;
  Divisor lines_per_plane;
  Divisor strips, members;  // `members` threads share the strips and lines of the same channels
  Divisor channel_lanes;
};

struct alignas(16) Line {
  int source_bytes;  // to its first hit
  int result_bytes;  // in shared memory, or -1 for a line outside the result
  int result_offset;  // in the tensor, from the tile's origin
  u32 hits;

  DEVICE int rows() const { return hits & 255; }
  DEVICE int first_row() const { return hits >> 8 & 255; }
  DEVICE int depths() const { return hits >> 16 & 255; }
  DEVICE int first_depth() const { return hits >> 24; }
  DEVICE int result_rows() const { return depths(); }  // of a band, which has no depth
};

struct Origins {
  int result[5], source[5];

  DEVICE Origins(const Tiling& tiling, int channel_tile, int pixel_tile) {
#pragma unroll
    for (int axis = 4; axis >= 0; --axis) {
      const TileAxis& along = tiling.axes[axis];
      const int index = axis == 1 ? channel_tile : axis ? take_digit(pixel_tile, along.tiles) : pixel_tile;
      result[axis] = source[axis] = index * along.extent.value;
      if (axis >= 2) source[axis] = max(0, source[axis] * along.scale + along.shift);
      if (axis == 1 || (axis && BACKWARD)) source[axis] = divide(source[axis], along.divisor);
      if (axis == 1) source[axis] *= along.factor;
    }
  }
};

// The table starts shared memory.
DEVICE Line* line_table() { return reinterpret_cast<Line*>(shared_memory()); }

DEVICE Hits band_hits(const Axis& height, int row) {
  const int start = row / RESULT_HEIGHT * SOURCE_HEIGHT + FIRST_ROW, skipped = max(0, -start);
  const int count = min(LAST_ROW - FIRST_ROW + 1, height.source_size - start) - skipped;
  return count > 0 ? Hits{count, skipped, start + skipped} : Hits{};
}

DEVICE BandRows band_rows(const Tiling& tiling, const Line& line, int strip_bytes) {
  const int step_bytes = tiling.source.shared_strides[3] * sizeof(Element);
  return {line.first_row(), line.rows(), strip_bytes + line.source_bytes, step_bytes};
}

template <class T>
DEVICE void fill_line_table(const Tiling& tiling, const Origins& origins, const PlacedBox<Element>& source,
                            const PlacedBox<T>& result) {
#pragma unroll 1
  for (int index = threadIdx.x; index < tiling.lines; index += blockDim.x) {
    int images = index;
    const int rows = take_digit(images, tiling.lines_per_plane) * RESULT_HEIGHT;
    const int depths = take_digit(images, tiling.axes[2].extent);
    const int image = origins.result[0] + images, depth = origins.result[2] + depths, row = origins.result[3] + rows;
    Line line{0, -1, 0, 0};
    if (image < tiling.axes[0].size && depth < tiling.axes[2].size && row < tiling.axes[3].size) {
      const Hits in_depth =
          LAYERED ? hits_along(tiling.depth, depth) : Hits{min(RESULT_HEIGHT, tiling.axes[3].size - row), 0, 0};
      const Hits in_height = BAND > 1 ? band_hits(tiling.height, row) : hits_along(tiling.height, row);
      const int* strides = tiling.result.global_strides;
      line = {source.line_bytes(image, in_depth.first_source, in_height.first_source),
              result.line_bytes(image, depth, row), images * strides[0] + depths * strides[2] + rows * strides[3],
              u32(in_height.count | in_height.first_tap << 8 | in_depth.count << 16 | in_depth.first_tap << 24)};
    }
    line_table()[index] = line;
  }
}

// Neighbouring threads take neighbouring channels if CHANNELS_FASTEST, and else neighbouring strips.
// `team` is 0 in forward and backward-data, except in the
// idle threads that fill the last warp. Backward-weights has a team for each set of filter rows.
struct Role {
  int channel_lane, member, team;

  DEVICE Role(const Tiling& tiling) : team(threadIdx.x) {
    if (CHANNELS_FASTEST) channel_lane = take_digit(team, tiling.channel_lanes);
    member = take_digit(team, tiling.members);
    if (!CHANNELS_FASTEST) channel_lane = take_digit(team, tiling.channel_lanes);
  }
};

// Calls visit(column, first_line) on each of a member's strips.
template <int WIDTH, class Visit>
DEVICE void for_each_strip(const Tiling& tiling, const Origins& origins, int member, Visit visit) {
#pragma unroll 1
  for (int item = member; item < int(tiling.strips.value) * tiling.line_lanes; item += tiling.members.value) {
    int first_line = item;
    const int column = origins.result[4] + take_digit(first_line, tiling.strips) * WIDTH;
    if (column < tiling.axes[4].size) visit(column, first_line);
  }
}
