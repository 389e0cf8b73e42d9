// The problem's number types, chosen by the macro DTYPE, and conversions between them.
#pragma once
#include "ptx/portable.cuh"

using Element = Either<DTYPE == 0, float, Either<DTYPE == 1, Half, Either<DTYPE == 2, BFloat16, i8>>>;
using Sum = Either<is_same<Element, i8>, int, float>;
using Result = Either<is_same<Element, i8>, int, Element>;  // also the bias and the residual

DEVICE float widen(float value) { return value; }
DEVICE float widen(Half value) { return to_float(value); }
DEVICE float widen(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE int widen(i8 value) { return value; }
DEVICE int widen(int value) { return value; }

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
