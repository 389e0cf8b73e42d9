// A norm in float64, as plain stages in which a thread works alone. Types are run-time values.
#include "ptx/portable.cuh"

// Absent where `data` is null.
struct Input {
  const void* data;
  int dtype;
};

struct Params {
  Input x, dy, y, residual, weight, bias, affine, shift, mean, inverse_deviation, running_mean, running_variance;
  float *exact_y, *exact_dx, *exact_dresidual, *exact_mean, *exact_inverse_deviation;
  float *exact_running_mean, *exact_running_variance, *exact_dweight, *exact_dbias, *exact_affine;
  double* part_sums;  // two for each image, channel and part of its pixels
  double* averages;   // two for each mean
  i64 items, n, c, pixels, groups, parts;
  int stage, is_batch, channels_last, training, activation;
  float epsilon, momentum, negative_slope, gain;
};

enum { IDENTITY, RELU, RELU6, SILU, GELU, HARDSWISH, LEAKY_RELU, GELU_TANH };

DEVICE double read(const Input& input, i64 index, double absent = 0) {
  if (!input.data) return absent;
  if (input.dtype == 0) return static_cast<const float*>(input.data)[index];
  const u16 bits = static_cast<const u16*>(input.data)[index];
  return input.dtype == 1 ? to_float(Half{bits}) : __uint_as_float(u32(bits) << 16);
}

__device__ __noinline__ double activated(int activation, double z, double negative_slope) {
  switch (activation) {
    case RELU: return z < 0 ? 0 : z;
    case RELU6: return z < 0 ? 0 : z > 6 ? 6 : z;
    case SILU: return z / (1 + exp(-z));
    case GELU: return z * (1 + erf(z * 0.7071067811865476)) / 2;
    case HARDSWISH: return z * (z < -3 ? 0 : z > 3 ? 1 : (z + 3) / 6);
    case LEAKY_RELU: return z < 0 ? z * negative_slope : z;
    case GELU_TANH: return z * (1 + tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))) / 2;
    default: return z;
  }
}

DEVICE double slope(int activation, double z, double negative_slope) {
  switch (activation) {
    case IDENTITY: return 1;
    case RELU: return z > 0;
    case RELU6: return z > 0 && z < 6;
    case HARDSWISH: return z <= -3 ? 0 : z < 3 ? z / 3 + 0.5 : 1;
    case LEAKY_RELU: return z > 0 ? 1 : negative_slope;
    default: return (activated(activation, z + 1e-5, 0) - activated(activation, z - 1e-5, 0)) / 2e-5;
  }
}

struct Place {
  i64 offset, channel, statistic;
};

DEVICE Place place_of(const Params& p, i64 image, i64 channel, i64 pixel) {
  const i64 offset = image * p.c * p.pixels + (p.channels_last ? pixel * p.c + channel : channel * p.pixels + pixel);
  return {offset, channel, p.is_batch ? channel : image * p.groups + channel / (p.c / p.groups)};
}

// Takes an index apart so that neighbours lie side by side in memory. An image has `length` items in a channel.
DEVICE void split_index(const Params& p, i64 index, i64 length, i64& image, i64& channel, i64& item) {
  image = index / (p.c * length);
  channel = p.channels_last ? index % p.c : index / length % p.c;
  item = p.channels_last ? index / p.c % length : index % length;
}

struct Gradient {
  double dz, normalised, inverse;
};

// The activation's input is rounded as `Norm` defines it.
DEVICE Gradient gradient_at(const Params& p, const Place& at) {
  const float x = read(p.x, at.offset), mean = read(p.training ? p.mean : p.running_mean, at.statistic);
  const float inverse = p.training ? float(read(p.inverse_deviation, at.statistic))
                                   : 1 / sqrtf(float(read(p.running_variance, at.statistic)) + p.epsilon);
  const float scale = float(read(p.affine, at.channel, read(p.weight, at.channel, 1))) * inverse;
  const float bias = read(p.affine, p.c + at.channel, read(p.bias, at.channel));
  const float z = fmaf(x - mean, scale, bias) + float(read(p.residual, at.offset));
  const double dz = read(p.dy, at.offset) * slope(p.activation, read(p.y, at.offset, z), p.negative_slope);
  return {dz, (double(x) - mean) * inverse, inverse};
}

// Forward, the sums of x and its square, which float64 keeps apart well enough. Backward, of dbias and dweight.
DEVICE void sum_part(const Params& p, i64 index) {
  i64 image, channel, part;
  split_index(p, index, p.parts, image, channel, part);
  double first = 0, second = 0;
  for (i64 pixel = part; pixel < p.pixels; pixel += p.parts) {
    const Place at = place_of(p, image, channel, pixel);
    const double x = read(p.x, at.offset) + read(p.shift, image * p.c + channel);
    const Gradient terms = p.dy.data ? gradient_at(p, at) : Gradient{x, x};
    first += terms.dz, second += terms.dz * terms.normalised;
  }
  double* to = p.part_sums + 2 * ((image * p.c + channel) * p.parts + part);
  to[0] = first, to[1] = second;
}

