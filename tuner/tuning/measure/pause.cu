// Keeps the GPU busy while the host submits a graph, so that the graph then runs without gaps.
#include "ptx/portable.cuh"

struct Params {
  int cycles;
};

extern "C" __global__ void __launch_bounds__(32) pause(const __grid_constant__ Params p) {
  await_predecessor();
  const i64 start = clock64();
  while (clock64() - start < p.cycles) {}
}
