// The problem's number types, chosen by the macros of `element_constants`, and conversions between them.
#pragma once
#include "ptx/portable.cuh"

// The rows of solvers/dtypes.py: what holds a value, and what its products are added in.
template <int CODE> struct DType;
template <> struct DType<0> { using Held = float; using Sum = float; };
template <> struct DType<1> { using Held = Half; using Sum = float; };
template <> struct DType<2> { using Held = BFloat16; using Sum = float; };
template <> struct DType<3> { using Held = i8; using Sum = int; };
template <> struct DType<4> { using Held = int; using Sum = int; };
template <> struct DType<5> { using Held = Float8; using Sum = float; };

using Element = DType<DTYPE>::Held;
using Sum = DType<DTYPE>::Sum;
#ifdef OUT_DTYPE
using Result = DType<OUT_DTYPE>::Held;
#else
using Result = Either<sizeof(Element) == 1, Sum, Element>;
#endif
using Unrounded = Either<is_same<Result, int>, int, float>;  // a result on its way through the epilogue

DEVICE float widen(float value) { return value; }
DEVICE float widen(Half value) { return to_float(value); }
DEVICE float widen(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float widen(Float8 value) { return to_float(value); }
DEVICE int widen(i8 value) { return value; }
DEVICE int widen(int value) { return value; }

// The value in a word's lowest bytes.
template <class T>
DEVICE T from_bits(u32 bits) {
  if constexpr (is_same<T, float>) return __uint_as_float(bits);
  else if constexpr (is_same<T, i8> || is_same<T, int>) return T(bits);
  else return T{decltype(T::bits)(bits)};
}

// Rounds to nearest. The 8-bit types saturate.
template <class T, class Wide>
DEVICE T narrow(Wide value) {
  if constexpr (sizeof(T) == 2) return T{u16(round_pair<T>(value, 0.0f))};
  else if constexpr (sizeof(T) == 1) return from_bits<T>(round_bytes<T>(value, 0.0f));
  else return value;
}

template <class T, int COUNT>
DEVICE Vector<T, COUNT> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, COUNT>*>(from);
}

// Rounds COUNT sums and stores them together.
template <int COUNT, class T, class Wide>
DEVICE void store_narrowed(T* to, const Wide* sums) {
  if constexpr (sizeof(T) == 2 && COUNT > 1) {
    Vector<u32, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) pairs.values[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    *reinterpret_cast<Vector<u32, COUNT / 2>*>(to) = pairs;
  } else if constexpr (sizeof(T) == 1 && COUNT > 1) {
    Vector<u16, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) pairs.values[i] = round_bytes<T>(sums[2 * i], sums[2 * i + 1]);
    *reinterpret_cast<Vector<u16, COUNT / 2>*>(to) = pairs;
  } else {
    Vector<T, COUNT> vector;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) vector.values[i] = narrow<T>(sums[i]);
    *reinterpret_cast<Vector<T, COUNT>*>(to) = vector;
  }
}
