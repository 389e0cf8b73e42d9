// Warpgroup matrix products. The instruction spells out its shape, so three macros fix it for a kernel:
// WGMMA_COLUMNS (a multiple of 16), and WGMMA_TRANSPOSE_A and _B (1 where that operand is MN-major).
#pragma once
#include "ptx/portable.cuh"

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING_GROUPS>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// The inputs are declared as outputs too, which numbers them 0 to 6 however many sums follow.
#define SLOTS_16 "%7, %8, %9, %10, %11, %12, %13, %14"
#define SLOTS_32 SLOTS_16 ", %15, %16, %17, %18, %19, %20, %21, %22"
#define SLOTS_48 SLOTS_32 ", %23, %24, %25, %26, %27, %28, %29, %30"
#define SLOTS_64 SLOTS_48 ", %31, %32, %33, %34, %35, %36, %37, %38"
#define SLOTS_80 SLOTS_64 ", %39, %40, %41, %42, %43, %44, %45, %46"
#define SLOTS_96 SLOTS_80 ", %47, %48, %49, %50, %51, %52, %53, %54"
#define SLOTS_112 SLOTS_96 ", %55, %56, %57, %58, %59, %60, %61, %62"
#define SLOTS_128 SLOTS_112 ", %63, %64, %65, %66, %67, %68, %69, %70"
#define SLOTS_144 SLOTS_128 ", %71, %72, %73, %74, %75, %76, %77, %78"
#define SLOTS_160 SLOTS_144 ", %79, %80, %81, %82, %83, %84, %85, %86"
#define SLOTS_176 SLOTS_160 ", %87, %88, %89, %90, %91, %92, %93, %94"
#define SLOTS_192 SLOTS_176 ", %95, %96, %97, %98, %99, %100, %101, %102"
#define SLOTS_208 SLOTS_192 ", %103, %104, %105, %106, %107, %108, %109, %110"
#define SLOTS_224 SLOTS_208 ", %111, %112, %113, %114, %115, %116, %117, %118"
#define SLOTS_240 SLOTS_224 ", %119, %120, %121, %122, %123, %124, %125, %126"
#define SLOTS_256 SLOTS_240 ", %127, %128, %129, %130, %131, %132, %133, %134"
#define EIGHT(kind, i) \
  kind(sum[i]), kind(sum[i + 1]), kind(sum[i + 2]), kind(sum[i + 3]), kind(sum[i + 4]), kind(sum[i + 5]), \
  kind(sum[i + 6]), kind(sum[i + 7])
#define SUMS_16(kind) EIGHT(kind, 0)
#define SUMS_32(kind) SUMS_16(kind), EIGHT(kind, 8)
#define SUMS_48(kind) SUMS_32(kind), EIGHT(kind, 16)
#define SUMS_64(kind) SUMS_48(kind), EIGHT(kind, 24)
#define SUMS_80(kind) SUMS_64(kind), EIGHT(kind, 32)
#define SUMS_96(kind) SUMS_80(kind), EIGHT(kind, 40)
#define SUMS_112(kind) SUMS_96(kind), EIGHT(kind, 48)
#define SUMS_128(kind) SUMS_112(kind), EIGHT(kind, 56)
#define SUMS_144(kind) SUMS_128(kind), EIGHT(kind, 64)
#define SUMS_160(kind) SUMS_144(kind), EIGHT(kind, 72)
#define SUMS_176(kind) SUMS_160(kind), EIGHT(kind, 80)
#define SUMS_192(kind) SUMS_176(kind), EIGHT(kind, 88)
#define SUMS_208(kind) SUMS_192(kind), EIGHT(kind, 96)
#define SUMS_224(kind) SUMS_208(kind), EIGHT(kind, 104)
#define SUMS_240(kind) SUMS_224(kind), EIGHT(kind, 112)
#define SUMS_256(kind) SUMS_240(kind), EIGHT(kind, 120)
#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)
#define JOIN_TO(name, value) name##value
#define JOIN(name, value) JOIN_TO(name, value)
#define WGMMA(types, a_operand, options, kind)                                                           \
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64n"            \
               TEXT(WGMMA_COLUMNS) types " {" JOIN(SLOTS_, WGMMA_COLUMNS) "}, " a_operand ", %1, keep"   \
               options ";}"                                                                              \
               : "+l"(a), "+l"(b), "+r"(keep), "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3),                   \
                 JOIN(SUMS_, WGMMA_COLUMNS)(kind))
#define FRAGMENT "{%3, %4, %5, %6}"
#define HALF_OPTIONS ", 1, 1, " TEXT(WGMMA_TRANSPOSE_A) ", " TEXT(WGMMA_TRANSPOSE_B)

// sum (64 x WGMMA_COLUMNS) += a * b over 32 bytes of depth, both given by descriptors.
// T is Half, BFloat16, i8, Float8, or float for TF32. Without `keep` the old sum is dropped.
template <class T, class Sum>
DEVICE void wgmma(Sum* sum, u64 a, u64 b, u32 keep = 1) {
  u32 a0 = 0, a1 = 0, a2 = 0, a3 = 0;
  if constexpr (is_same<T, Half>) WGMMA("k16.f32.f16.f16", "%0", HALF_OPTIONS, "+f");
  else if constexpr (is_same<T, BFloat16>) WGMMA("k16.f32.bf16.bf16", "%0", HALF_OPTIONS, "+f");
  else if constexpr (is_same<T, Float8>) WGMMA("k32.f32.e4m3.e4m3", "%0", ", 1, 1", "+f");
  else if constexpr (is_same<T, float>) WGMMA("k8.f32.tf32.tf32", "%0", ", 1, 1", "+f");
  else WGMMA("k32.s32.s8.s8", "%0", "", "+r");
}

// The same with a's fragment in registers. T is Half, BFloat16 or float.
template <class T>
DEVICE void wgmma_from_registers(float (&sum)[WGMMA_COLUMNS / 2], const u32 (&fragment)[4], u64 b, u32 keep = 1) {
  u64 a = 0;
  u32 a0 = fragment[0], a1 = fragment[1], a2 = fragment[2], a3 = fragment[3];
  if constexpr (is_same<T, Half>) WGMMA("k16.f32.f16.f16", FRAGMENT, ", 1, 1, " TEXT(WGMMA_TRANSPOSE_B), "+f");
  else if constexpr (is_same<T, BFloat16>) WGMMA("k16.f32.bf16.bf16", FRAGMENT, ", 1, 1, " TEXT(WGMMA_TRANSPOSE_B), "+f");
  else WGMMA("k8.f32.tf32.tf32", FRAGMENT, ", 1, 1", "+f");
}
