// Gives one operand the same uniform values in every set of buffers.
#include "element.cuh"

struct Params {
  char* operand;
  i64 elements, set_bytes;
  int seed, dtype;
  float centre, radius;  // of the range of values
};

// A problem's operands have up to three types. Choosing at run time lets one binary fill them all.
template <int CODE = 0>
DEVICE void store_as(int dtype, char* operand, i64 index, int random, float centre, float radius) {
  using T = typename DType<CODE>::Held;
  if (dtype == CODE) {
    T& to = reinterpret_cast<T*>(operand)[index];
    if constexpr (is_same<typename DType<CODE>::Sum, int>) to = int(centre) + (i64(random) * int(radius) >> 31);
    else to = narrow<T>(centre + random * radius / 2147483648.0f);
  } else if constexpr (CODE + 1 < DTYPE_COUNT) {
    store_as<CODE + 1>(dtype, operand, index, random, centre, radius);
  }
}

extern "C" __global__ void __launch_bounds__(256) fill(const __grid_constant__ Params p) {
  await_predecessor();
  char* operand = p.operand + blockIdx.y * p.set_bytes;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < p.elements; i += i64(gridDim.x) * blockDim.x) {
    // SplitMix64
    u64 bits = (u64(i) + (u64(p.seed) << 40)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    store_as(p.dtype, operand, i, int(bits >> 32), p.centre, p.radius);
  }
}
