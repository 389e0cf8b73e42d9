// Adds up the splits of a reduction in a fixed order, and writes the result in its own layout.
#include "digits.cuh"
#include "epilogue.cuh"

struct Params {
  const Sum* partials;
  Result* result;
  Epilogue epilogue;
  int elements, splits;
  int lanes_log2;  // of the threads that share one vector's splits
  i64 split_stride;
  Digits source;  // where an element of the result is in a split
  Divisor channel_stride, channels;
};

constexpr int THREADS = 256, BATCH = 4;

extern "C" __global__ void __launch_bounds__(THREADS) igemm_reduce(const __grid_constant__ Params p) {
  const int warp_vectors = 32 >> p.lanes_log2, lanes = 1 << p.lanes_log2;
  const int warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int element = (warp * warp_vectors + (lane & warp_vectors - 1)) * VECTOR;
  const int first_split = lane >> 5 - p.lanes_log2, splits = element < p.elements ? p.splits : 0;
  const Sum* const partials = p.partials + offset_of(element, p.source);
  await_predecessor();

  Sum sums[VECTOR] = {};
#pragma unroll 2
  for (int split = first_split; split < splits; split += BATCH * lanes) {
    Vector<Sum, VECTOR> read[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (split + i * lanes < splits) read[i] = load_vector<Sum, VECTOR>(partials + (split + i * lanes) * p.split_stride);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j)
      sums[j] += (read[0].values[j] + read[1].values[j]) + (read[2].values[j] + read[3].values[j]);
  }
  for (int distance = warp_vectors; distance < 32; distance *= 2)
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) sums[j] += __shfl_xor_sync(~0u, sums[j], distance);
  if (first_split || !splits) return;
  int above = divide(element, p.channel_stride);
  store_result<VECTOR, CHANNELS_ARE_INNER>(p.epilogue, p.result, element, take_digit(above, p.channels), sums);
}
