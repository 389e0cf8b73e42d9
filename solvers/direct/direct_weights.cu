// Backward-weights by definition. An item is K_TILE by C_TILE weights of one group at one tap, summed over
// one split of y's pixels. The *_VECTOR macros say how many channels one load moves.
#include "partials.cuh"
#include "work.cuh"

struct Params {
  const Element* x;
  const Element* y;
  Gradient gradient;
  Work work;
  Divisor filter[3], output[3], c_tiles, k_tiles, groups;
  int input[3], pad[3], stride[3], dilation[3];
  i64 x_strides[5], y_strides[5], w_strides[5];
  i64 pixels, pixels_per_split;
  int c_per_group, k_per_group, channels_last;
};

extern "C" __global__ void __launch_bounds__(THREADS) direct_weights(const __grid_constant__ Params p) {
  const Share share = my_share(p.work);
  i64 rest = share.item, w_offset = 0;
  int c = 0, k = 0, group = 0, shift[3];
  const auto take_channels = [&] {
    c = take_wide_digit(rest, p.c_tiles) * C_TILE;
    k = take_wide_digit(rest, p.k_tiles) * K_TILE;
    group = take_wide_digit(rest, p.groups);
  };
  // Neighbouring items read neighbouring memory.
  if (p.channels_last) take_channels();
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int tap = take_wide_digit(rest, p.filter[axis]);
    shift[axis] = tap * p.dilation[axis] - p.pad[axis];
    w_offset += tap * p.w_strides[2 + axis];
  }
  if (!p.channels_last) take_channels();
  const int valid_c = RAGGED ? p.c_per_group - c : C_TILE, valid_k = RAGGED ? p.k_per_group - k : K_TILE;
  const Element* x = p.x + (group * p.c_per_group + c) * p.x_strides[1];
  const Element* y = p.y + (group * p.k_per_group + k) * p.y_strides[1];
  w_offset += (group * p.k_per_group + k) * p.w_strides[0] + c * p.w_strides[1];
  const i64 split = rest, first = split * p.pixels_per_split;
  const i64 stop = first + p.pixels_per_split < p.pixels ? first + p.pixels_per_split : p.pixels;

  await_predecessor();
  BlockedSums<K_TILE * C_TILE> sums;
  // Only a step to another row needs divisions.
  for (i64 pixel = first + share.lane; pixel < stop;) {
    i64 image = pixel, x_offset = 0, y_offset = 0;
    const int column = take_wide_digit(image, p.output[2]);
    const i64 row_start = pixel - column, row_stop = row_start + p.output[2].value;
    bool inside = true;
#pragma unroll
    for (int axis = 1; axis >= 0; --axis) {
      const int in_y = take_wide_digit(image, p.output[axis]), in_x = in_y * p.stride[axis] + shift[axis];
      inside &= u32(in_x) < u32(p.input[axis]);
      x_offset += in_x * p.x_strides[2 + axis];
      y_offset += in_y * p.y_strides[2 + axis];
    }
    x_offset += image * p.x_strides[0];
    y_offset += image * p.y_strides[0];
    const u32 columns = u32((stop < row_stop ? stop : row_stop) - row_start);
    u32 in_y = column;
#pragma unroll 1
    for (; in_y < columns; in_y += share.lanes) {
      const u32 in_x = in_y * p.stride[2] + shift[2];
      if (!inside || in_x >= u32(p.input[2])) continue;
      Sum x_values[C_TILE], y_values[K_TILE];
      load_channels<C_TILE, C_VECTOR>(x_values, x + x_offset + in_x * p.x_strides[4], p.x_strides[1], valid_c);
      load_channels<K_TILE, K_VECTOR>(y_values, y + y_offset + in_y * p.y_strides[4], p.y_strides[1], valid_k);
#pragma unroll
      for (int i = 0; i < K_TILE * C_TILE; ++i) sums.block[i] += y_values[i / C_TILE] * x_values[i % C_TILE];
      sums.count_step(p.work);
    }
    pixel = row_start + in_y;
  }
  sums.join_lanes(share.lanes);
  if (!share.stores) return;
#pragma unroll
  for (int i = 0; i < K_TILE * C_TILE; ++i) {
    const i64 element = w_offset + i / C_TILE * p.w_strides[0] + i % C_TILE * p.w_strides[1];
    if (i / C_TILE < valid_k && i % C_TILE < valid_c) store_gradient(p.gradient, split, element, sums.total[i]);
  }
}
