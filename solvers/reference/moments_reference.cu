// The mean and the deviation of each channel of an exact result, in float64. A warp takes one of them.
#include "ptx/portable.cuh"

struct Params {
  const float* y;
  float* moments;
  i64 channels, images, pixels;  // the last two of one mean
  i64 image_stride, channel_stride, pixel_stride;
};

extern "C" __global__ void __launch_bounds__(32) moments_reference(const __grid_constant__ Params p) {
  await_predecessor();
  const float* const first = p.y + blockIdx.x / p.channels * p.image_stride + blockIdx.x % p.channels * p.channel_stride;
  double sum = 0, squares = 0, *const of_lanes = reinterpret_cast<double*>(shared_memory());
  for (i64 image = 0; image < p.images; ++image)
    for (i64 pixel = threadIdx.x; pixel < p.pixels; pixel += 32) {
      const double y = first[image * p.image_stride + pixel * p.pixel_stride];
      sum += y, squares += y * y;
    }
  of_lanes[threadIdx.x] = sum, of_lanes[32 + threadIdx.x] = squares;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int lane = 1; lane < 32; ++lane) sum += of_lanes[lane], squares += of_lanes[32 + lane];
  const double mean = sum / (p.images * p.pixels), variance = squares / (p.images * p.pixels) - mean * mean;
  p.moments[2 * blockIdx.x] = mean, p.moments[2 * blockIdx.x + 1] = variance > 0 ? sqrtf(variance) : 0;
}
