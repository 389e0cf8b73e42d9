// What a scaled epilogue multiplies each channel's sums by, and then adds. They come from a scale and a bias,
// or from the live tensors of an eval-mode batch norm, so that no folded copy of those can go stale.
#pragma once
#include "element.cuh"

// One value for each channel, in either type. Both pointers are null where there is none.
struct PerChannel {
  const float* fp32;
  const Element* half;
};

// With a variance, `scale` is the norm's weight and `bias` the convolution's own.
struct ChannelSources {
  PerChannel scale, bias, mean, variance, norm_bias;
  float epsilon;
};

struct alignas(8) ChannelTerms {
  float scale, shift;

  DEVICE float applied_to(float sum) const { return fmaf(sum, scale, shift); }
};

struct ChannelValue {
  float fp32 = 0;
  Element half = {};

  DEVICE void load(const PerChannel& from, int channel) {
    if (from.fp32) fp32 = from.fp32[channel];
    if (sizeof(Element) == 2 && from.half) half = from.half[channel];
  }

  DEVICE float value() const { return sizeof(Element) == 2 ? fp32 + widen(half) : fp32; }
};

DEVICE bool is_given(const PerChannel& values) { return values.fp32 || values.half; }

// Nothing in `load` uses what it loads, so the loads are in flight together, and other work can hide them.
struct ChannelValues {
  ChannelValue scale, bias, mean, variance, norm_bias;

  DEVICE void load(const ChannelSources& from, int channel) {
    scale.load(from.scale, channel), bias.load(from.bias, channel), mean.load(from.mean, channel);
    variance.load(from.variance, channel), norm_bias.load(from.norm_bias, channel);
  }

  DEVICE ChannelTerms terms(const ChannelSources& from) const {
    const float weight = is_given(from.scale) ? scale.value() : 1.0f;
    const float normalised = weight * rsqrtf(variance.value() + from.epsilon);
    const float shift = fmaf(bias.value() - mean.value(), normalised, norm_bias.value());
    return is_given(from.variance) ? ChannelTerms{normalised, shift} : ChannelTerms{weight, bias.value()};
  }
};

DEVICE ChannelTerms channel_terms(const ChannelSources& from, int channel) {
  ChannelValues values;
  values.load(from, channel);
  return values.terms(from);
}
