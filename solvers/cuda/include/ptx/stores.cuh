// A vector store to global memory. Where registers are short, the compiler would split a plain one into words.
#pragma once
#include "types.cuh"

template <class T>
DEVICE void store_whole(T* to, const T& value) {
  const union { T value; u32 words[4]; } from{value};
  if constexpr (sizeof(T) == 16)
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(from.words[0]), "r"(from.words[1]),
                 "r"(from.words[2]), "r"(from.words[3]), "l"(to));
  else if constexpr (sizeof(T) == 8)
    asm volatile("st.global.v2.u32 [%2], {%0, %1};" ::"r"(from.words[0]), "r"(from.words[1]), "l"(to));
  else *to = value;
}
