// Instructions that every GPU from sm_80 on has. All inline PTX lives in this folder.
// Conversions and activations also have a form for older GPUs, which only run `direct`.
#pragma once
#include "e4m3.cuh"

DEVICE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

#if __CUDA_ARCH__ >= 800
// Rounds two values to nearest even. `low` lands in the lower half.
template <class T>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, Half>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// NaN passes through these, as it does through PyTorch's activations.
DEVICE float at_least(float value, float least) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  return value;
}

DEVICE float at_most(float value, float most) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(most));
  return value;
}
#else
template <class T>
DEVICE u32 round_one(float value) {
  if constexpr (is_same<T, Half>) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  } else {  // just under half a step is added, and the last kept bit tips a tie to even
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

template <class T>
DEVICE u32 round_pair(float low, float high) { return round_one<T>(low) | round_one<T>(high) << 16; }
DEVICE float at_least(float value, float least) { return value < least ? least : value; }
DEVICE float at_most(float value, float most) { return value > most ? most : value; }
#endif

DEVICE float to_float(Float8 value) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(value.bits)));
  return to_float(Half{u16(halves)});
#else
  return decode_e4m3(value.bits);
#endif
}

// Rounds two values to nearest even, saturated, as Float8 or i8. `low` lands in the lower byte.
// NaN stays NaN in fp8, and becomes 0 in int8.
template <class T>
DEVICE u16 round_bytes(float low, float high) {
  if constexpr (is_same<T, i8>) {
    u32 pair;
#if __CUDA_ARCH__ < 720
    asm("{.reg .s32 low, high; cvt.rni.sat.s8.f32 low, %1; cvt.rni.sat.s8.f32 high, %2; prmt.b32 %0, low, high, 0x40;}"
        : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .s32 low, high; cvt.rni.s32.f32 low, %1; cvt.rni.s32.f32 high, %2;"
        " cvt.pack.sat.s8.s32.b32 %0, high, low, 0;}" : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
  } else {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return encode_e4m3(low) | encode_e4m3(high) << 8;
#endif
  }
}

// The same for four values. int8's instruction can shift an earlier pair into the upper half.
template <class T>
DEVICE u32 round_word(float first, float second, float third, float fourth) {
  if constexpr (is_same<T, i8>) {
    u32 word;
    asm("{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;"
        " cvt.rni.s32.f32 d, %4; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, c;}"
        : "=r"(word) : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return word;
  }
  return round_bytes<T>(first, second) | u32(round_bytes<T>(third, fourth)) << 16;
}

// Without the scaling that __expf and __fdividef do for the sake of subnormal numbers.
DEVICE float sigmoid(float value) {
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(value) : "f"(-1.44269504f * value));
  return value;
}

// Keeps the compiler from moving a register's uses across this point, such as the start or the end of a wgmma.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// All shared memory is dynamic, and starts at a multiple of 1024.
DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Waits until the kernel before this one has finished, then lets the next one start its prologue.
// Reads through __ldg or __restrict__ may be moved above this, so kernels use neither.
DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Has L2 fetch the sector at this address. All writes pass through L2, so nothing that it holds can go stale, and
// this may come before await_predecessor(). Memory then works through the last kernel's tail and this one's start.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A barrier among `threads` threads of the block. Number 0 belongs to __syncthreads.
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A word of a long run that other warps read too. L2 fetches its surroundings along with it.
DEVICE u32 load_in_run(const u32* from) {
  u32 word;
  asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

// Drops an aligned line of 128 bytes from L2 without writing it back. Its contents are then undefined.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// Copies BYTES (4, 8 or 16), or else fills them with zeros and leaves `from` untouched.
// Narrow copies go through L1, and have L2 fetch the whole line, as its other words are wanted soon.
template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, bool is_valid = true) {
#define COPY_IF(caching)                                                                                    \
  asm volatile("{.reg .pred ignore; setp.eq.u32 ignore, %2, 0; cp.async." caching " [%0], [%1],"             \
               " %3, ignore;}" ::"r"(to), "l"(from), "r"(u32(is_valid)), "n"(BYTES) : "memory")
  if constexpr (BYTES == 16) COPY_IF("cg.shared.global");
  else COPY_IF("ca.shared.global.L2::128B");
#undef COPY_IF
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING_GROUPS>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane 8 i + j gives the address of row j of matrix i.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&to)[4], u32 row_address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row_address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row_address) : "memory");
}

// The inverse of load_matrices, for two matrices or four. Before sm_90 each lane stores its own words.
template <bool TRANSPOSE, int COUNT>
DEVICE void store_matrices(u32 row_address, const u32 (&from)[COUNT]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (COUNT == 2 && TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%2], {%0, %1};" ::"r"(from[0]), "r"(from[1]),
                 "r"(row_address) : "memory");
  else if constexpr (COUNT == 2)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%2], {%0, %1};" ::"r"(from[0]), "r"(from[1]),
                 "r"(row_address) : "memory");
  else if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(row_address) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(row_address) : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    u32 word = from[i];
    if constexpr (TRANSPOSE) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    const u32 to = __shfl_sync(~0u, row_address, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
  }
#endif
}

// sum (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8). T is Half, BFloat16, i8, Float8 (from sm_89 on), or float for TF32.
template <class T, class Sum>
DEVICE void mma(Sum* sum, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape_and_types, kind)                                                                      \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"     \
               " {%0, %1, %2, %3};"                                                                     \
               : kind(sum[0]), kind(sum[1]), kind(sum[2]), kind(sum[3])                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, Half>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same<T, BFloat16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<T, float>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (is_same<T, Float8>) MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#undef MMA
}
