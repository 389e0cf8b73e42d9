// The norm over each pixel's channels, in one pass. A thread holds a patch of channels and pixels in registers, and
// the `lanes` threads that share its pixels add up their squares in shared memory.
//
// CHANNELS_LAST   whether a vector runs along the channels, or else along the pixels
// VECTOR          the elements in one access
// HELD            the vectors in a patch
#include "access.cuh"
#include "divisor.cuh"
#include "epilogue.cuh"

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

using Elements = Packed<Element, VECTOR>;

DEVICE void pin(Elements& elements) {
#pragma unroll
  for (auto& word : elements.words) {
    u32 whole = word;
    pin(whole), word = whole;
  }
}

extern "C" __global__ void __launch_bounds__(HELD > 4 ? 768 : 1024, 1) norm_pixels(const __grid_constant__ Params p) {
  const int lanes = p.lanes.value, columns = p.columns.value, pitch = lanes | 1;
  int slower = threadIdx.x;  // neighbouring threads take neighbouring vectors
  const int faster = take_digit(slower, CHANNELS_LAST ? p.lanes : p.columns);
  const int lane = CHANNELS_LAST ? faster : slower, column = CHANNELS_LAST ? slower : faster;
  const int place = blockIdx.x * columns * (CHANNELS_LAST ? HELD : 1) + column;
  const bool is_inside = lane < lanes && column < columns && place < p.places;
  // The vectors of a patch lie `step` apart. Those beyond the tensor's edge load the first one again.
  const auto exists = [&](int i) {
    return is_inside && (CHANNELS_LAST ? place + i * columns < p.places : lane + i * lanes < p.channels);
  };
  int image = place;
  const int in_plane = CHANNELS_LAST ? 0 : take_digit(image, p.plane_vectors);
  const i64 plane = CHANNELS_LAST ? 1 : i64(p.plane_vectors.value) * VECTOR;
  const int first_channel = CHANNELS_LAST ? lane * VECTOR : lane;
  const i64 first = is_inside ? (i64(image) * p.channels + first_channel) * plane + in_plane * VECTOR : 0;
  const i64 step = CHANNELS_LAST ? columns * p.channels : lanes * plane;

  await_predecessor();
  Elements x[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) x[i] = *Elements::at(p.x + first + (exists(i) ? i * step : 0));

  float* const factors = reinterpret_cast<float*>(shared_memory());  // for each pixel of the tile
  float* const lane_squares = factors + PIXELS * columns;
  float squares[PIXELS] = {};
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
#pragma unroll
    for (auto& word : x[i].words) word = CHANNELS_LAST || exists(i) ? word : 0;
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) squares[CHANNELS_LAST ? i : k] += x[i][k] * x[i][k];
  }
  float weights[CHANNELS], biases[CHANNELS];  // the barriers hide these loads
#pragma unroll
  for (int index = 0; index < CHANNELS; ++index) {
    const int channel = CHANNELS_LAST ? first_channel + index : exists(index) ? lane + index * lanes : 0;
    weights[index] = parameter_or(p.weight, channel, 1), biases[index] = parameter_or(p.bias, channel, 0);
  }
  if (lane < lanes && column < columns) {
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; ++pixel)
      lane_squares[(pixel * columns + column) * pitch + lane] = squares[pixel];
  }
  __syncthreads();
  for (int pixel = threadIdx.x; pixel < PIXELS * columns; pixel += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (int other = 0; other < lanes; ++other) total += lane_squares[pixel * pitch + other];
    factors[pixel] = p.gain / at_least(sqrtf(total), p.epsilon);
  }
  __syncthreads();
  if (!is_inside) return;
  float own_factors[PIXELS];
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; ++pixel) own_factors[pixel] = factors[pixel * columns + column];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    pin(x[i]);  // widening again takes fewer registers than keeping the widened values
    float results[VECTOR];
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      const int pixel = CHANNELS_LAST ? i : k, index = CHANNELS_LAST ? k : i;
      const float z = fmaf(x[i][k] * own_factors[pixel], weights[index], biases[index]);
      results[k] = ACTIVATION == IDENTITY ? z : activated<ACTIVATION>(z, p.negative_slope);
    }
    if (exists(i)) store_rounded(p.y + first + i * step, results);
  }
}
