// GATHERS_B: a block's consumers lay its part of w out in shared memory once, while the first A is on its way.
//
// They read w as it lies and scatter its elements, so any layout, direction and merged groups need no packing pass.
// A B tile for each tap follows the last, and then those of the next TILE_K channels.
#pragma once
#include "ptx/hopper.cuh"
#include "tf32.cuh"
#include "tile_scheduler.cuh"

struct GatheredB {
  const Element* w;
  int accesses;                   // of one GEMM's weights, which are one run of w
  Divisor inner, middle, group_k;  // an index into that run: a group's c and the tap in w's order, and then k
  int has_taps_inside, is_forward, group_c;
  // In shared memory. Backward-data takes the taps from the last to the first, so its `tap_bytes` are negative.
  int start_bytes, size_bytes, first_tap_bytes, tap_bytes, k_block_bytes;
};

DEVICE u32 gathered_tile(const GatheredB& b, int tap, u32 k) {
  return shared_address(shared_memory()) + b.first_tap_bytes + tap * b.tap_bytes + k / TILE_K * b.k_block_bytes;
}

DEVICE void place_weight(const GatheredB& b, const Tile& tile, int index, Element weight) {
  const int inner = take_digit(index, b.inner), middle = take_digit(index, b.middle);
  const int c = divide(index, b.group_k) * b.group_c + (b.has_taps_inside ? middle : inner);
  const u32 made = (b.is_forward ? index : c) - tile.b_start, summed = b.is_forward ? c : index;
  const u32 start = gathered_tile(b, b.has_taps_inside ? inner : middle, summed);
  const u32 to = BTile::swizzle(start + BTile::offset_bytes(made, summed % (TILE_K / DIAGONAL_BLOCKS)));
  if (made >= BTile::EXTENT) return;
  if constexpr (sizeof(Element) == 4) *shared_pointer<u32>(to) = rounded_for_mma(*reinterpret_cast<u32*>(&weight));
  else *shared_pointer<Element>(to) = weight;
}

// `await_w` returns once w may be read.
template <int THREADS, class Await>
DEVICE void gather_b(const GatheredB& b, const Tile& tile, int thread, int barrier, Await await_w) {
  constexpr int ACCESS = 16 / sizeof(Element), BATCH = 4;
  const Element* const w = b.w + i64(tile.gemm) * b.accesses * ACCESS;
#pragma unroll 1
  for (int access = 2 * thread; access < b.accesses; access += 2 * THREADS) prefetch(w + access * ACCESS);
  // The zeros stay between merged groups, and past the last channel.
#pragma unroll 1
  for (int at = 16 * thread; at < b.size_bytes; at += 16 * THREADS)
    *reinterpret_cast<Vector<u32, 4>*>(shared_memory() + b.start_bytes + at) = {};
  sync_threads(barrier, THREADS);
  await_w();
#pragma unroll 1
  for (int first = thread; first < b.accesses; first += BATCH * THREADS) {
    Vector<Element, ACCESS> read[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * THREADS < b.accesses) read[i] = load_vector<Element, ACCESS>(w + (first + i * THREADS) * ACCESS);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * THREADS >= b.accesses) break;
#pragma unroll
      for (int j = 0; j < ACCESS; ++j) place_weight(b, tile, (first + i * THREADS) * ACCESS + j, read[i].values[j]);
    }
  }
  publish_shared();
  sync_threads(barrier, THREADS);
}
