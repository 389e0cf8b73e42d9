// One transform of Winograd's F(2x2, 3x3). A thread takes one tile of one channel, and multiplies it by a small
// matrix along both axes. With B, G and A named as in Lavin and Gray (2015), and each acting on both axes:
//   y = A^T sum_c (G w . B^T x)        dw = G^T sum_tiles (A dy . B^T x)
// A transformed tile has 4 x 4 points. The sums are GEMMs, one for each point.
#include "divisor.cuh"
#include "epilogue.cuh"
#include "tf32.cuh"

// Which matrix is applied: a `Transform` of transforms.py. The first three give points, and the others take them.
enum Transform { B_TRANSPOSED, G, A, A_TRANSPOSED, G_TRANSPOSED };
constexpr bool TO_POINTS = TRANSFORM < A_TRANSPOSED;
constexpr int AXIS_POINTS = 4, TILE_STEP = 2, THREADS = 256;
constexpr int PIXELS = TRANSFORM == B_TRANSPOSED ? 4 : TRANSFORM == G || TRANSFORM == G_TRANSPOSED ? 3 : 2;

// x, y or w. A filter is an image of one tile. What lies outside reads as zero, and is not written.
struct Pixels {
  float* start;
  i64 image_stride, channel_stride, row_stride, column_stride;
  int images, rows, columns;
  int first_row, first_column;  // of the first tile: negative with padding
};

struct Points {
  float* start;
  float* low_start;  // with SPLITS, `start` gets the high TF32 parts, and this the low ones
  i64 tile_stride, channel_stride, point_stride;
};

struct Params {
  Pixels pixels;
  Points points;
  Epilogue epilogue;
  int threads;
  int channels_are_inner;  // neighbouring threads take neighbouring channels, and otherwise tiles
  Divisor inner, tile_columns, tile_rows;
};

// B^T, G or A. The ways back use the same entries, transposed.
DEVICE float entry(int point, int pixel) {
  constexpr float B_T[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
  constexpr float G_[4][4] = {{1, 0, 0}, {0.5f, 0.5f, 0.5f}, {0.5f, -0.5f, 0.5f}, {0, 0, 1}};
  constexpr float A_[4][4] = {{1, 0}, {1, 1}, {1, -1}, {0, -1}};
  return PIXELS == 4 ? B_T[point][pixel] : PIXELS == 3 ? G_[point][pixel] : A_[point][pixel];
}

// Transforms each row, and writes it as a column. So a second call does the other axis, and restores the order.
template <int ROWS, int FROM, int TO>
DEVICE void transform_rows(const float (&from)[ROWS][FROM], float (&to)[TO][ROWS]) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row)
#pragma unroll
    for (int i = 0; i < TO; ++i) {
      to[i][row] = 0;
#pragma unroll
      for (int j = 0; j < FROM; ++j)
        if (const float factor = TO_POINTS ? entry(i, j) : entry(j, i)) to[i][row] += factor * from[row][j];
    }
}

DEVICE void store_point(const Points& points, i64 offset, float value) {
  u32 bits = __float_as_uint(value);
  if (SPLITS) points.low_start[offset] = __uint_as_float(split_tf32<true>(bits));
  points.start[offset] = __uint_as_float(bits);
}

extern "C" __global__ void __launch_bounds__(THREADS) winograd_transform(const __grid_constant__ Params p) {
  int outer = blockIdx.x * THREADS + threadIdx.x;
  const bool has_work = outer < p.threads;
  const int inner = take_digit(outer, p.inner);
  const int channel = p.channels_are_inner ? inner : outer, tile = p.channels_are_inner ? outer : inner;
  int image = tile;
  const int first_column = take_digit(image, p.tile_columns) * TILE_STEP + p.pixels.first_column;
  const int first_row = take_digit(image, p.tile_rows) * TILE_STEP + p.pixels.first_row;
  const auto is_inside = [&](int i, int j) {
    return image < p.pixels.images && u32(first_row + i) < p.pixels.rows && u32(first_column + j) < p.pixels.columns;
  };
  const auto pixel_offset = [&](int i, int j) {
    return image * p.pixels.image_stride + channel * p.pixels.channel_stride + (first_row + i) * p.pixels.row_stride +
           (first_column + j) * p.pixels.column_stride;
  };
  const i64 first_point = tile * p.points.tile_stride + channel * p.points.channel_stride;
  const auto point_offset = [&](int i, int j) { return first_point + (i * AXIS_POINTS + j) * p.points.point_stride; };
  await_predecessor();
  if (!has_work) return;

  constexpr int FROM = TO_POINTS ? PIXELS : AXIS_POINTS, TO = TO_POINTS ? AXIS_POINTS : PIXELS;
  float from[FROM][FROM], halfway[TO][FROM], to[TO][TO];
#pragma unroll
  for (int i = 0; i < FROM; ++i)
#pragma unroll
    for (int j = 0; j < FROM; ++j)
      if (TO_POINTS) from[i][j] = is_inside(i, j) ? p.pixels.start[pixel_offset(i, j)] : 0.0f;
      else from[i][j] = p.points.start[point_offset(i, j)];
  transform_rows(from, halfway);
  transform_rows(halfway, to);
#pragma unroll
  for (int i = 0; i < TO; ++i)
#pragma unroll
    for (int j = 0; j < TO; ++j) {
      if (TO_POINTS) store_point(p.points, point_offset(i, j), to[i][j]);
      else if (is_inside(i, j))
        store_result<1, false>(p.epilogue, p.pixels.start, pixel_offset(i, j), channel, &to[i][j]);
    }
}
