// Adds the partial sums of each element of w in a fixed order. The rows of a block share the splits.
#include "partials.cuh"

constexpr int THREADS = 256;

struct Params {
  Gradient gradient;
  int splits, column_bits;
};

extern "C" __global__ void __launch_bounds__(THREADS) sum_partials(const __grid_constant__ Params p) {
  constexpr int BATCH = 8;  // loads in flight
  const int thread = threadIdx.x, columns = 1 << p.column_bits, rows = THREADS >> p.column_bits;
  const i64 element = i64(blockIdx.x) * columns + (thread & (columns - 1));
  const bool inside = element < p.gradient.elements;
  await_predecessor();
  float sums[BATCH] = {};
  for (int first = thread >> p.column_bits; inside && first < p.splits; first += BATCH * rows) {
    float terms[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int split = first + i * rows;
      terms[i] = split < p.splits ? p.gradient.partials[split * p.gradient.elements + element] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) sums[i] += terms[i];
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < BATCH; ++i) sum += sums[i];
  float* row_sums = reinterpret_cast<float*>(shared_memory());
  row_sums[thread] = sum;
  __syncthreads();
  if (thread >= columns || !inside) return;
  for (int row = 1; row < rows; ++row) sum += row_sums[row * columns + thread];
  p.gradient.weights[element] = narrow<Element>(sum);
}
