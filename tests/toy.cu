// A thread for each row: y = gain * x, the row's sum, and a total to which that sum is added.
#include "element.cuh"

struct Params {
  const float* x;
  const float* old_total;
  float *y, *sums, *total;
  int rows, columns;
  float gain;
};

extern "C" __global__ void toy(const Params p) {
  await_predecessor();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= p.rows) return;
  float sum = 0;
  for (int at = row * p.columns; at < (row + 1) * p.columns; ++at) {
    sum += p.x[at];
    p.y[at] = p.gain * p.x[at];
  }
  if (p.sums) p.sums[row] = sum;
  if (p.total) p.total[row] = p.old_total[row] + sum;
}
