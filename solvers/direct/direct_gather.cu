// Forward and backward-data by definition. An item is RESULTS channels of one group at one pixel, and a
// step adds SOURCES channels at one tap. The *_VECTOR macros say how many channels one access moves.
#include "epilogue.cuh"
#include "taps.cuh"
#include "work.cuh"

struct Params {
  const Element* source;
  const Element* weights;
  Result* result;
  Epilogue epilogue;
  Work work;
  Axis axes[3];
  Divisor result_sizes[3], tiles, tiles_per_group;
  FilterStrides filter_strides;
  i64 source_strides[5], result_strides[5];
  i64 source_steps[3], weight_steps[3];  // from one hit to the next
  int sources_per_group, results_per_group, channels_last;
};

// In channels-last filters c is contiguous, which is the source's channel forward and the result's BACKWARD.
DEVICE void add_tap(Sum* sums, const Params& p, const Element* source, const Element* weights, int results) {
  const FilterStrides& strides = p.filter_strides;
  Sum values[SOURCES];
  load_channels<SOURCES, SOURCE_VECTOR>(values, source, p.source_strides[1]);
#pragma unroll
  for (int k = 0; k < (BACKWARD ? SOURCES : RESULTS); ++k) {
    Sum row[BACKWARD ? RESULTS : SOURCES];
#if BACKWARD
    load_channels<RESULTS, RESULT_VECTOR>(row, weights + k * strides.source_channel, strides.result_channel, results);
#pragma unroll
    for (int c = 0; c < RESULTS; ++c) sums[c] += values[k] * row[c];
#else
    load_channels<SOURCES, SOURCE_VECTOR>(row, weights + min(k, results - 1) * strides.result_channel,
                                          strides.source_channel);
#pragma unroll
    for (int c = 0; c < SOURCES; ++c) sums[k] += values[c] * row[c];
#endif
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) direct_gather(const __grid_constant__ Params p) {
  const Share share = my_share(p.work);
  i64 rest = share.item, source_offset = 0, result_offset = 0, first_tap = 0;
  int group = p.channels_last ? take_wide_digit(rest, p.tiles) : 0, pixel[3], hit_counts[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) pixel[axis] = take_wide_digit(rest, p.result_sizes[axis]);
  if (!p.channels_last) group = take_wide_digit(rest, p.tiles);
  const int in_group = take_digit(group, p.tiles_per_group) * RESULTS;
  const int channel = group * p.results_per_group + in_group;
  const int results = RAGGED ? p.results_per_group - in_group : RESULTS;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const Hits hits = hits_along(p.axes[axis], pixel[axis]);
    hit_counts[axis] = hits.count;
    first_tap = first_tap * p.axes[axis].taps + hits.first_tap;
    source_offset += hits.first_source * p.source_strides[2 + axis];
    result_offset += pixel[axis] * p.result_strides[2 + axis];
  }
  source_offset += rest * p.source_strides[0] + group * p.sources_per_group * p.source_strides[1];
  result_offset += rest * p.result_strides[0] + channel * p.result_strides[1];
  const i64 weight_offset = group * p.filter_strides.group + in_group * p.filter_strides.result_channel +
                            first_tap * p.filter_strides.tap;

  await_predecessor();
  // Taps run inside channels, so that neighbours' reads of a channel meet in the cache.
  BlockedSums<RESULTS> sums;
  for (i64 c = share.lane * SOURCES; c < p.sources_per_group; c += share.lanes * SOURCES) {
    for (int d = 0; d < hit_counts[0]; ++d) {
      for (int h = 0; h < hit_counts[1]; ++h) {
        i64 source = source_offset + c * p.source_strides[1] + d * p.source_steps[0] + h * p.source_steps[1];
        i64 weight = weight_offset + c * p.filter_strides.source_channel + d * p.weight_steps[0] +
                     h * p.weight_steps[1];
#pragma unroll 1
        for (int w = 0; w < hit_counts[2]; ++w, source += p.source_steps[2], weight += p.weight_steps[2]) {
          add_tap(sums.block, p, p.source + source, p.weights + weight, results);
          sums.count_step(p.work);
        }
      }
    }
  }
  sums.join_lanes(share.lanes);
  if (!share.stores) return;
#pragma unroll
  for (int i = 0; i < RESULTS; i += RESULT_VECTOR) {
    if (i < results)
      store_result<RESULT_VECTOR, true>(p.epilogue, p.result, result_offset + i * p.result_strides[1], channel + i,
                                        sums.total + i);
  }
}
