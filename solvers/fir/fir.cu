// A long correlation along one axis, in plain multiply-adds: result[i] = sum over j of source[i + j] * filter[j].
// correlation.py says how each direction, stride and dilation comes down to that.
//
// A block takes 32 * STRIP results, and its WARPS warps share the sum out in steps. In a step, a warp stages a chunk of the
// filter, and the source under it, in shared memory of its own. Each lane then slides a window along that through its
// registers, so that two loads of four values feed 4 * STRIP multiply-adds.
#include "divisor.cuh"
#include "epilogue.cuh"
#include "partials.cuh"

// Result u and term v meet the source at (u * result_step + v * term_step + remainder) / divisor + start, if that
// divides. Strides count elements.
struct Axis {
  Divisor results, terms, divisor;
  int result_step, term_step, remainder, start, source_size;
  int source_stride, filter_stride, result_stride;
};

// An image, a group or a channel.
struct Digit {
  Divisor size;
  int source_stride, filter_stride, result_stride;
};

struct Params {
  const Element* source;
  const Element* filter;
  Result* result;
  Gradient gradient;  // with WGRAD, in place of the result
  Epilogue epilogue;
  Axis along, across[2];
  Digit kept[3], summed;  // the result's channel in its group, its group, and one more
  Divisor result_phases, tiles, term_phases, chunks;
  int chunk_terms, steps, splits;
  int warp_values, filter_start;  // in shared memory
};

constexpr int TILE = 32 * STRIP;
constexpr int PITCH = STRIP | 4;  // an odd number of vectors, so that the strips of eight lanes meet every bank once
constexpr int BATCH = 4;          // loads of each operand that a lane has in flight, besides its strip's

using Strip = Vector<Sum, 4>[STRIP / 4];

// Where this lane's value of a row of 32 is staged, counted from the lane's first.
DEVICE int row_place(int row) { return row * (32 * PITCH / STRIP); }
DEVICE int lane_place() { return threadIdx.x % 32 + threadIdx.x % 32 / STRIP * (PITCH - STRIP); }
static_assert(PITCH == STRIP || 32 % STRIP == 0, "all rows are padded alike");

// Every `step`-th element of a line of a tensor, from `first` on. A lane takes one of each row of 32.
struct Sequence {
  const Element* tensor;
  int offset, first, step, size, stride;

  DEVICE u32 index(int row) const { return first + threadIdx.x % 32 * step + row * 32 * step; }
  // Outside the line it reads the last element, as a clamp takes half the instructions of a predicated load.
  DEVICE Element load(int row) const { return tensor[offset + int(min(index(row), size - 1u)) * stride]; }
  DEVICE Sum or_zero(int row, Element loaded) const { return index(row) < size ? widen(loaded) : 0; }
};

DEVICE void stage(Sum* staged_source, Sum* staged_filter, const Sequence& source, const Sequence& filter, int terms) {
  staged_source += lane_place(), staged_filter += threadIdx.x % 32;
  Element head[STRIP];
#pragma unroll
  for (int row = 0; row < STRIP; ++row) head[row] = source.load(row);
#pragma unroll 1
  for (int first = 0; 32 * first < terms; first += BATCH) {
    Element values[BATCH], taps[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) values[i] = source.load(STRIP + first + i), taps[i] = filter.load(first + i);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      staged_source[row_place(STRIP + first + i)] = source.or_zero(STRIP + first + i, values[i]);
      staged_filter[32 * (first + i)] = widen(taps[i]);
    }
  }
#pragma unroll
  for (int row = 0; row < STRIP; ++row) staged_source[row_place(row)] = source.or_zero(row, head[row]);
}

DEVICE void load_strip(Strip& to, const Sum* from) {
#pragma unroll
  for (int i = 0; i < STRIP / 4; ++i) to[i] = load_vector<Sum, 4>(from + 4 * i);
}

// Up to STRIP terms. Those past the end are skipped, not taken as zeros, which would spread a NaN in the source.
DEVICE void add_terms(Sum (&sums)[STRIP], const Strip& low, const Strip& high, const Sum* filter, int terms) {
  Vector<Sum, 4> taps;
#pragma unroll
  for (int j = 0; j < STRIP; ++j) {
    if (j >= terms) break;
    if (j % 4 == 0) taps = load_vector<Sum, 4>(filter + j);
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      const Strip& half = i + j < STRIP ? low : high;
      sums[i] += taps.values[j % 4] * half[(i + j) % STRIP / 4].values[(i + j) % 4];
    }
  }
}

// Each chunk is summed afresh, which keeps a long sum at fp32 accuracy.
DEVICE void add_chunk(Sum (&totals)[STRIP], const Sum* source, const Sum* filter, int terms) {
  Sum sums[STRIP] = {};
  Strip low, high;
  load_strip(low, source);
  // Two turns bring the window's halves back to their roles, so that no register is moved.
#pragma unroll 1
  for (; terms >= 2 * STRIP; terms -= 2 * STRIP, source += 2 * PITCH, filter += 2 * STRIP) {
    load_strip(high, source + PITCH);
    add_terms(sums, low, high, filter, STRIP);
    load_strip(low, source + 2 * PITCH);
    add_terms(sums, high, low, filter + STRIP, STRIP);
  }
#pragma unroll 1
  for (; terms > 0; terms -= STRIP, source += PITCH, filter += STRIP) {
    load_strip(low, source);
    load_strip(high, source + PITCH);
    add_terms(sums, low, high, filter, terms);
  }
#pragma unroll
  for (int i = 0; i < STRIP; ++i) totals[i] += sums[i];
}

