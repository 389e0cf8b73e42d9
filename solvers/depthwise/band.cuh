// With BAND > 1 a line is BAND rows of y, and STRIDE times as many of x. The filter is square, with the same
// stride and padding on both axes, so rows are unrolled as columns are, and each is read only once.
#pragma once
#include "strip.cuh"

constexpr int SOURCE_HEIGHT = BACKWARD ? BAND : BAND * STRIDE;
constexpr int RESULT_HEIGHT = BAND == 1 ? 1 : BACKWARD ? BAND * STRIDE : BAND;
constexpr int FIRST_ROW = furthest_source_column(-1, RESULT_HEIGHT);
constexpr int LAST_ROW = furthest_source_column(1, RESULT_HEIGHT);

// How many of the band's result rows have met the source's rows up to `row` through filter row `tap`.
__device__ constexpr int rows_reached(int row, int tap) {
  const int count = BACKWARD ? (row + 1) * STRIDE - PAD : floor_divide(row + PAD - tap, STRIDE) + 1;
  return row < FIRST_ROW || count < 0 ? 0 : row == LAST_ROW || count > RESULT_HEIGHT ? RESULT_HEIGHT : count;
}

// The source's rows that are inside, counted from FIRST_ROW. Unless RAGGED_ROWS, the band's own rows all are.
struct BandRows {
  int first, count, first_bytes, step_bytes;
};

// Reads each source row, and calls add(result_row, filter_row) on all that it joins. open(result_row) comes
// before a result row's first add in forward order, and close(result_row) after its last.
template <int ROW = FIRST_ROW, class Open, class Add, class Close>
DEVICE void walk_band(SourceWindow& window, const BandRows& rows, Open open, Add add, Close close) {
#pragma unroll
  for (int row = rows_reached(ROW - 1, 0); row < rows_reached(ROW, 0); ++row) open(row);
  const int index = ROW - FIRST_ROW - rows.first;
  if ((!RAGGED_ROWS && ROW >= 0 && ROW < SOURCE_HEIGHT) || u32(index) < u32(rows.count)) {
    window.load(rows.first_bytes + index * rows.step_bytes);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int row = BACKWARD ? ROW * STRIDE - PAD + tap : (ROW + PAD - tap) / STRIDE;
      if (row >= 0 && row < RESULT_HEIGHT && source_column(row, tap) == ROW) add(row, tap);
    }
  }
#pragma unroll
  for (int row = rows_reached(ROW - 1, TAPS - 1); row < rows_reached(ROW, TAPS - 1); ++row) close(row);
  if constexpr (ROW < LAST_ROW) walk_band<ROW + 1>(window, rows, open, add, close);
}
