// result = activation(sum + bias + residual), before the one rounding.
#pragma once
#include "element.cuh"

enum Activation { IDENTITY, RELU, RELU6, SILU, GELU };

// Null pointers are absent. The residual is laid out like the result.
struct Epilogue {
  const Result* bias;
  const Result* residual;
  int activation;
};

DEVICE int at_least(int value, int least) { return max(value, least); }
DEVICE int at_most(int value, int most) { return min(value, most); }

template <int COUNT>
DEVICE void activate(int activation, Sum* values) {
  if (activation == RELU) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = at_least(values[i], Sum(0));
  } else if (activation == RELU6) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = at_most(at_least(values[i], Sum(0)), Sum(6));
  } else if constexpr (is_same<Sum, float>) {
    if (activation == SILU) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] *= sigmoid(values[i]);
    } else if (activation == GELU) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] *= 0.5f + 0.5f * erff(values[i] * 0.70710678f);
    }
  }
}

template <int COUNT>
DEVICE void add_vector(Sum* sums, const Vector<Result, COUNT>& vector) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] += widen(vector.values[i]);
}

// COUNT neighbours run along the channels from `channel`, or else all belong to it.
template <int COUNT, bool ALONG_CHANNELS>
DEVICE void add_bias(const Epilogue& epilogue, int channel, Sum* sums) {
  if (!epilogue.bias) return;
  if constexpr (ALONG_CHANNELS) {
    add_vector(sums, load_vector<Result, COUNT>(epilogue.bias + channel));
  } else {
    const Sum bias = widen(epilogue.bias[channel]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] += bias;
  }
}

// Finishes COUNT neighbours and stores them at `offset`, which is a multiple of COUNT.
template <int COUNT, bool ALONG_CHANNELS>
DEVICE void store_result(const Epilogue& epilogue, Result* result, i64 offset, int channel, Sum* sums) {
  add_bias<COUNT, ALONG_CHANNELS>(epilogue, channel, sums);
  if (epilogue.residual) add_vector(sums, load_vector<Result, COUNT>(epilogue.residual + offset));
  activate<COUNT>(epilogue.activation, sums);
  store_narrowed<COUNT>(result + offset, sums);
}
