// The host's version of the header of this name.
#pragma once
#include "ptx/portable.cuh"

using emulator::commit_products;

DEVICE void begin_products() {}

template <int PENDING_GROUPS>
DEVICE void await_products() { emulator::await_products(PENDING_GROUPS); }

template <class T, class Sum>
DEVICE void wgmma(Sum* sum, u64 a, u64 b, u32 keep = 1) {
  constexpr bool half = sizeof(T) == 2;
  emulator::wgmma({EMULATED_OPERAND<T>, WGMMA_COLUMNS, half && WGMMA_TRANSPOSE_A, half && WGMMA_TRANSPOSE_B,
                   keep != 0, a, b}, sum, nullptr);
}

template <class T>
DEVICE void wgmma_from_registers(float (&sum)[WGMMA_COLUMNS / 2], const u32 (&fragment)[4], u64 b, u32 keep = 1) {
  emulator::wgmma({EMULATED_OPERAND<T>, WGMMA_COLUMNS, false, sizeof(T) == 2 && WGMMA_TRANSPOSE_B, keep != 0, 0, b},
                  sum, fragment);
}
