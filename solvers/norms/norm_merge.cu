// Adds up partial sums: each channel's splits in one image, or else all of a channel's into dweight and dbias.
#include "sums.cuh"

struct Params {
  Partials partials;
  SumPair* merged;  // by (image, channel)
  Parameter *dweight, *dbias;
  Divisor tiles;
  int channels, tile_channels;
};

extern "C" __global__ void __launch_bounds__(256) norm_merge(const __grid_constant__ Params p) {
  int image = blockIdx.x;
  const int first = take_digit(image, p.tiles) * p.tile_channels, channels = min(p.tile_channels, p.channels - first);
  await_predecessor();
  if (BACKWARD && p.dbias) return write_parameter_gradients(p.partials, first, channels, p.dweight, p.dbias);
  const auto load = [&](int channel, int split) { return partial_at(p.partials, image, first + channel, split); };
  reduce(channels, p.partials.splits.value, load, [&](int channel, const Sums& sums) {
    p.merged[i64(image) * p.channels + first + channel] = {sums.first, sums.second};
  });
}
