// What the norms' kernels share to read and write their operands.
#pragma once
#include "element.cuh"
#include "ptx/streaming.cuh"

using Parameter = DType<PARAMETER_DTYPE>::Held;

// The select comes before the conversion, so that many of these loads are in flight together.
DEVICE float parameter_or(const Parameter* values, int channel, float absent) {
  return widen(values ? values[channel] : narrow<Parameter>(absent));
}

template <int COUNT, class T>
DEVICE const Vector<T, COUNT>* vector_at(const T* first) { return reinterpret_cast<const Vector<T, COUNT>*>(first); }

// Gives what it stored.
template <class T, int COUNT>
DEVICE Vector<T, COUNT> store_rounded(T* to, const float (&unrounded)[COUNT]) {
  Vector<T, COUNT> rounded;
  store_narrowed<COUNT>(rounded.values, unrounded);
  store_whole(reinterpret_cast<Vector<T, COUNT>*>(to), rounded);
  return rounded;
}
