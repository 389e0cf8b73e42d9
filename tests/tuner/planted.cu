// Misbehaves on purpose: it waits for a value that never comes, or writes one byte.
#include "ptx/portable.cuh"

struct Params {
  char* target;
  int hangs;
};

extern "C" __global__ void __launch_bounds__(32) planted(const __grid_constant__ Params p) {
  await_predecessor();
  volatile char* target = p.target;
  while (p.hangs && *target != 1) {}
  *target = 0;
}
