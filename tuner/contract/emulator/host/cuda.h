// CUDA's built-ins for the host compiler. It includes no system header, since every kernel pays for it.
#pragma once

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : emulator::fault("a false __builtin_assume"))
#define __shared__ static_assert(false, "kernels take their shared memory from shared_memory()");
#define __ldg(pointer) static_assert(false, "__ldg may be moved above await_predecessor()")
#define __restrict__ _Pragma("GCC error \"reads through __restrict__ may be moved above await_predecessor()\"")

#include "primitives.h"

extern const emulator::Index threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;
using size_t = __SIZE_TYPE__;

#define VECTOR_TYPES(name, T)                                              \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                       \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }               \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
VECTOR_TYPES(float, float)
#undef VECTOR_TYPES

inline void __syncthreads() { emulator::sync_block(0, 0); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline void __threadfence() {}
inline void __trap() { emulator::fault("__trap()"); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  union { unsigned long long bits; T value; } word{0};
  word.value = value;
  word.bits = emulator::shuffle(mask, word.bits, (threadIdx.x % 32 & -width) + (lane & (width - 1)));
  return word.value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, (lane ^ flip) / width > lane / width ? lane : lane ^ flip);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulator::ballot(mask, vote); }
inline bool __any_sync(unsigned mask, bool vote) { return emulator::ballot(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !emulator::ballot(mask, !vote); }

// Threads only change over inside the primitives, so this is atomic.
template <class T, class U>
T atomicAdd(T* to, U value) {
  const T old = *to;
  *to = old + value;
  return old;
}

template <class A, class B> constexpr auto min(A a, B b) { return decltype(a + b)(a) < decltype(a + b)(b) ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return decltype(a + b)(a) > decltype(a + b)(b) ? a : b; }
inline int abs(int value) { return value < 0 ? -value : value; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((1ull * high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline bool isfinite(float value) { return __builtin_isfinite(value); }
extern "C" float erff(float), fabsf(float), fmaf(float, float, float), fminf(float, float), fmaxf(float, float);
extern "C" float sqrtf(float), expf(float), exp2f(float), logf(float), log2f(float), powf(float, float), tanhf(float),
    sinf(float), cosf(float), floorf(float), ceilf(float), rintf(float), roundf(float), copysignf(float, float);
extern "C" double exp(double), erf(double), tanh(double);
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __saturatef(float value) { return value > 1 ? 1 : value > 0 ? value : 0; }
inline float __expf(float value) { return expf(value); }
inline float __fdividef(float a, float b) { return a / b; }
