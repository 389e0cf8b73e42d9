// Forward and backward-data from a tile in shared memory. LAYERED adds the loops over depth and over a
// group's source channels. STAGED passes the result through shared memory, where strips are no whole vectors.
#include "epilogue.cuh"
#include "strip.cuh"
#include "tile.cuh"

// The tile's filters, widened. A filter row is (source channel, depth, row). Distances count elements.
struct Filters {
  FilterStrides strides;
  Divisor channels, rows_per_source;
  int rows, start_bytes, channel_step, row_step;
};

struct Params {
  const Element* source;
  const Element* weights;
  Result* result;
  Epilogue epilogue;
  Tiling tiling;
  Filters filters;
  int terms_start_bytes;
  int early_blocks;  // the first wave, which may start before the last kernel has ended
};

constexpr int SUMS = RESULT_WIDTH * LANE_CHANNELS;

DEVICE int tap_step(const Filters& filters) { return CHANNELS_LAST ? filters.channels.value : 1; }

// Where in w a channel's filter starts. Past the end it is the last one's.
DEVICE int filter_start(const Params& p, int channel) {
  int group = min(channel, p.tiling.axes[1].size - 1);
  const int in_group = take_digit(group, p.tiling.results_per_group);
  return group * int(p.filters.strides.group) + in_group * int(p.filters.strides.result_channel);
}

DEVICE void stage_filters(const Params& p, int first_channel) {
  constexpr int BATCH = TAPS <= 3 ? 3 : 1;  // rows whose loads are in flight together
  const Filters& filters = p.filters;
#pragma unroll 1
  for (int item = threadIdx.x;; item += blockDim.x) {
    int batch = item;
    const int in_tile = take_digit(batch, filters.channels);
    if (batch * BATCH >= filters.rows) return;
    const int filter = filter_start(p, first_channel + in_tile), tap_stride = filters.strides.tap;
    Element read[BATCH][TAPS];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = min(batch * BATCH + i, filters.rows - 1), start = filter;
      if (LAYERED) {
        int source_channel = row;
        row = take_digit(source_channel, filters.rows_per_source);
        start += source_channel * int(filters.strides.source_channel);
      }
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) read[i][tap] = p.weights[start + (row * TAPS + tap) * tap_stride];
    }
    Sum* to = reinterpret_cast<Sum*>(shared_memory() + filters.start_bytes) + in_tile * filters.channel_step;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int row = batch * BATCH + i;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        if (row < filters.rows) to[row * filters.row_step + tap * tap_step(filters)] = widen(read[i][tap]);
    }
  }
}

// The tile's channels' scales and shifts wait in shared memory, where they cost the sums no registers.
DEVICE ChannelTerms* staged_terms(const Params& p) {
  return reinterpret_cast<ChannelTerms*>(shared_memory() + p.terms_start_bytes);
}

// From the last thread backwards, as the first ones have filters to stage.
DEVICE void stage_terms(const Params& p, int first_channel) {
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < int(p.filters.channels.value); i += blockDim.x)
    staged_terms(p)[i] = channel_terms(p.epilogue.channels, min(first_channel + i, p.tiling.axes[1].size - 1));
}

using FilterRow = Sum[TAPS][LANE_CHANNELS];

DEVICE void load_filter_row(FilterRow& to, const Filters& filters, int row_bytes) {
  constexpr int TAPS_PER_LOAD = CHANNELS_LAST ? 1 : 4, COUNT = TAPS_PER_LOAD * LANE_CHANNELS;
  const Sum* row = reinterpret_cast<const Sum*>(shared_memory() + row_bytes);
#pragma unroll
  for (int tap = 0; tap < TAPS; tap += TAPS_PER_LOAD) {
    const auto weights = load_vector<Sum, COUNT>(row + tap * tap_step(filters));
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (tap + i / LANE_CHANNELS < TAPS) to[tap + i / LANE_CHANNELS][i % LANE_CHANNELS] = weights.values[i];
  }
}

