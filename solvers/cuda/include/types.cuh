// The plain types that the PTX headers and the kernels share.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
struct Float8 { unsigned char bits; };  // e4m3
struct alignas(64) TensorMap { u64 opaque[16]; };

// COUNT neighbours, moved by one instruction where they are at most 16 bytes.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T values[COUNT];
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

#define DEVICE __device__ __forceinline__
