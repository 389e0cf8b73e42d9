// The sum of dy in each channel: a norm's first pass with only one of its two sums.
#include "lanes.cuh"

using Elements = Packed<Element, VECTOR>;

struct Params {
  Tiling tiling;
  Partials partials;  // where there are several splits, or else dbias
  const Element* dy;
  Parameter* dbias;
  int lane_pitch;
};

extern "C" __global__ void __launch_bounds__(256, 4) bias_gradient(const __grid_constant__ Params p) {
  constexpr int BATCH = 8;  // loads in flight
  const Place place(p.tiling, blockIdx.x);
  await_predecessor();
  SumPair sums[SLOTS] = {};
  for (int done = 0; done < place.steps; done += BATCH) {
    Elements dy[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)  // from the end, which the kernel before this one may have left in L2
      dy[i] = *Elements::at(p.dy + place.offset(p.tiling, max(place.steps - 1 - done - i, 0)));
    float batch_sums[SLOTS] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i > 0 && done + i >= place.steps) continue;
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) batch_sums[k % SLOTS] += dy[i][k];
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) sums[slot].first += batch_sums[slot];
  }
  merge_lanes(p.tiling, place, p.lane_pitch, sums, [&](int in_tile, const Sums& total) {
    const int channel = place.first_channel + in_tile;
    if (p.partials.sums) partial_pair(p.partials, 0, channel, place.split) = {total.first, 0};
    else p.dbias[channel] = narrow<Parameter>(total.first);
  });
}