DEVICE void add_planes(const Params& p, i64 first, i64 step, i64 planes, bool is_weighted, double (&sums)[2]) {
  for (i64 plane = first; plane < first + planes * step; plane += step) {
    const double weight = is_weighted ? read(p.weight, plane % p.c, 1) : 1;
    for (i64 i = 0; i < 2 * p.parts; ++i) sums[i % 2] += weight * p.part_sums[2 * plane * p.parts + i];
  }
}

DEVICE double inverse_root(double value) {
  double root = rsqrtf(value);
  for (int i = 0; i < 2; ++i) root *= 1.5 - 0.5 * value * root * root;  // Newton's steps
  return root;
}

DEVICE void sum_totals(const Params& p, i64 index) {
  if (p.exact_dbias && index < p.c) {
    double sums[2] = {};
    add_planes(p, index, p.c, p.n, false, sums);
    p.exact_dbias[index] = sums[0];
    if (p.exact_dweight) p.exact_dweight[index] = sums[1];
  }
  if (p.exact_affine && index < p.c)
    p.exact_affine[index] = read(p.weight, index, 1), p.exact_affine[p.c + index] = read(p.bias, index);
  if (index >= (p.is_batch ? p.c : p.n * p.groups)) return;
  const i64 planes = p.is_batch ? p.n : p.c / p.groups;
  const double count = double(planes) * p.pixels;
  double sums[2] = {}, *averages = p.averages + 2 * index;
  add_planes(p, p.is_batch ? index : index * planes, p.is_batch ? p.c : 1, planes, p.dy.data, sums);
  if (p.dy.data) {
    for (int i = 0; i < 2; ++i) averages[i] = p.training ? sums[i] / count : 0;
    return;
  }
  const double old_mean = read(p.running_mean, index), old_variance = read(p.running_variance, index);
  const double mean = p.training ? sums[0] / count : old_mean;
  const double variance = p.training ? sums[1] / count - mean * mean : old_variance;
  p.exact_mean[index] = averages[0] = mean;
  p.exact_inverse_deviation[index] = averages[1] = inverse_root(variance + p.epsilon);
  if (!p.exact_running_mean) return;
  p.exact_running_mean[index] = old_mean + p.momentum * (mean - old_mean);
  p.exact_running_variance[index] = old_variance + p.momentum * (variance * count / (count - 1) - old_variance);
}

DEVICE void write_element(const Params& p, i64 index) {
  i64 image, channel, pixel;
  split_index(p, index, p.pixels, image, channel, pixel);
  const Place at = place_of(p, image, channel, pixel);
  const double weight = read(p.weight, channel, 1), *averages = p.averages + 2 * at.statistic;
  if (p.dy.data) {
    const Gradient terms = gradient_at(p, at);
    p.exact_dx[at.offset] = terms.inverse * (terms.dz * weight - averages[0] - terms.normalised * averages[1]);
    if (p.exact_dresidual) p.exact_dresidual[at.offset] = terms.dz;
  } else {
    const double x = read(p.x, at.offset) + read(p.shift, image * p.c + channel);
    const double z = (x - averages[0]) * averages[1] * weight + read(p.bias, channel);
    p.exact_y[at.offset] = activated(p.activation, z + read(p.residual, at.offset), p.negative_slope);
  }
}

// A pixel norm has only this stage.
DEVICE void write_pixel(const Params& p, i64 index) {
  const auto offset = [&](i64 channel) { return place_of(p, index / p.pixels, channel, index % p.pixels).offset; };
  double squares = 0;
  for (i64 channel = 0; channel < p.c; ++channel) squares += read(p.x, offset(channel)) * read(p.x, offset(channel));
  const double factor = p.gain * (squares > double(p.epsilon) * p.epsilon ? inverse_root(squares) : 1.0 / p.epsilon);
  for (i64 channel = 0; channel < p.c; ++channel) {
    const double z = read(p.x, offset(channel)) * factor * read(p.weight, channel, 1) + read(p.bias, channel);
    p.exact_y[offset(channel)] = activated(p.activation, z, p.negative_slope);
  }
}

extern "C" __global__ void __launch_bounds__(256) norm_reference(const __grid_constant__ Params p) {
  await_predecessor();
  for (i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x; index < p.items; index += i64(gridDim.x) * blockDim.x) {
    if (p.stage == 0) sum_part(p, index);
    else if (p.stage == 1) sum_totals(p, index);
    else if (p.stage == 2) write_element(p, index);
    else write_pixel(p, index);
  }
}
