// result = activation(sum * scale + bias + residual), before the one rounding.
#pragma once
#include "channel_terms.cuh"

// `epilogue_constants` gives these only where they are not zero, so other kernels carry none of their code.
#ifndef EPILOGUE_SCALES
#define EPILOGUE_SCALES 0  // scale and bias come as ChannelTerms
#endif
#ifndef EPILOGUE_ACTIVATION
#define EPILOGUE_ACTIVATION 0  // one of those after GELU. At 0, `activate` chooses among the others
#endif
#ifndef EPILOGUE_LATE_RESIDUAL
#define EPILOGUE_LATE_RESIDUAL 0  // the residual is added after the activation
#endif

// GAIN is a late scale: a straight line, with `negative_slope` as its slope on both sides.
enum Activation { IDENTITY, RELU, RELU6, SILU, GELU, HARDSWISH, LEAKY_RELU, GELU_TANH, GAIN };

// Null pointers are absent. The residual is laid out like the result.
struct Epilogue {
  const Result* bias;  // unless EPILOGUE_SCALES
  const Result* residual;
  int activation;
  float negative_slope;
  ChannelSources channels;  // if EPILOGUE_SCALES
};

DEVICE int at_least(int value, int least) { return max(value, least); }
DEVICE int at_most(int value, int most) { return min(value, most); }

template <int KIND, class T>
DEVICE T activated(T x, float negative_slope) {
  if constexpr (KIND == RELU) return at_least(x, T(0));
  else if constexpr (KIND == RELU6) return at_most(at_least(x, T(0)), T(6));
  else if constexpr (KIND == SILU) return x * sigmoid(x);
  else if constexpr (KIND == GELU) return x * (0.5f + 0.5f * erff(x * 0.70710678f));
  else if constexpr (KIND == HARDSWISH) return x * __saturatef(fmaf(x, 1.0f / 6, 0.5f));
  else if constexpr (KIND == LEAKY_RELU) return x > 0 ? x : x * negative_slope;
  else if constexpr (KIND == GAIN) return x * negative_slope;
  // (1 + tanh(u)) / 2 is sigmoid(2 u), and the hardware's tanh has only 11 bits.
  else return x * sigmoid(x * fmaf(x * x, 1.59576912f * 0.044715f, 1.59576912f));
}

template <int COUNT, int KIND = EPILOGUE_ACTIVATION ? EPILOGUE_ACTIVATION : RELU, class T>
DEVICE void activate(int activation, float negative_slope, T* values) {
  if (EPILOGUE_ACTIVATION || activation == KIND) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = activated<KIND>(values[i], negative_slope);
  } else if constexpr (KIND < (is_same<T, int> ? RELU6 : GELU)) {
    activate<COUNT, KIND + 1>(activation, negative_slope, values);
  }
}

template <int COUNT, class T>
DEVICE void add_vector(T* values, const Vector<Result, COUNT>& vector) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] += widen(vector.values[i]);
}

// COUNT neighbours run along the channels from `channel`, or else all belong to it.
template <int COUNT, bool ALONG_CHANNELS, class T>
DEVICE void scale_and_add_bias(const Epilogue& epilogue, int channel, T* values) {
  if constexpr (EPILOGUE_SCALES) {
    ChannelTerms terms[ALONG_CHANNELS ? COUNT : 1];
#pragma unroll
    for (int i = 0; i < (ALONG_CHANNELS ? COUNT : 1); ++i) terms[i] = channel_terms(epilogue.channels, channel + i);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = terms[ALONG_CHANNELS ? i : 0].applied_to(values[i]);
  } else if (epilogue.bias) {
    if constexpr (ALONG_CHANNELS) {
      add_vector(values, load_vector<Result, COUNT>(epilogue.bias + channel));
    } else {
      const T bias = widen(epilogue.bias[channel]);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] += bias;
    }
  }
}

// Finishes COUNT neighbours and stores them at `offset`, which is a multiple of COUNT.
template <int COUNT, bool ALONG_CHANNELS>
DEVICE void store_result(const Epilogue& epilogue, Result* result, i64 offset, int channel, const Sum* sums) {
  Unrounded values[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = sums[i];
  scale_and_add_bias<COUNT, ALONG_CHANNELS>(epilogue, channel, values);
  if (EPILOGUE_LATE_RESIDUAL) activate<COUNT>(epilogue.activation, epilogue.negative_slope, values);
  if (epilogue.residual) add_vector(values, load_vector<Result, COUNT>(epilogue.residual + offset));
  if (!EPILOGUE_LATE_RESIDUAL) activate<COUNT>(epilogue.activation, epilogue.negative_slope, values);
  store_narrowed<COUNT>(result + offset, values);
}
