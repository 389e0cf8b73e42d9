// Copies up to two operands into dense rows that tiles can be loaded from, in one launch.
//
// A thread writes 16 bytes of VECTOR neighbouring rows. Where those rows are neighbours in the source,
// it reads them as vectors, and so transposes in its registers.
#include "config.cuh"
#include "dispatch.cuh"
#include "modes.cuh"
#include "patch.cuh"
#include "tf32.cuh"

// A stem's segment stacks `width` channels from each of several lines of the source, which has `lines` in all.
// Of every `rows` packed rows, the j-th starts at line j * step + first_line.
struct Stack {
  Divisor rows, width;
  i64 stride;
  int lines, step, first_line;
};

// The rows of w for depth-to-space are `columns` indices of B for each tap. Along each axis, a pixel of the patch
// and a tap j meet the dilated filter at start + pixel + j * step. A row that misses its taps holds zeros.
struct RowTaps {
  Patch patch;
  Divisor columns, taps[3], dilation[3];
  int starts[3], steps[3], filter[3];
  i64 strides[3];
};

// A packed row has `segments`: groups, images, or a stem's pixels. Each is `segment_width` elements of the source,
// after `segment_head` zeros and padded with more to `segment_pitch`. Segments of zeros may come before and after them.
struct Job {
  const Element* source;
  Element* target;
  Element* low_target;  // for the low parts of exact fp32
  int blocks, vector, rows, columns, column_lanes_log2, round_to_tf32;
  Divisor column_blocks, segment_pitch;
  int segment_head, segment_width, first_segment, segments;
  i64 segment_stride, column_stride;
  Modes row_modes;
  Stack stack;
  RowTaps row_taps;
  // In a block-diagonal matrix, a row only has segment (row / diagonal_rows) % diagonal_segments.
  Divisor diagonal_rows, diagonal_segments;
};

struct Params {
  Job jobs[2];
};

constexpr int THREADS = 256, ACCESS = 16 / sizeof(Element);
using Raw = Either<sizeof(Element) == 4, u32, Either<sizeof(Element) == 2, u16, unsigned char>>;  // an element's bits

// Moves `source` on to a row's filter tap, and says whether there is one.
DEVICE bool find_tap(const RowTaps& rows, int row, const Raw*& source) {
  int pixel[3];
  find_in_patch(rows.patch, take_digit(row, rows.columns), pixel);
  bool exists = true;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    int tap = rows.starts[axis] + pixel[axis] + take_digit(row, rows.taps[axis]) * rows.steps[axis];
    exists &= tap >= 0;
    tap = max(tap, 0);
    exists &= take_digit(tap, rows.dilation[axis]) == 0;
    exists &= tap < rows.filter[axis];
    source += tap * rows.strides[axis];
  }
  return exists;
}

template <int VECTOR, bool HAS_STACK>
DEVICE void pack(const Job& job, int block) {
  const int lanes = 1 << job.column_lanes_log2;
  const int column = (take_digit(block, job.column_blocks) * lanes + (threadIdx.x & lanes - 1)) * ACCESS;
  const int row = (block * (THREADS >> job.column_lanes_log2) + (threadIdx.x >> job.column_lanes_log2)) * VECTOR;
  if (row >= job.rows || column >= job.columns) return;
  int segment = column, position = take_digit(segment, job.segment_pitch);
  int group = divide(row, job.diagonal_rows);
  segment -= job.first_segment + take_digit(group, job.diagonal_segments);
  const Raw* source = reinterpret_cast<const Raw*>(job.source) + offset_of(row, job.row_modes);
  const bool has_tap = !ROW_TAPS || !job.row_taps.columns.value || find_tap(job.row_taps, row, source);
  i64 offset = segment * job.segment_stride + (position - job.segment_head) * job.column_stride;
  const i64 to_next_segment = job.segment_stride - job.segment_pitch.value * job.column_stride;
  int plane = row;
  const int first_line = HAS_STACK ? take_digit(plane, job.stack.rows) * job.stack.step + job.stack.first_line : 0;

  await_predecessor();
  // Held in whole registers, since a register for each element would halve the threads on an SM.
  using Held = Either<(VECTOR * sizeof(Raw) >= 4), u32, Raw>;
  constexpr int PER_HELD = sizeof(Held) / sizeof(Raw), BITS = 8 * sizeof(Raw);
  Vector<Held, VECTOR / PER_HELD> read[ACCESS] = {};
#pragma unroll
  for (int i = 0; i < ACCESS; ++i) {
    bool exists = has_tap && u32(position - job.segment_head) < job.segment_width && u32(segment) < job.segments;
    if constexpr (HAS_STACK) {
      int line = position;
      offset = segment * job.segment_stride + take_digit(line, job.stack.width) * job.column_stride;
      offset += (first_line + line) * job.stack.stride;
      exists &= u32(first_line + line) < job.stack.lines;
    }
    if (exists) read[i] = load_vector<Held, VECTOR / PER_HELD>(reinterpret_cast<const Held*>(source + offset));
    offset += job.column_stride;
    if (++position == job.segment_pitch.value) {
      position = 0;
      ++segment;
      offset += to_next_segment;
    }
  }
#pragma unroll
  for (int j = 0; j < VECTOR; ++j) {
    Vector<u32, 4> words = {}, low_words;
#pragma unroll
    for (int i = 0; i < ACCESS; ++i)
      words.values[i * 4 / ACCESS] |= u32(Raw(read[i].values[j / PER_HELD] >> j % PER_HELD * BITS)) << i * BITS % 32;
    const i64 target = i64(row + j) * job.columns + column;
    if (sizeof(Raw) == 4 && job.low_target) {
      split_fragment<true>(words.values, low_words.values);
      *reinterpret_cast<Vector<u32, 4>*>(job.low_target + target) = low_words;
    } else if (sizeof(Raw) == 4 && job.round_to_tf32) {
      split_fragment<false>(words.values, low_words.values);
    }
    *reinterpret_cast<Vector<u32, 4>*>(job.target + target) = words;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) igemm_pack(const __grid_constant__ Params p) {
  const int second_block = blockIdx.x - p.jobs[0].blocks;
  const Job& job = p.jobs[second_block >= 0];
  const int block = second_block < 0 ? blockIdx.x : second_block;
  if (STACKS && (!MAX_VECTOR || job.stack.lines)) return pack<1, true>(job, block);
  with_width<(MAX_VECTOR ? MAX_VECTOR : 1)>(job.vector, [&](auto vector) {
    pack<decltype(vector)::VALUE, false>(job, block);
  });
}
