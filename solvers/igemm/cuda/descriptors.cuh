// How wgmma is told where an operand lies in shared memory.
#pragma once
#include "config.cuh"
#include "ptx/wgmma.cuh"

// wgmma's matrix descriptor. The address and the two strides count units of 16 bytes.
template <class Layout>
DEVICE u64 descriptor(u32 address) {
  constexpr u64 SWIZZLE = Layout::ROW_BYTES == 128 ? 1 : Layout::ROW_BYTES == 64 ? 2 : 3;
  constexpr u64 ATOM_STRIDE = Layout::MN_MAJOR ? Layout::ATOM_STRIDE_BYTES / 16 : 1, EIGHT_ROWS = Layout::ROW_BYTES / 2;
  return (address & 0x3ffff) / 16 | ATOM_STRIDE << 16 | EIGHT_ROWS << 32 | SWIZZLE << 62;
}

// The address never carries out of its field, so a 32-bit addition is enough.
DEVICE u64 moved(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }
