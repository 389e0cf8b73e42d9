// The Hopper main loop for fp8. Its tensor cores keep only 13 bits of a running sum's fraction, and truncate.
// So each tap, of at most 128 terms, is summed afresh and then promoted: added to the fp32 total. That goes by
// pieces of one wgmma's rows and columns, as there are no registers for a second copy of the whole tile.
//
// The tensor cores must not idle during those additions. With TWO_PARTIAL_SUMS, a warpgroup starts its next piece
// before it promotes the last. Otherwise, with ALTERNATES, a tile's two warpgroups start their pieces in turn.
#pragma once
#include "descriptors.cuh"
#include "pipeline.cuh"

constexpr int COLUMN_PIECES = TILE_N / WGMMA_COLUMNS, STEP_PIECES = STEP_TAPS * ROW_BLOCKS * COLUMN_PIECES;
using PartialSums = Sum[WGMMA_COLUMNS / 2];

struct Piece {
  int tap, row_block, column;

  DEVICE constexpr Piece(int number)
      : tap(number / COLUMN_PIECES / ROW_BLOCKS % STEP_TAPS), row_block(number / COLUMN_PIECES % ROW_BLOCKS),
        column(number % COLUMN_PIECES * WGMMA_COLUMNS) {}

  template <class T = Element>  // so that only fp8's kernels compile it
  DEVICE void start(PartialSums& partial, u32 stage, int first_row) const {
    const u64 rows = descriptor<RowTile>(stage + RowTile::offset_bytes(first_row, 0));
    const u64 columns = descriptor<ColumnTile>(stage);
    begin_products();
#pragma unroll
    for (int k = 0; k < TILE_K; k += MMA_K)
      wgmma<T>(partial, moved(rows, rows_start(tap) + RowTile::offset_bytes(64 * row_block, k)),
               moved(columns, columns_start(tap, 0) + ColumnTile::offset_bytes(column, k)), k > 0);
    commit_products();
  }

  DEVICE void fill(Accumulators& sums, Sum value) const {
#pragma unroll
    for (int i = 0; i < WGMMA_COLUMNS / 2; ++i) sums[row_block][column / 2 + i] = value;
  }

  DEVICE void promote(Accumulators& sums, PartialSums& partial) const {
#pragma unroll
    for (int i = 0; i < WGMMA_COLUMNS / 2; ++i) {
      pin(partial[i]);
      sums[row_block][column / 2 + i] += partial[i];
      pin(sums[row_block][column / 2 + i]);  // or the addition may be put off, and hold `partial` alive
    }
  }
};

// One piece at a time. `parity` is that of this warpgroup's next turn, and goes on from tile to tile.
template <class Release>
DEVICE void multiply_in_turns(Accumulators& sums, Pipeline& pipeline, int steps, int first_row, u32& parity,
                              Release release) {
  const int own = first_row > 0;
#pragma unroll 1
  for (; steps > 0; --steps, pipeline.advance()) {
    await_barrier(pipeline.full(), pipeline.parity);
#pragma unroll
    for (int number = 0; number < STEP_PIECES; ++number) {
      PartialSums partial;
      if (ALTERNATES) await_barrier(pipeline.turn_barrier(own), parity), parity ^= 1;
      Piece(number).start(partial, pipeline.tiles(), first_row);
      if (ALTERNATES && elect_one()) arrive(pipeline.turn_barrier(1 - own));
      await_products<0>();
      if (number + 1 == STEP_PIECES) release(pipeline.empty());
      Piece(number).promote(sums, partial);
    }
  }
}

// Two pieces at a time. `hand_over` is called once the last one has started.
//
// The loop spells out two steps, after which the partial sums are back in their roles. With one step to a loop,
// ptxas also fails to see which of them a wait has freed, and serialises every wgmma.
template <class Release, class HandOver>
DEVICE void multiply_ahead(Accumulators& sums, Pipeline& pipeline, int steps, int first_row, Release release,
                           HandOver hand_over) {
  PartialSums partials[2];
  u32 empty;  // the barrier of the stage that the running piece reads
  // Starts a step's pieces, counting them from `first`, and after each promotes the one before.
  const auto take_step = [&](int first) {
    await_barrier(pipeline.full(), pipeline.parity);
#pragma unroll
    for (int number = first; number < first + STEP_PIECES; ++number) {
      Piece(number).start(partials[number % 2], pipeline.tiles(), first_row);
      if (number == 0) continue;
      await_products<1>();
      if (number == first) release(empty);
      Piece(number - 1).promote(sums, partials[1 - number % 2]);
    }
    empty = pipeline.empty();
    pipeline.advance();
  };
  const auto finish = [&](int last) {
    hand_over();
    await_products<0>();
    release(empty);
    Piece(last).promote(sums, partials[last % 2]);
  };
  // ptxas 13.0 takes `partial + 0` for one value, although a wgmma rewrites the partial sums in between, and then
  // drops MMAs. So each piece's total starts from a zero that it can neither know nor match with another's.
#pragma unroll
  for (int number = 0; number < ROW_BLOCKS * COLUMN_PIECES; ++number)
    Piece(number).fill(sums, __uint_as_float(u32(steps) + number >> 31));
  if (!steps) return hand_over();
  take_step(0);
#pragma unroll 1
  for (--steps; steps > 1; steps -= 2) take_step(STEP_PIECES), take_step(2 * STEP_PIECES);
  if (steps) take_step(STEP_PIECES), finish(2 * STEP_PIECES - 1);
  else finish(STEP_PIECES - 1);
}
