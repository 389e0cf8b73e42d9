// Any direction of any convolution in float64, as
//   result[group, row, column, position] = sum of image[group, row, term, at(position, tap)]
//                                                * filter[group, column, term, tap]
// over terms and taps. `lanes` threads share the taps of one item: COLUMNS columns at one position.
#include "ptx/portable.cuh"

constexpr int COLUMNS = 8;

struct Operand {
  i64 group, line, term, axes[3];  // strides in elements; `line` is the row or the column
};

// One coordinate of an item: item / step % count.
struct Digit {
  i64 step, count;
};

struct Params {
  const char* image;
  const char* filter;
  const char* bias;
  const char* residual;
  const char* scale;
  char* result;
  Operand image_strides, filter_strides, result_strides;  // result: `term` is the column
  Digit group, row, column_block, position;
  i64 items;
  int columns, terms;
  int image_sizes[3], filter_sizes[3], result_sizes[3], pad[3], stride[3], dilation[3], tap_step[3];
  int transposed, activation, late_residual, lanes, lanes_first, bias_dtype, result_dtype;
  float negative_slope, result_range[2];
};

enum { FP32, FP16, BF16, INT8, INT32, FP8 };  // the codes of solvers/dtypes.py

DEVICE double read(int dtype, const char* tensor, i64 index) {
  switch (dtype) {
    case FP32: return reinterpret_cast<const float*>(tensor)[index];
    case FP16: return to_float(reinterpret_cast<const Half*>(tensor)[index]);
    case BF16: return __uint_as_float(u32(reinterpret_cast<const u16*>(tensor)[index]) << 16);
    case INT8: return reinterpret_cast<const i8*>(tensor)[index];
    case INT32: return reinterpret_cast<const int*>(tensor)[index];
    case FP8: return to_float(reinterpret_cast<const Float8*>(tensor)[index]);
  }
  __trap();
  return 0;
}

DEVICE i64 digit(i64 item, const Digit& of) { return item / of.step % of.count; }

DEVICE i64 offset(const Operand& strides, i64 group, i64 line, i64 term, const int (&at)[3]) {
  return group * strides.group + line * strides.line + term * strides.term + at[0] * strides.axes[0] +
         at[1] * strides.axes[1] + at[2] * strides.axes[2];
}

DEVICE double activated(int activation, double negative_slope, double value) {
  if (activation == 1) return value < 0 ? 0 : value;
  if (activation == 2) return value < 0 ? 0 : value > 6 ? 6 : value;
  if (activation == 3) return value / (1 + exp(-value));
  if (activation == 4) return value * (1 + erf(value * 0.7071067811865476)) / 2;
  if (activation == 5) return value < -3 ? 0 * value : value > 3 ? value : value * (value + 3) / 6;
  if (activation == 6) return value < 0 ? value * negative_slope : value;
  if (activation == 7) return value * (1 + tanh(0.7978845608028654 * (value + 0.044715 * value * value * value))) / 2;
  if (activation == 8) return value * negative_slope;
  return value;
}

extern "C" __global__ void __launch_bounds__(512) conv_reference(const __grid_constant__ Params p) {
  await_predecessor();
  const int block_items = blockDim.x / p.lanes, lane_step = p.lanes_first ? 1 : block_items;
  const int lane = threadIdx.x / lane_step % p.lanes;
  const int place = p.lanes_first ? threadIdx.x / p.lanes : threadIdx.x % block_items;
  const i64 item = i64(blockIdx.x) * block_items + place;
  const i64 group = digit(item, p.group), row = digit(item, p.row), pixel = digit(item, p.position);
  const int column = digit(item, p.column_block) * COLUMNS;
  const int columns = p.columns - column < COLUMNS ? p.columns - column : COLUMNS;
  const int position[3] = {int(pixel / p.result_sizes[2] / p.result_sizes[1]),
                           int(pixel / p.result_sizes[2] % p.result_sizes[1]), int(pixel % p.result_sizes[2])};

  // Transposed, only every tap_step-th tap lands on a pixel of the image.
  int first[3], counts[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int step = p.tap_step[axis], taps = p.filter_sizes[axis], tries = step < taps ? step : taps;
    int tap = 0;
    if (p.transposed)
      while (tap < tries && (position[axis] + p.pad[axis] - tap * p.dilation[axis]) % p.stride[axis]) ++tap;
    first[axis] = tap;
    counts[axis] = tap < tries ? (taps - 1 - tap) / step + 1 : 0;
  }

  double sums[COLUMNS] = {};
  const i64 taps = item < p.items ? i64(counts[0]) * counts[1] * counts[2] : 0;
  for (i64 index = lane; index < taps; index += p.lanes) {
    const i64 line = index / counts[2];
    const int steps[3] = {int(line / counts[1]), int(line % counts[1]), int(index % counts[2])};
    int tap[3], at[3];
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      tap[axis] = first[axis] + steps[axis] * p.tap_step[axis];
      const int reach = tap[axis] * p.dilation[axis] - p.pad[axis];
      at[axis] = p.transposed ? (position[axis] - reach) / p.stride[axis] : position[axis] * p.stride[axis] + reach;
      inside = inside && at[axis] >= 0 && at[axis] < p.image_sizes[axis];
    }
    if (!inside) continue;
    i64 image = offset(p.image_strides, group, row, 0, at), filter = offset(p.filter_strides, group, column, 0, tap);
#pragma unroll 2
    for (int term = 0; term < p.terms; ++term) {
      const double value = read(DTYPE, p.image, image);
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i)
        if (i < columns) sums[i] += value * read(DTYPE, p.filter, filter + i * p.filter_strides.line);
      image += p.image_strides.term;
      filter += p.filter_strides.term;
    }
  }

  double* shares = reinterpret_cast<double*>(shared_memory());
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) shares[i * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();
  if (item >= p.items) return;
  for (int i = lane; i < columns; i += p.lanes) {
    double sum = 0;
    for (int other = 0; other < p.lanes; ++other) sum += shares[i * blockDim.x + threadIdx.x + (other - lane) * lane_step];
    const i64 channel = group * p.columns + column + i, to = offset(p.result_strides, group, row, column + i, position);
    if (p.scale) sum *= read(FP32, p.scale, channel);
    if (p.bias) sum += read(p.bias_dtype, p.bias, channel);
    if (p.late_residual) sum = activated(p.activation, p.negative_slope, sum);
    if (p.residual) sum += read(p.result_dtype, p.residual, to);
    if (!p.late_residual) sum = activated(p.activation, p.negative_slope, sum);
    sum = sum < p.result_range[0] ? p.result_range[0] : sum > p.result_range[1] ? p.result_range[1] : sum;
    if (p.result_dtype == INT32) reinterpret_cast<int*>(p.result)[to] = int(i64(sum));
    else reinterpret_cast<float*>(p.result)[to] = sum;
  }
}
