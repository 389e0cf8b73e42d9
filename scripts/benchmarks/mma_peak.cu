// Nothing but mma.sync, on operands that stay in registers.
#include "element.cuh"

struct Params {
  const u32* operands;
  float* sums;
  int rounds;
};

constexpr int THREADS = 256, ROW_BLOCKS = 4, COLUMN_BLOCKS = 8;  // a warp's 64 x 64, as in the largest tile

extern "C" __global__ void __launch_bounds__(THREADS) mma_peak(const __grid_constant__ Params p) {
  await_predecessor();
  u32 rows[ROW_BLOCKS][4], columns[COLUMN_BLOCKS][2];
  const u32* next = p.operands + threadIdx.x * (4 * ROW_BLOCKS + 2 * COLUMN_BLOCKS);
  for (auto& fragment : rows)
    for (u32& word : fragment) word = *next++;
  for (auto& fragment : columns)
    for (u32& word : fragment) word = *next++;
  float sums[ROW_BLOCKS * COLUMN_BLOCKS][4] = {}, total = 0;
#pragma unroll 1
  for (int round = 0; round < p.rounds; ++round)
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; ++i)
      mma<Element>(sums[i], rows[i % ROW_BLOCKS], columns[i / ROW_BLOCKS][0], columns[i / ROW_BLOCKS][1]);
  for (auto& fragment : sums)
    for (float sum : fragment) total += sum;
  p.sums[blockIdx.x * THREADS + threadIdx.x] = total;
}
