// Accesses of kernels that stream through memory, 2 to 16 bytes at a time.
#pragma once
#include "types.cuh"

// The line is evicted first, so that L2 keeps what is still to be read. `from` may also lie in shared memory.
template <class T>
DEVICE T load_last_time(const T* from) {
  union { T value; u32 words[4]; u16 half; } to;
  if constexpr (sizeof(T) == 16)
    asm volatile("ld.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3]) : "l"(from));
  else if constexpr (sizeof(T) == 8)
    asm volatile("ld.cs.v2.u32 {%0, %1}, [%2];" : "=r"(to.words[0]), "=r"(to.words[1]) : "l"(from));
  else if constexpr (sizeof(T) == 4) asm volatile("ld.cs.u32 %0, [%1];" : "=r"(to.words[0]) : "l"(from));
  else asm volatile("ld.cs.u16 %0, [%1];" : "=h"(to.half) : "l"(from));
  return to.value;
}

// To global memory. Where registers are short, the compiler would split a plain store into words.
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
