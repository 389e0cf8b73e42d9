// A width that follows a tensor's sizes, as a constant. One kernel holds the code for every width and takes
// one by a uniform branch, so that a new size needs no new kernel.
#pragma once
#include "types.cuh"

template <int VALUE_> struct Constant { static constexpr int VALUE = VALUE_; };

// Calls `body(Constant<width>())`. The width is a power of two up to MOST.
template <int MOST, class Body>
DEVICE void with_width(int width, Body body) {
  if constexpr (MOST > 1) {
    if (width < MOST) return with_width<MOST / 2>(width, body);
  }
  body(Constant<MOST>());
}