// What a block computes. The offsets leave out the axis along the filter, and all that is summed over.
struct Tile {
  int phase, first_result, across[2];  // the first result is counted within the phase
  int source_offset = 0, filter_offset = 0, result_offset = 0, channel, split;

  DEVICE Tile(const Params& p) {
    int rest = blockIdx.x, digits[3];
    phase = take_digit(rest, p.result_phases);
    digits[0] = take_digit(rest, p.kept[0].size);  // neighbouring blocks then read the same source
    digits[1] = take_digit(rest, p.kept[1].size);
    first_result = take_digit(rest, p.tiles) * TILE;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      across[i] = take_digit(rest, p.across[i].results);
      result_offset += across[i] * p.across[i].result_stride;
    }
    digits[2] = take_digit(rest, p.kept[2].size);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      source_offset += digits[i] * p.kept[i].source_stride;
      filter_offset += digits[i] * p.kept[i].filter_stride;
      result_offset += digits[i] * p.kept[i].result_stride;
    }
    channel = digits[1] * p.kept[0].size.value + digits[0], split = rest;
  }
};

DEVICE void take_step(Sum (&totals)[STRIP], const Params& p, const Tile& tile, int step, Sum* staged) {
  const int first_in_phase = take_digit(step, p.chunks) * p.chunk_terms;
  int term_phase = take_digit(step, p.term_phases);
  int source_offset = tile.source_offset, filter_offset = tile.filter_offset;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = p.across[i];
    const int term = take_digit(step, axis.terms);
    int at = tile.across[i] * axis.result_step + term * axis.term_step + axis.remainder;
    if (take_digit(at, axis.divisor) || u32(at += axis.start) >= u32(axis.source_size)) return;
    source_offset += at * axis.source_stride, filter_offset += term * axis.filter_stride;
  }
  source_offset += step * p.summed.source_stride, filter_offset += step * p.summed.filter_stride;

  const Axis& axis = p.along;
  int at = tile.phase * axis.result_step + term_phase * axis.term_step + axis.remainder;
  // In strided backward-data, a phase of the result meets just one phase of the terms: the first that divides.
  if (const int excess = take_digit(at, axis.divisor)) term_phase = axis.divisor.value - excess, ++at;
  const int source_step = axis.result_step * axis.term_step, term_period = axis.result_step * axis.divisor.value;
  const Sequence source = {p.source, source_offset, axis.start + at + (tile.first_result + first_in_phase) * source_step,
                           source_step, axis.source_size, axis.source_stride};
  const Sequence filter = {p.filter, filter_offset, term_phase + first_in_phase * term_period, term_period,
                           int(axis.terms.value), axis.filter_stride};
  const int terms = min(p.chunk_terms, (filter.size - filter.first + term_period - 1) / term_period);
  const bool is_padding = source.first >= source.size || source.first + (TILE + terms) * source_step <= 0;
  if (terms <= 0 || is_padding) return;
  stage(staged, staged + p.filter_start, source, filter, terms);
  __syncwarp();
  add_chunk(totals, staged + threadIdx.x % 32 * PITCH, staged + p.filter_start, terms);
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS) fir(const __grid_constant__ Params p) {
  const Tile tile(p);
  const int warp = WARPS > 1 ? __shfl_sync(~0u, threadIdx.x / 32, 0) : 0;  // which is then known to be uniform
  Sum* const all_staged = reinterpret_cast<Sum*>(shared_memory());
  Sum* const staged = all_staged + warp * p.warp_values;
  Sum totals[STRIP] = {};
  await_predecessor();
#pragma unroll 1
  for (int step = tile.split * WARPS + warp; step < p.steps; step += p.splits * WARPS)
    take_step(totals, p, tile, step, staged);

  // The warps' sums are added in a fixed order, by threads that then store neighbouring results.
#pragma unroll
  for (int i = 0; i < STRIP; i += 4) store_narrowed<4>(staged + threadIdx.x % 32 * PITCH + i, totals + i);
  __syncthreads();
  const int result_period = p.along.term_step * p.along.divisor.value;
  const int first_result = tile.phase + (tile.first_result + 32 * warp + threadIdx.x % 32) * result_period;
  const Sum* const own = all_staged + row_place(warp) + lane_place();
#pragma unroll(FUSED ? 2 : STRIP)
  for (int row = 0; row < STRIP; row += WARPS) {
    const int at = first_result + 32 * row * result_period, offset = tile.result_offset + u32(at) * p.along.result_stride;
    if (row + warp >= STRIP || at >= p.along.results.value) break;
    Sum sum = own[row_place(row)];
#pragma unroll
    for (int other = 1; other < WARPS; ++other) sum += own[other * p.warp_values + row_place(row)];
#if WGRAD
    store_gradient(p.gradient, tile.split, offset, sum);
#elif FUSED
    store_result<1, false>(p.epilogue, p.result, offset, tile.channel, &sum);
#else
    p.result[offset] = narrow<Result>(sum);
#endif
  }
}
