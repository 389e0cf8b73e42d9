// All that is looked at after a call: one written operand against the reference, the guards, and the inputs.
#include "element.cuh"

struct Params {
  const Result* result;
  const Unrounded* exact;
  const u64* inputs;
  const i8* guards[4];
  char* findings;  // one Findings for each block
  i64 elements, input_words;
  int guard_bytes, poison;
  float relative, absolute, relative_half_step, least_half_step;  // of the `Tolerance`
};

struct Findings {
  double squared_error, squared_exact;
  u64 bad_elements, bad_guard_bytes, result_checksum, inputs_checksum;
};

// Odd weights, so that a change to any one word changes the sum.
DEVICE u64 weighted(u64 word, i64 index) { return word * (2 * index + 1); }

extern "C" __global__ void __launch_bounds__(512) inspect(const __grid_constant__ Params p) {
  await_predecessor();
  const i64 first = i64(blockIdx.x) * blockDim.x + threadIdx.x, step = i64(gridDim.x) * blockDim.x;
  Findings mine = {};
  float squared_error = 0, squared_exact = 0;
#pragma unroll 4
  for (i64 i = first; i < p.elements; i += step) {
    const Unrounded value = widen(p.result[i]), exact = p.exact[i];
    const float difference = is_same<Unrounded, int> ? float(i64(value) - i64(exact)) : value - exact;
    const float half_step = fmaxf(p.relative_half_step * fabsf(exact), p.least_half_step);
    const float distance = at_least(fabsf(difference) - half_step, 0.0f);
    squared_error += distance * distance;
    squared_exact += float(exact) * float(exact);
    mine.bad_elements += !(distance <= p.relative * fabsf(exact) + p.absolute);
    mine.result_checksum += weighted(__float_as_uint(value), i);
  }
  mine.squared_error = squared_error;
  mine.squared_exact = squared_exact;
#pragma unroll 4
  for (i64 i = first; i < p.input_words; i += step) mine.inputs_checksum += weighted(p.inputs[i], i);
  for (i64 i = first; i < p.guard_bytes; i += step)
    for (int guard = 0; guard < 4; ++guard) mine.bad_guard_bytes += p.guards[guard][i] != i8(p.poison);

  Findings* all = reinterpret_cast<Findings*>(shared_memory());
  all[threadIdx.x] = mine;
  for (int half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const Findings& other = all[threadIdx.x + half];
    mine.squared_error += other.squared_error;
    mine.squared_exact += other.squared_exact;
    mine.bad_elements += other.bad_elements;
    mine.bad_guard_bytes += other.bad_guard_bytes;
    mine.result_checksum += other.result_checksum;
    mine.inputs_checksum += other.inputs_checksum;
    all[threadIdx.x] = mine;
  }
  if (threadIdx.x == 0) reinterpret_cast<Findings*>(p.findings)[blockIdx.x] = mine;
}
