// Backward-weights from tiles of x and y in shared memory. A block keeps to one tile of channels, and takes
// every `splits`-th tile of pixels. A team of its threads sums ROWS filter rows of one depth and source channel.
#include "partials.cuh"
#include "strip.cuh"
#include "tile.cuh"

struct Params {
  const Element* x;
  const Element* y;
  Gradient gradient;
  Tiling tiling;
  FilterStrides filter_strides;
  Divisor teams, row_sets, depth_taps;
  int pixel_tiles, splits;
  int sum_lane_bits;  // of the threads that add up one weight at the end
};

constexpr int SUMS = LANE_CHANNELS * ROWS * TAPS;
using GradientWindow = Window<0, STRIP - 1, RESULT_CHUNK, STRIP, RESULT_PITCH>;

struct TeamTaps {
  int first_row, depth, source_channel;

  DEVICE TeamTaps(const Params& p, int team) : source_channel(team) {
    first_row = take_digit(source_channel, p.row_sets) * ROWS;
    depth = take_digit(source_channel, p.depth_taps);
  }
};

// Columns past the end are skipped, not taken as zeros, which would spread an infinity in x to other taps.
DEVICE void add_row(float (&sums)[SUMS], int row, const SourceWindow& x, const float* y, int columns) {
#pragma unroll
  for (int column = 0; column < STRIP; ++column) {
    if (column >= columns) break;
#pragma unroll
    for (int i = 0; i < LANE_CHANNELS * TAPS; ++i) {
      const int channel = i / TAPS, tap = i % TAPS;
      sums[(channel * ROWS + row) * TAPS + tap] +=
          y[column * LANE_CHANNELS + channel] * x.value(source_column(column, tap), channel);
    }
  }
}

// Adds up the members' sums in a fixed order, through shared memory.
DEVICE void store_sums(const Params& p, const float (&sums)[SUMS], int first_channel, int split) {
  const Tiling& tiling = p.tiling;
  const int pitch = blockDim.x + 1, lanes = 1 << p.sum_lane_bits, lane = threadIdx.x & (lanes - 1);
  const int channel_lanes = tiling.channel_lanes.value, members = tiling.members.value;
  float* scratch = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int i = 0; i < SUMS; ++i) scratch[i * pitch + threadIdx.x] = sums[i];
  __syncthreads();
  const int count = channel_lanes * p.teams.value * SUMS;
#pragma unroll 1
  for (int first = 0; first < count; first += blockDim.x >> p.sum_lane_bits) {
    const u32 item = first + (threadIdx.x >> p.sum_lane_bits), index = item % SUMS;
    int channel_lane = min(int(item), count - 1) / SUMS;
    const int team = take_digit(channel_lane, p.teams);
    const float* column = scratch + index * pitch + team * channel_lanes * members +
                          (CHANNELS_FASTEST ? channel_lane : channel_lane * members);
    float sum = 0;
#pragma unroll 4
    for (int member = lane; member < members; member += lanes)
      sum += column[CHANNELS_FASTEST ? member * channel_lanes : member];
    for (int distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);

    const TeamTaps taps(p, team);
    const int channel = first_channel + channel_lane * LANE_CHANNELS + index / (ROWS * TAPS);
    const int row = taps.first_row + index / TAPS % ROWS;
    if (lane || item >= count || channel >= tiling.axes[1].size || row >= tiling.height.taps) continue;
    const int tap = (taps.depth * tiling.height.taps + row) * TAPS + index % TAPS;
    const FilterStrides& strides = p.filter_strides;
    const int element = channel * int(strides.result_channel) + taps.source_channel * int(strides.source_channel) +
                        tap * int(strides.tap);
    store_gradient(p.gradient, split, element, sum);
  }
}

extern "C" __global__ void __launch_bounds__(256, 2) depthwise_weights(const __grid_constant__ Params p) {
  const Tiling& tiling = p.tiling;
  int split = blockIdx.x;
  const int channel_tile = take_digit(split, tiling.axes[1].tiles);
  const int first_channel = channel_tile * tiling.axes[1].extent.value;
  const Role role(tiling);
  const TeamTaps taps(p, role.team);
  const int channel = first_channel + role.channel_lane * LANE_CHANNELS;
  const int x_channel = divide(channel, tiling.results_per_group) * tiling.sources_per_group + taps.source_channel;
  float sums[SUMS] = {};
  await_predecessor();

#pragma unroll 1
  for (int pixel_tile = split; pixel_tile < p.pixel_tiles; pixel_tile += p.splits) {
    const Origins origins(tiling, channel_tile, pixel_tile);
    const PlacedBox<Element> x_box(tiling.source, origins.source), y_box(tiling.result, origins.result);
    x_box.start_loading(p.x);
    y_box.start_loading(p.y);
    commit_copies();
    fill_line_table(tiling, origins, x_box, y_box);
    await_copies<0>();
    __syncthreads();

    const auto sum_strip = [&](int column, int first_line) {
      const int x_bytes = x_box.column_bytes(x_channel, column * STRIDE), y_bytes = y_box.column_bytes(channel, column);
      SourceWindow x(column * STRIDE, tiling.source_width, tiling.source.shared_strides[4]);
      GradientWindow y(column, tiling.axes[4].size, tiling.result.shared_strides[4]);
#pragma unroll 1
      for (int index = first_line; index < tiling.lines; index += tiling.line_lanes) {
        const Line line = line_table()[index];
        const int depth_hit = LAYERED ? taps.depth - line.first_depth() : 0;
        if (u32(depth_hit) >= u32(line.depths())) continue;
        const int columns = RAGGED ? tiling.axes[4].size - column : STRIP;
        float gradients[BAND][STRIP * LANE_CHANNELS];
        const auto is_inside = [&](int row) { return !RAGGED_ROWS || row < line.result_rows(); };
        const auto load_y = [&](int row) {
          if (is_inside(row))
            y.load(y_bytes + line.result_bytes + row * tiling.result.shared_strides[3] * int(sizeof(Element)));
#pragma unroll
          for (int i = 0; i < STRIP * LANE_CHANNELS; ++i)
            gradients[row][i] = y.value(i / LANE_CHANNELS, i % LANE_CHANNELS);
        };
#if BAND > 1
        const auto add = [&](int row, int tap) {
          if (is_inside(row)) add_row(sums, tap, x, gradients[row], columns);
        };
        walk_band(x, band_rows(tiling, line, x_bytes), load_y, add, [](int) {});
#else
        load_y(0);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          const int row_hit = taps.first_row + row - line.first_row();
          if (u32(row_hit) >= u32(line.rows())) continue;
          x.load(x_bytes + line.source_bytes + depth_hit * tiling.depth_step_bytes + row_hit * tiling.row_step_bytes);
          add_row(sums, row, x, gradients[0], columns);
        }
#endif
      }
    };
    if (role.team < int(p.teams.value) && channel < tiling.axes[1].size)
      for_each_strip<STRIP>(tiling, origins, role.member, sum_strip);
    __syncthreads();
  }
  store_sums(p, sums, first_channel, split);
}
