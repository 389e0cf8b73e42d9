// Interleaves the dense phases of strided backward-data into channels-first dx, so that dx is written in vectors.
// A thread finds its pixels' sources once, and uses them for many planes.
#include "config.cuh"
#include "dispatch.cuh"
#include "divisor.cuh"
#include "epilogue.cuh"

using Source = Either<FROM_SUMS, Sum, Result>;

struct PhaseAxis {
  Divisor size, stride;
  int first_phase, position_stride;
};

struct Params {
  const Source* phases;
  Result* result;
  Epilogue epilogue;
  int planes, phase_plane_elements;
  int plane_step;  // between one thread's planes
  int vector;      // the pixels of dx in one store
  Divisor plane_vectors, channels;
  PhaseAxis axes[3];
  int phase_offsets[72];  // MAX_PHASES on the host. Negative where a phase has no taps
};

constexpr int THREADS = 256, BATCH = 4;  // the planes whose loads are in flight together
constexpr int MAX_PHASES = sizeof(Params::phase_offsets) / sizeof(int);

template <class T, int VECTOR>
DEVICE void finish(const Params& p, Result* to, T (&values)[VECTOR], int plane) {
  if constexpr (FROM_SUMS) {
    const int channel = take_digit(plane, p.channels);
    if constexpr (BIAS_ONLY) {
      scale_and_add_bias<VECTOR, false>(p.epilogue, channel, values);
      store_narrowed<VECTOR>(to, values);
    } else {
      store_result<VECTOR, false>(p.epilogue, p.result, to - p.result, channel, values);
    }
  } else {
    Vector<T, VECTOR> vector;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) vector.values[i] = values[i];
    *reinterpret_cast<Vector<T, VECTOR>*>(to) = vector;
  }
}

template <int VECTOR>
DEVICE void interleave(const Params& p, const int* phase_offsets) {
  int first_plane = blockIdx.x * THREADS + threadIdx.x;
  const int first_pixel = take_digit(first_plane, p.plane_vectors) * VECTOR;
  if (first_plane >= p.plane_step) return;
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

#pragma unroll 1
  for (u32 batch = first_plane; batch < p.planes; batch += BATCH * p.plane_step) {
    Source read[BATCH][VECTOR] = {};
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const u32 plane = batch + b * p.plane_step;
      const Source* const from = p.phases + plane * p.phase_plane_elements;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        if (sources[i] >= 0 && plane < p.planes) read[b][i] = from[sources[i]];
    }
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      int plane = batch + b * p.plane_step;
      if (plane >= p.planes) return;
      Result* const to = p.result + i64(plane) * p.plane_vectors.value * VECTOR + first_pixel;
      finish(p, to, read[b], plane);
    }
  }
}

// Four blocks are the 1,024 threads that the host plans for an SM, so registers must leave room for them.
extern "C" __global__ void __launch_bounds__(THREADS, 4) igemm_interleave(const __grid_constant__ Params p) {
  // Lanes index the table differently, which constant memory would serve one by one.
  int* const phase_offsets = reinterpret_cast<int*>(shared_memory());
  if (threadIdx.x < MAX_PHASES) phase_offsets[threadIdx.x] = p.phase_offsets[threadIdx.x];
  __syncthreads();
  with_width<(sizeof(Result) == 4 ? 4 : 8)>(p.vector, [&](auto vector) {
    interleave<decltype(vector)::VALUE>(p, phase_offsets);
  });
}
