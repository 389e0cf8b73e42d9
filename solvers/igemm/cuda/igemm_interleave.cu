// Weaves the dense phases of strided backward-data into planar dx, so that dx is written in vectors.
// A thread finds its pixels' sources once, and uses them for several planes.
#include "divisor.cuh"
#include "epilogue.cuh"

using Source = Either<FROM_SUMS, Sum, Result>;

struct Spread {
  Divisor size, stride;
  int first_phase, position_stride;
};

struct Params {
  const Source* phases;
  Result* result;
  Epilogue epilogue;
  int planes, phase_plane_elements;
  Divisor plane_vectors, channels;
  Spread axes[3];
  int phase_offsets[72];  // negative where a phase has no taps
};

constexpr int THREADS = 256, PLANES = 4;

extern "C" __global__ void __launch_bounds__(THREADS) igemm_interleave(const __grid_constant__ Params p) {
  int* const phase_offsets = reinterpret_cast<int*>(shared_memory());
  if (threadIdx.x < 72) phase_offsets[threadIdx.x] = p.phase_offsets[threadIdx.x];
  __syncthreads();
  int first_plane = blockIdx.x * THREADS + threadIdx.x;
  const int first_pixel = take_digit(first_plane, p.plane_vectors) * VECTOR;
  first_plane *= PLANES;
  int sources[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    int pixel = first_pixel + i, source = 0, signs = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      int position = axis ? take_digit(pixel, p.axes[axis].size) : pixel;
      const int phase_offset = phase_offsets[p.axes[axis].first_phase + take_digit(position, p.axes[axis].stride)];
      source += phase_offset + position * p.axes[axis].position_stride;
      signs |= phase_offset;
    }
    sources[i] = signs < 0 ? -1 : source;
  }
  await_predecessor();

  Sum sums[PLANES][VECTOR] = {};
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane)
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      if (sources[i] >= 0 && first_plane + plane < p.planes)
        sums[plane][i] = widen(p.phases[sources[i] + (first_plane + plane) * p.phase_plane_elements]);
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) {
    int image = first_plane + plane;
    if (image >= p.planes) return;
    const i64 offset = i64(image) * p.plane_vectors.value * VECTOR + first_pixel;
    add_bias<VECTOR, false>(p.epilogue, take_digit(image, p.channels), sums[plane]);
    store_narrowed<VECTOR>(p.result + offset, sums[plane]);
  }
}
