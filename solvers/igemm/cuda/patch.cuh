// Depth-to-space (patches.py): B's index runs over the pixels and channels of a patch of dx, in dx's own order.
#pragma once
#include "divisor.cuh"

struct Patch {
  Divisor inner_channels, sizes[3];  // the first is 1 for channels first
};

// Sets the pixel in the patch, and returns the channel.
DEVICE int find_in_patch(const Patch& patch, int index, int (&pixel)[3]) {
  const int inner_channel = take_digit(index, patch.inner_channels);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) pixel[axis] = take_digit(index, patch.sizes[axis]);
  return inner_channel + index;
}
