// The norm over each pixel's channels, in one pass. A thread holds a patch of channels and pixels in registers, and
// the `lanes` threads that share its pixels add up their squares in shared memory.
//
// CHANNELS_LAST   whether a vector runs along the channels, or else along the pixels
// VECTOR          the elements in one access
#include "access.cuh"
#include "divisor.cuh"
#include "epilogue.cuh"

constexpr int HELD = 8;  // vectors in a patch
constexpr int CHANNELS = CHANNELS_LAST ? VECTOR : HELD, PIXELS = CHANNELS_LAST ? HELD : VECTOR;

struct Params {
  const Element* x;
  Result* y;
  const Parameter *weight, *bias;  // null where absent
  float gain, epsilon, negative_slope;
  Divisor lanes, columns;
  Divisor plane_vectors;  // in channels first
  int channels;
  int places;  // in all images: pixels in channels last, or else vectors of them
};

extern "C" __global__ void __launch_bounds__(512, 1) norm_pixels(const __grid_constant__ Params p) {
  const int lanes = p.lanes.value, columns = p.columns.value, pitch = lanes | 1;
  int slower = threadIdx.x;  // neighbouring threads take neighbouring vectors
  const int faster = take_digit(slower, CHANNELS_LAST ? p.lanes : p.columns);
  const int lane = CHANNELS_LAST ? faster : slower, column = CHANNELS_LAST ? slower : faster;
  const bool is_in_tile = lane < lanes && column < columns;
  const int first_place = blockIdx.x * columns * (CHANNELS_LAST ? HELD : 1) + column;
  const auto channel_of = [&](int index) { return CHANNELS_LAST ? lane * VECTOR + index : lane + index * lanes; };
  const auto place_of = [&](int i) { return first_place + (CHANNELS_LAST ? i * columns : 0); };
  const auto is_inside = [&](int i) { return is_in_tile && place_of(i) < p.places && (CHANNELS_LAST || channel_of(i) < p.channels); };
  const auto offset_of = [&](int i) {
    int image = place_of(i);
    if constexpr (CHANNELS_LAST) return i64(image) * p.channels + lane * VECTOR;
    const int in_plane = take_digit(image, p.plane_vectors);
    return ((i64(image) * p.channels + channel_of(i)) * p.plane_vectors.value + in_plane) * VECTOR;
  };

  await_predecessor();
  Vector<Element, VECTOR> x[HELD] = {};
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    if (is_inside(i)) x[i] = load_last_time(vector_at<VECTOR>(p.x + offset_of(i)));
  float weights[CHANNELS], biases[CHANNELS];
#pragma unroll
  for (int index = 0; index < CHANNELS; ++index) {
    const int channel = min(channel_of(index), p.channels - 1);
    weights[index] = parameter_or(p.weight, channel, 1), biases[index] = parameter_or(p.bias, channel, 0);
  }

  float* const factors = reinterpret_cast<float*>(shared_memory());  // for each pixel of the tile
  float* const lane_squares = factors + PIXELS * columns;
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; ++pixel) {
    float squares = 0;
#pragma unroll
    for (int index = 0; index < CHANNELS; ++index) {
      const float value = widen(CHANNELS_LAST ? x[pixel].values[index] : x[index].values[pixel]);
      squares = fmaf(value, value, squares);
    }
    if (is_in_tile) lane_squares[(pixel * columns + column) * pitch + lane] = squares;
  }
  __syncthreads();
  for (int pixel = threadIdx.x; pixel < PIXELS * columns; pixel += blockDim.x) {
    float squares = 0;
    for (int other = 0; other < lanes; ++other) squares += lane_squares[pixel * pitch + other];
    factors[pixel] = p.gain / at_least(sqrtf(squares), p.epsilon);
  }
  __syncthreads();
  if (!is_in_tile) return;
  float own_factors[PIXELS];
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; ++pixel) own_factors[pixel] = factors[pixel * columns + column];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    float results[VECTOR];
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const int pixel = CHANNELS_LAST ? i : k, index = CHANNELS_LAST ? k : i;
      const float z = fmaf(widen(x[i].values[k]) * own_factors[pixel], weights[index], biases[index]);
      results[k] = ACTIVATION == IDENTITY ? z : activated<ACTIVATION>(z, p.negative_slope);
    }
    if (is_inside(i)) store_rounded(p.y + offset_of(i), results);
  }
}
