// The problem's number types, chosen by the macro DTYPE, and conversions between them.
#pragma once
#include "ptx/portable.cuh"

// The rows of solvers/dtypes.py: what holds a value, and what its products are added in.
template <int CODE> struct DType;
template <> struct DType<0> { using Held = float; using Sum = float; };
template <> struct DType<1> { using Held = Half; using Sum = float; };
template <> struct DType<2> { using Held = BFloat16; using Sum = float; };
template <> struct DType<3> { using Held = i8; using Sum = int; };
template <> struct DType<4> { using Held = int; using Sum = int; };

using Element = DType<DTYPE>::Held;
using Sum = DType<DTYPE>::Sum;
using Result = Either<sizeof(Element) == 1, Sum, Element>;  // also the bias and the residual

DEVICE float widen(float value) { return value; }
DEVICE float widen(Half value) { return to_float(value); }
DEVICE float widen(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE int widen(i8 value) { return value; }
DEVICE int widen(int value) { return value; }

// The value in a word's lowest bytes.
template <class T>
DEVICE T from_bits(u32 bits) {
  if constexpr (is_same<T, float>) return __uint_as_float(bits);
  else if constexpr (is_same<T, i8> || is_same<T, int>) return T(bits);
  else return T{decltype(T::bits)(bits)};
}

template <class T>
DEVICE T narrow(Sum value) {
  if constexpr (sizeof(T) == 2) return T{u16(round_pair<T>(value, 0.0f))};
  else return value;
}

template <class T, int COUNT>
DEVICE Vector<T, COUNT> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, COUNT>*>(from);
}

// Rounds COUNT sums and stores them together.
template <int COUNT, class T>
DEVICE void store_narrowed(T* to, const Sum* sums) {
  if constexpr (sizeof(T) == 2 && COUNT > 1) {
    Vector<u32, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) pairs.values[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    *reinterpret_cast<Vector<u32, COUNT / 2>*>(to) = pairs;
  } else {
    Vector<T, COUNT> vector;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) vector.values[i] = narrow<T>(sums[i]);
    *reinterpret_cast<Vector<T, COUNT>*>(to) = vector;
  }
}
