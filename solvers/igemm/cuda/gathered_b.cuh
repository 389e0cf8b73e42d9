// GATHERS_B: a block's consumers lay its part of w out in shared memory once, while the first A is on its way.
//
// They read w as it lies, element by element, so any layout, direction and merged groups need no packing pass.
// A B tile for each tap follows the last, and then those of the next TILE_K channels.
#pragma once
#include "ptx/hopper.cuh"
#include "tf32.cuh"
#include "tile_scheduler.cuh"

struct GatheredB {
  const Element* w;
  int is_forward, taps, pairs;  // one GEMM's weights are a run of w, with the taps of so many pairs of k and c
  Divisor group_c, group_k;
  int c_stride, tap_stride;
  // In shared memory. Backward-data takes the taps from the last to the first, so its `tap_bytes` are negative.
  int start_bytes, size_bytes, first_tap_bytes, tap_bytes, k_block_bytes;
};

DEVICE u32 gathered_tile(const GatheredB& b, int tap, u32 k) {
  return shared_address(shared_memory()) + b.first_tap_bytes + tap * b.tap_bytes + k / TILE_K * b.k_block_bytes;
}

// Tiles are whole swizzle periods apart, so a pair's place is worked out once for all of its taps.
struct WeightPair {
  const Element* from;
  u32 to;
  bool is_used;  // by this block

  static DEVICE WeightPair of(const GatheredB& b, const Element* w, const Tile& tile, int number) {
    int k = number;
    const int own_c = take_digit(k, b.group_c), c = divide(k, b.group_k) * b.group_c.value + own_c;
    const u32 made = (b.is_forward ? k : c) - tile.b_start, summed = b.is_forward ? c : k;
    const u32 in_tile = BTile::offset_bytes(made, summed % (TILE_K / DIAGONAL_BLOCKS));
    return {w + (k * b.group_c.value * b.taps + own_c * b.c_stride),
            BTile::swizzle(gathered_tile(b, 0, summed) + in_tile), number < b.pairs && made < BTile::EXTENT};
  }
};

// `await_w` returns once w may be read.
template <int THREADS, class Await>
DEVICE void gather_b(const GatheredB& b, const Tile& tile, int thread, int barrier, Await await_w) {
  using Raw = Either<sizeof(Element) == 4, u32, u16>;
  constexpr int SECTOR = 32 / sizeof(Element), PAIRS = GATHERED_TAPS > 3 ? 4 : 8;  // whose loads are in flight together
  const Element* const w = b.w + i64(tile.gemm) * b.pairs * b.taps;
#pragma unroll 1
  for (int at = SECTOR * thread; at < b.pairs * b.taps; at += SECTOR * THREADS) prefetch(w + at);
  // The zeros stay between merged groups, and past the last channel.
#pragma unroll 1
  for (int at = 16 * thread; at < b.size_bytes; at += 16 * THREADS)
    *reinterpret_cast<Vector<u32, 4>*>(shared_memory() + b.start_bytes + at) = {};
  sync_threads(barrier, THREADS);
  await_w();
#pragma unroll 1
  for (int first = thread; first < b.pairs; first += PAIRS * THREADS) {
    WeightPair pairs[PAIRS];
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) pairs[i] = WeightPair::of(b, w, tile, first + i * THREADS);
#pragma unroll 1
    for (int first_tap = 0; first_tap < b.taps; first_tap += GATHERED_TAPS) {
      Raw read[PAIRS][GATHERS_B ? GATHERED_TAPS : 1];
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
#pragma unroll
        for (int j = 0; j < GATHERED_TAPS; ++j)
          if (pairs[i].is_used) read[i][j] = *reinterpret_cast<const Raw*>(pairs[i].from + (first_tap + j) * b.tap_stride);
#pragma unroll
      for (int i = 0; i < PAIRS; ++i)
#pragma unroll
        for (int j = 0; j < GATHERED_TAPS; ++j) {
          Raw* const to = shared_pointer<Raw>(pairs[i].to + (first_tap + j) * b.tap_bytes);
          if (pairs[i].is_used) *to = sizeof(Raw) == 4 ? rounded_for_mma(read[i][j]) : read[i][j];
        }
    }
  }
  publish_shared();
  sync_threads(barrier, THREADS);
}
