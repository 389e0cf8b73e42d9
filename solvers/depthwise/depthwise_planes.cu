// Backward-weights of a depthwise layer, channels last, with planes so small that a thread takes whole ones,
// straight from global memory. The geometry is compiled in, so products with the padding are left out and no
// index is computed. LANES neighbouring threads take LANE_CHANNELS channels each, and the rest other images.
#include "divisor.cuh"
#include "partials.cuh"

struct Params {
  const Element* x;
  const Element* y;
  Gradient gradient;
  int images, channels, block_images;
  Divisor channel_tiles;
};

constexpr int TAPS = FILTER_HEIGHT * FILTER_WIDTH, SUMS = LANE_CHANNELS * TAPS, IMAGE_LANES = THREADS / LANES;

// Its values stay packed in words until they are used. The compiler puts off the loads that lack a register.
template <int PIXELS>
struct Plane {
  static constexpr int BYTES = LANE_CHANNELS * sizeof(Element), PER_WORD = 4 / sizeof(Element);
  Vector<u32, (BYTES + 3) / 4> pixels[PIXELS];

  DEVICE Plane(const Element* tensor, int image, int channel, int channels) {
    const Element* const first = tensor + (i64(image) * PIXELS * channels + channel);
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
      const Element* const from = first + i * channels;
      if constexpr (BYTES >= 4) pixels[i] = *reinterpret_cast<const Vector<u32, BYTES / 4>*>(from);
      else pixels[i].values[0] = *reinterpret_cast<const u16*>(from);
    }
  }

  DEVICE float value(int pixel, int channel) const {
    return widen(from_bits<Element>(pixels[pixel].values[channel / PER_WORD] >> channel % PER_WORD * 16));
  }
};

DEVICE void add_image(float (&sums)[SUMS], const Params& p, int image, int channel) {
  const Plane<X_HEIGHT * X_WIDTH> x(p.x, image, channel, p.channels);
  const Plane<Y_HEIGHT * Y_WIDTH> y(p.y, image, channel, p.channels);
#pragma unroll
  for (int pixel = 0; pixel < Y_HEIGHT * Y_WIDTH; ++pixel)
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const int c = i / TAPS, tap = i % TAPS;
      const int row = pixel / Y_WIDTH * STRIDE_HEIGHT + tap / FILTER_WIDTH * DILATION_HEIGHT - PAD_HEIGHT;
      const int column = pixel % Y_WIDTH * STRIDE_WIDTH + tap % FILTER_WIDTH * DILATION_WIDTH - PAD_WIDTH;
      if (row >= 0 && row < X_HEIGHT && column >= 0 && column < X_WIDTH)
        sums[i] += y.value(pixel, c) * x.value(row * X_WIDTH + column, c);
    }
}

// Asking for one block to an SM makes the compiler spend its registers on loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS, 1) depthwise_planes(const __grid_constant__ Params p) {
  int split = blockIdx.x;
  const int first_channel = take_digit(split, p.channel_tiles) * LANES * LANE_CHANNELS;
  const int channel = first_channel + threadIdx.x % LANES * LANE_CHANNELS;
  const int first_image = split * p.block_images;
  const int end = channel < p.channels ? min(p.block_images, p.images - first_image) : 0;
  float sums[SUMS] = {};
  await_predecessor();
#pragma unroll 1
  for (int image = threadIdx.x / LANES; image < end; image += IMAGE_LANES)
    add_image(sums, p, first_image + image, channel);

  // Each image lane's sums lie as the block's part of w does. They are added in a fixed order.
  float* const scratch = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int i = 0; i < SUMS; ++i) scratch[threadIdx.x * SUMS + i] = sums[i];
  __syncthreads();
  const int elements = min(LANES * LANE_CHANNELS, p.channels - first_channel) * TAPS;
#pragma unroll 1
  for (int element = threadIdx.x; element < elements; element += THREADS) {
    float sum = 0;
#pragma unroll
    for (int lane = 0; lane < IMAGE_LANES; ++lane) sum += scratch[lane * LANES * SUMS + element];
    store_gradient(p.gradient, split, i64(first_channel) * TAPS + element, sum);
  }
}
