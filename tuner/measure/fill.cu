// Gives one operand the same uniform values in every set of buffers.
#include "element.cuh"

struct Params {
  char* operand;
  i64 elements, set_bytes;
  int seed, is_result_type;
  float limit;
};

extern "C" __global__ void __launch_bounds__(256) fill(const __grid_constant__ Params p) {
  await_predecessor();
  char* operand = p.operand + blockIdx.y * p.set_bytes;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < p.elements; i += i64(gridDim.x) * blockDim.x) {
    // SplitMix64
    u64 bits = (u64(i) + (u64(p.seed) << 40)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    const int whole = int(bits >> 32);
    const Sum value = is_same<Sum, int> ? Sum(i64(whole) * int(p.limit) >> 31) : Sum(whole * p.limit / 2147483648.0f);
    if (p.is_result_type) reinterpret_cast<Result*>(operand)[i] = narrow<Result>(value);
    else reinterpret_cast<Element*>(operand)[i] = narrow<Element>(value);
  }
}
