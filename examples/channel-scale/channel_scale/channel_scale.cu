#include "element.cuh"

struct Params {
  const Element* x;
  const Element* w;
  Element* y;
  u32 elements, channels, channel_stride;
};

extern "C" __global__ void channel_scale(const Params p) {
  await_predecessor();
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.elements) return;
  p.y[i] = narrow<Element>(widen(p.x[i]) * widen(p.w[i / p.channel_stride % p.channels]));
}
