// A place in a ring of buffers in shared memory. The parity flips with each round, as that of their barriers does.
#pragma once
#include "types.cuh"

struct Ring {
  u32 start, stages, stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / stages % 2;
    stage = (stage + steps) % stages;
  }
};
