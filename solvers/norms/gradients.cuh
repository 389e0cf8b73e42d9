// The gradient of an activation's input z. On a kink, and for NaN, it is PyTorch's.
#pragma once
#include "epilogue.cuh"

template <int KIND>
DEVICE float through_activation(float dy, float z, float negative_slope) {
  if constexpr (KIND == IDENTITY) return dy;
  else if constexpr (KIND == RELU) return z <= 0 ? 0 : dy;
  else if constexpr (KIND == RELU6) return z <= 0 || z >= 6 ? 0 : dy;
  else if constexpr (KIND == LEAKY_RELU) return z > 0 ? dy : dy * negative_slope;
  else if constexpr (KIND == HARDSWISH) return z <= -3 ? 0 : z < 3 ? dy * fmaf(z, 1.0f / 3, 0.5f) : dy;
  else if constexpr (KIND == GELU) {
    return dy * fmaf(z * 0.39894228f, __expf(-0.5f * z * z), 0.5f + 0.5f * erff(z * 0.70710678f));
  } else {  // z * sigmoid(u), where u = z * (linear + cubic * z^2)
    constexpr float linear = KIND == SILU ? 1 : 1.59576912f, cubic = 1.59576912f * 0.044715f;
    const float gate = sigmoid(KIND == SILU ? z : z * fmaf(z * z, cubic, linear));
    const float z_times_du = KIND == SILU ? z : z * fmaf(z * z, 3 * cubic, linear);
    return dy * gate * fmaf(z_times_du, 1 - gate, 1);
  }
}