DEVICE void add_row(Sum (&sums)[SUMS], const SourceWindow& window, const FilterRow& weights) {
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const int column = i / LANE_CHANNELS, channel = i % LANE_CHANNELS;
      if (tap_hits(column, tap)) sums[i] += window.value(source_column(column, tap), channel) * weights[tap][channel];
    }
  }
}

// `source_bytes` leads to the strip in the group's first source channel, and `filter_bytes` to its filter.
DEVICE void sum_line(Sum (&sums)[SUMS], const Params& p, const Line& line, SourceWindow& window, int source_bytes,
                     int filter_bytes) {
  const Tiling& tiling = p.tiling;
  const int filter_row_bytes = p.filters.row_step * sizeof(Sum);
#pragma unroll 1
  for (int c = 0; c < (LAYERED ? tiling.sources_per_group : 1); ++c) {
#pragma unroll 1
    for (int d = 0; d < (LAYERED ? line.depths() : 1); ++d) {
      const int depth_tap = LAYERED ? line.first_depth() + d * tiling.depth.tap_step.value : 0;
      const int filter_row = c * p.filters.rows_per_source.value + depth_tap * tiling.height.taps + line.first_row();
      int weights_at = filter_bytes + filter_row * filter_row_bytes;
      int source_at = source_bytes + line.source_bytes + d * tiling.depth_step_bytes +
                      c * tiling.source.shared_strides[1] * int(sizeof(Element));
#pragma unroll 1
      for (int rows = line.rows(); rows > 0; --rows) {
        FilterRow weights;
        window.load(source_at);
        load_filter_row(weights, p.filters, weights_at);
        add_row(sums, window, weights);
        source_at += tiling.row_step_bytes;
        weights_at += tiling.height.tap_step.value * filter_row_bytes;
      }
    }
  }
}

// `offset` is the strip's in the result, and `columns` of it are inside.
DEVICE void store_strip(const Params& p, const Sum (&sums)[SUMS], int in_tile, i64 offset, int staged_bytes,
                        int columns) {
  constexpr int PIECE = RESULT_CHUNK * LANE_CHANNELS;
  Unrounded values[SUMS];
#pragma unroll
  for (int i = 0; i < SUMS; ++i) values[i] = sums[i];
  if constexpr (EPILOGUE_SCALES) {
    const auto terms = load_vector<ChannelTerms, LANE_CHANNELS>(staged_terms(p) + in_tile);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) values[i] = terms.values[i % LANE_CHANNELS].applied_to(values[i]);
  }
  const int step = CHANNELS_LAST ? p.tiling.result.global_strides[4] : RESULT_CHUNK;
  if (EPILOGUE_LATE_RESIDUAL) activate<SUMS>(p.epilogue.activation, p.epilogue.negative_slope, values);
  if (FUSED && p.epilogue.residual) {
#pragma unroll
    for (int i = 0; i < SUMS / PIECE; ++i)
      if (i * RESULT_CHUNK < columns)
        add_vector(values + i * PIECE, load_vector<Result, PIECE>(p.epilogue.residual + offset + i * step));
  }
  if (FUSED && !EPILOGUE_LATE_RESIDUAL) activate<SUMS>(p.epilogue.activation, p.epilogue.negative_slope, values);
  Result* to = STAGED ? reinterpret_cast<Result*>(shared_memory() + staged_bytes) : p.result + offset;
#pragma unroll
  for (int i = 0; i < SUMS / PIECE; ++i)
    if (i * RESULT_CHUNK < columns) store_narrowed<PIECE>(to + i * step, values + i * PIECE);
}

