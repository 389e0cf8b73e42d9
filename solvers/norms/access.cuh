// What the norms' kernels share to read and write their operands.
#pragma once
#include "element.cuh"
#include "ptx/stores.cuh"

using Parameter = DType<PARAMETER_DTYPE>::Held;

// The select comes before the conversion, so that many of these loads are in flight together.
DEVICE float parameter_or(const Parameter* values, int channel, float absent) {
  return widen(values ? values[channel] : narrow<Parameter>(absent));
}

// COUNT neighbours, kept as whole words. The compiler would give each 16-bit value a register as soon as it is loaded.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Packed {
  using Word = Either<sizeof(T) * COUNT == 2, u16, u32>;
  Word words[sizeof(T) * COUNT / sizeof(Word)];

  DEVICE static const Packed* at(const T* first) { return reinterpret_cast<const Packed*>(first); }

  DEVICE float operator[](int index) const {
    const u32 word = words[index * sizeof(T) / 4];
    if constexpr (is_same<T, BFloat16>) return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
    else return widen(from_bits<T>(word >> index * sizeof(T) % 4 * 8));
  }
};

// Gives what it stored.
template <class T, int COUNT>
DEVICE Packed<T, COUNT> store_rounded(T* to, const float (&values)[COUNT]) {
  Packed<T, COUNT> rounded;
#pragma unroll
  for (int i = 0; i < COUNT; i += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) rounded.words[i] = __float_as_uint(values[i]);
    else rounded.words[i / 2] = round_pair<T>(values[i], values[(i + 1) % COUNT]);
  }
  store_whole(reinterpret_cast<Packed<T, COUNT>*>(to), rounded);
  return rounded;
}
