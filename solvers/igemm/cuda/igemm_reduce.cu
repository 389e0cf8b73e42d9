// The second half of split-K: adds the partial sums in a fixed order, and writes the result in its own layout.
#include "config.cuh"
#include "dispatch.cuh"
#include "epilogue.cuh"
#include "modes.cuh"

struct Params {
  Sum* partials;
  Result* result;
  Epilogue epilogue;
  int elements, block_elements, splits;
  int vector, split_unroll;  // a thread's neighbours in the result, and the splits it loads before it adds any
  int lanes_log2;  // of the threads that share one vector's splits
  int has_whole_lines;  // a block reads each of its cache lines whole, so no other block needs them
  i64 split_stride;
  Modes source;  // where an element of the result is in a split
  Divisor channel_stride, channels;
  Divisor block_channels;  // for TRANSPOSES_TAPS, as is the next
  int taps;
};

constexpr int MAX_THREADS = 256, LINE_SUMS = 128 / sizeof(Sum);

template <int VECTOR, int SPLIT_UNROLL>
DEVICE void reduce(const Params& p) {
  const int warp_vectors = 32 >> p.lanes_log2, lanes = 1 << p.lanes_log2;
  const int lane = threadIdx.x % 32, in_block = (threadIdx.x / 32 * warp_vectors + (lane & warp_vectors - 1)) * VECTOR;
  const int element = blockIdx.x * p.block_elements + in_block, first_split = lane >> 5 - p.lanes_log2;
  const int splits = in_block < p.block_elements && element < p.elements ? p.splits : 0;
  // Without CONTIGUOUS, each element of a vector comes from a place of its own.
  constexpr int RUN = CONTIGUOUS ? VECTOR : 1, RUNS = VECTOR / RUN;
  Sum* sources[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) sources[run] = p.partials + offset_of(element + run, p.source);
  await_predecessor();

  Sum sums[VECTOR] = {};
#pragma unroll(RUNS > 1 ? 1 : 2)
  for (int split = first_split; split < splits; split += SPLIT_UNROLL * lanes) {
    Vector<Sum, RUN> read[SPLIT_UNROLL][RUNS] = {};
#pragma unroll
    for (int i = 0; i < SPLIT_UNROLL; ++i)
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        if (split + i * lanes < splits)
          read[i][run] = load_vector<Sum, RUN>(sources[run] + (split + i * lanes) * p.split_stride);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j)
#pragma unroll
      for (int i = 0; i < SPLIT_UNROLL; ++i) sums[j] += read[i][j / RUN].values[j % RUN];
  }
  for (int distance = warp_vectors; distance < 32; distance *= 2)
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) sums[j] += __shfl_xor_sync(~0u, sums[j], distance);
  // The partial sums are dead now, but L2 would still write them to memory when it evicts them.
  if (CONTIGUOUS && p.has_whole_lines) {
    __syncthreads();
    for (int split = first_split; in_block % LINE_SUMS == 0 && split < splits; split += lanes)
      discard_line(sources[0] + split * p.split_stride);
  }
  const bool stores = !first_split && splits;
  if constexpr (TRANSPOSES_TAPS) {
    Sum* const ordered = reinterpret_cast<Sum*>(shared_memory());
    int tap = in_block;
    const int channel = take_digit(tap, p.block_channels);
#pragma unroll
    for (int j = 0; stores && j < VECTOR; ++j) ordered[(channel + j) * p.taps + tap] = sums[j];
    __syncthreads();
#pragma unroll
    for (int j = 0; stores && j < VECTOR; ++j) sums[j] = ordered[in_block + j];
  }
  if (!stores) return;
  int above = divide(element, p.channel_stride);
  store_result<VECTOR, CHANNELS_ARE_INNER>(p.epilogue, p.result, element, take_digit(above, p.channels), sums);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) igemm_reduce(const __grid_constant__ Params p) {
  with_width<4>(p.vector, [&](auto vector) {
    if (MAX_UNROLL > 2 && p.split_unroll > 2) reduce<decltype(vector)::VALUE, MAX_UNROLL>(p);
    else reduce<decltype(vector)::VALUE, 2>(p);
  });
}