extern "C" __global__ void __launch_bounds__(256, 2) depthwise_gather(const __grid_constant__ Params p) {
  const Tiling& tiling = p.tiling;
  const Filters& filters = p.filters;
  int pixel_tile = blockIdx.x;
  const int channel_tile = take_digit(pixel_tile, tiling.axes[1].tiles);
  const Origins origins(tiling, channel_tile, pixel_tile);
  const PlacedBox<Element> source(tiling.source, origins.source);
  const PlacedBox<Result> result(tiling.result, origins.result);
  if (blockIdx.x < p.early_blocks) {
    source.start_prefetching(p.source);
    if (threadIdx.x < filters.channels.value) prefetch(p.weights + filter_start(p, origins.result[1] + threadIdx.x));
  }
  await_predecessor();
  source.start_loading(p.source);
  commit_copies();
  fill_line_table(tiling, origins, source, result);
  stage_filters(p, origins.result[1]);
  if (EPILOGUE_SCALES) stage_terms(p, origins.result[1]);

  const Role role(tiling);
  const int in_tile = role.channel_lane * LANE_CHANNELS, channel = origins.result[1] + in_tile;
  const int first_source = divide(channel, tiling.results_per_group) * tiling.sources_per_group;
  const int filter_bytes = filters.start_bytes + in_tile * filters.channel_step * int(sizeof(Sum));
  Sum biases[LANE_CHANNELS] = {};  // the sums start from these, unless they are to be scaled
  if (FUSED && !EPILOGUE_SCALES && channel < tiling.axes[1].size)
    scale_and_add_bias<LANE_CHANNELS, CHANNELS_LAST>(p.epilogue, channel, biases);
  await_copies<0>();
  __syncthreads();

  const auto compute_strip = [&](int column, int first_line) {
    const int source_start = column / RESULT_WIDTH * SOURCE_WIDTH;
    const int source_bytes = source.column_bytes(first_source, source_start);
    const int staged_bytes = result.column_bytes(channel, column);
    const int* strides = tiling.result.global_strides;
    const i64 offset = result.offset + (in_tile * strides[1] + (column - origins.result[4]) * strides[4]);
    SourceWindow window(source_start, tiling.source_width, tiling.source.shared_strides[4]);
#pragma unroll 1
    for (int index = first_line; index < tiling.lines; index += tiling.line_lanes) {
      const Line line = line_table()[index];
      if (line.result_bytes < 0) continue;
      Sum sums[RESULT_HEIGHT][SUMS];
#pragma unroll
      for (int i = 0; i < RESULT_HEIGHT * SUMS; ++i) sums[i / SUMS][i % SUMS] = biases[i % LANE_CHANNELS];
      const auto store_row = [&](int row) {
        if (RAGGED_ROWS && row >= line.result_rows()) return;
        const int row_bytes = line.result_bytes + row * tiling.result.shared_strides[3] * int(sizeof(Result));
        store_strip(p, sums[row], in_tile, offset + (line.result_offset + row * strides[3]),
                    staged_bytes + row_bytes, RAGGED ? tiling.axes[4].size - column : RESULT_WIDTH);
      };
#if BAND > 1
      FilterRow weights[TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        load_filter_row(weights[tap], filters, filter_bytes + tap * filters.row_step * int(sizeof(Sum)));
      const auto add = [&](int row, int tap) { add_row(sums[row], window, weights[tap]); };
      walk_band(window, band_rows(tiling, line, source_bytes), [](int) {}, add, store_row);
#else
      sum_line(sums[0], p, line, window, source_bytes, filter_bytes);
      store_row(0);
#endif
    }
  };
  if (role.team == 0 && channel < tiling.axes[1].size)
    for_each_strip<RESULT_WIDTH>(tiling, origins, role.member, compute_strip);

  if (STAGED) {
    int counts[5];
#pragma unroll
    for (int axis = 0; axis < 5; ++axis)
      counts[axis] = min(int(tiling.axes[axis].extent.value), tiling.axes[axis].size - origins.result[axis]);
    __syncthreads();
    result.store(p.result, counts);
  }
}
