// A thread's strip of a line: STRIP columns of y, and STRIDE times as many of x. The filter's width
// (TAPS, STRIDE, DILATION, PAD) is compiled in, so that a row of the source is read once into registers.
#pragma once
#include "element.cuh"

constexpr int SOURCE_WIDTH = BACKWARD ? STRIP : STRIP * STRIDE, RESULT_WIDTH = BACKWARD ? STRIP * STRIDE : STRIP;

// Columns count from the strip's first, on both sides.
__device__ constexpr bool tap_hits(int column, int tap) {
  return !BACKWARD || (column + PAD - tap * DILATION) % STRIDE == 0;
}

__device__ constexpr int source_column(int column, int tap) {
  return BACKWARD ? (column + PAD - tap * DILATION) / STRIDE : column * STRIDE + tap * DILATION - PAD;
}

__device__ constexpr int furthest_source_column(int direction, int columns = RESULT_WIDTH) {
  int furthest = -(1 << 20);
  for (int column = 0; column < columns; ++column)
    for (int tap = 0; tap < TAPS; ++tap)
      if (tap_hits(column, tap) && direction * source_column(column, tap) > furthest)
        furthest = direction * source_column(column, tap);
  return direction * furthest;
}

__device__ constexpr int floor_divide(int number, int by) { return (number - (number < 0 ? by - 1 : 0)) / by; }

// Columns FIRST to LAST of a row, read in aligned chunks of CHUNK columns. A chunk lies wholly inside or
// outside the row, and those outside stay zero. Unless RAGGED, the strip's own WIDTH columns are inside.
// PITCH is the distance between columns, or 0 if only `pitch` knows it.
template <int FIRST, int LAST, int CHUNK, int WIDTH, int PITCH>
struct Window {
  static constexpr int START = floor_divide(FIRST, CHUNK) * CHUNK, CHUNKS = (LAST - START) / CHUNK + 1;
  static constexpr int BYTES = CHUNK * LANE_CHANNELS * sizeof(Element), PER_WORD = 4 / sizeof(Element);
  Vector<u32, (BYTES + 3) / 4> chunks[CHUNKS] = {};
  int column, row_width, column_bytes;

  DEVICE Window(int column, int row_width, int pitch)
      : column(column), row_width(row_width), column_bytes((PITCH ? PITCH : pitch) * sizeof(Element)) {}

  DEVICE void load(int strip_bytes) {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const int at = START + i * CHUNK;
      if ((!RAGGED && at >= 0 && at < WIDTH) || u32(column + at) < u32(row_width)) {
        const char* from = shared_memory() + (strip_bytes + at * column_bytes);
        if constexpr (BYTES >= 4) chunks[i] = *reinterpret_cast<const Vector<u32, BYTES / 4>*>(from);
        else chunks[i].values[0] = *reinterpret_cast<const Either<BYTES == 2, u16, unsigned char>*>(from);
      }
    }
  }

  DEVICE Sum value(int at, int channel) const {
    const int index = (at - START) % CHUNK * LANE_CHANNELS + channel;
    const u32 bits = chunks[(at - START) / CHUNK].values[index / PER_WORD] >> index % PER_WORD * (32 / PER_WORD);
    return widen(from_bits<Element>(bits));
  }
};

using SourceWindow =
    Window<furthest_source_column(-1), furthest_source_column(1), SOURCE_CHUNK, SOURCE_WIDTH, SOURCE_PITCH>;
