// The portable main loop: cp.async and mma.sync. It has none of TMA's limits.
#include "loads.cuh"
#include "tile_epilogue.cuh"
#include "tf32.cuh"

// This loop's tensor map. From the contiguous axis outwards, it has three axes, or for im2col
// (channel, width, height, depth, image).
struct View {
  const Element* start;
  int sizes[5];
  i64 strides[5];
};

// In 32 bits, an address takes half the registers and far fewer instructions. An offset outside the tensor may wrap,
// as it is never read.
using Offset = Either<WIDE_OFFSETS, u64, u32>;

DEVICE Offset along(const View& view, int axis, int index) { return Offset(index) * Offset(view.strides[axis]); }

struct Params {
  View a, b[2];
  Schedule schedule;
  Operands operands;
  Output output;
  Phases phases;
};

constexpr int WARPGROUPS = BLOCK_TILES * TILE_WARPGROUPS, THREADS = 128 * WARPGROUPS, ACCESS = 16 / sizeof(Element);
// The result is staged over the spent pipeline, unless a residual or the even phase needs the room sooner. A persistent
// block has only the last stage to spare, as it is already filling the others. The tables come last.
constexpr int PIPELINE_BYTES = STAGES * STAGE_BYTES;
constexpr int STAGING_START =
    RESIDUAL || TILE_PHASES > 1 ? PIPELINE_BYTES : PERSISTENT_BLOCKS ? PIPELINE_BYTES - STAGE_BYTES : 0;
constexpr int STAGING_END = STAGING_START + WARPGROUPS * STAGING_BYTES;
constexpr int TABLES_START = STAGING_END > PIPELINE_BYTES ? STAGING_END : PIPELINE_BYTES;
static_assert(STAGE_BYTES == TILES_BYTES, "as the host plans");
static_assert(PIPELINE_BYTES + FIXED_SHARED_BYTES == TABLES_START + WARPGROUPS * TABLE_BYTES, "likewise");

// A step is multiplied in slices: one MMA's K of one tap.
constexpr int TAP_SLICES = TILE_K / MMA_K, SLICES = STEP_TAPS * TAP_SLICES;

// The accesses of a step that a thread issues now: those whose number is `own` modulo `shares`. Unrolling makes
// all of this constant.
struct Share {
  int own, shares, accesses = 0;

  DEVICE bool takes_next() { return accesses++ % shares == own; }
};

// All threads copy a box together, 16 bytes to an access. What lies outside the tensor becomes zeros.
// It has no branches, so that the compiler can hoist the address arithmetic out of the main loop.
template <bool IM2COL>
struct AsyncCopier {
  const View* parts;
  bool is_needed;
  Share& share;

  DEVICE constexpr bool is_im2col(const Im2col&) const { return IM2COL; }

  // `find_row(row, offset)` says whether a row is inside, and sets its part of the offset.
  template <class Layout, class FindRow>
  DEVICE void copy(u32 to, const View& view, int inner, Offset common_offset, FindRow find_row) const {
    constexpr int LANES = Layout::ROW_BYTES / 16, ROW_STEP = THREADS / LANES;
    const int first_row = threadIdx.x / LANES, first = inner + threadIdx.x % LANES * ACCESS;
    const bool lane_is_inside = is_needed & first < view.sizes[0];
    to += Layout::swizzle(threadIdx.x * 16);
#pragma unroll
    for (int row = 0; row < Layout::BOX_ROWS; row += ROW_STEP) {
      if (!share.takes_next()) continue;
      Offset offset;
      const bool is_inside = find_row(first_row + row, offset) & lane_is_inside;
      if (row + ROW_STEP <= Layout::BOX_ROWS || first_row + row < Layout::BOX_ROWS)
        copy_async<16>(to + row * Layout::ROW_BYTES, view.start + (offset + common_offset + first), is_inside);
    }
  }

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    const View& view = parts[part];
    const int rows = outer < view.sizes[2] ? view.sizes[1] - middle : 0;
    copy<Layout>(to, view, inner, along(view, 1, middle) + along(view, 2, outer), [&](int row, Offset& offset) {
      offset = along(view, 1, row);
      return row < rows;
    });
  }

  template <class Layout>
  DEVICE void im2col_box(u32 to, const Im2col& im2col, int channel, const Pixel& first, const int (&shift)[3]) const {
    const View& view = *parts;
    Offset shift_offset = 0;
#pragma unroll
    for (int axis = 3 - IM2COL_RANK; axis < 3; ++axis) shift_offset += along(view, 3 - axis, shift[axis]);
    copy<Layout>(to, view, channel, shift_offset, [&](int row, Offset& offset) {
      const Pixel pixel = find_pixel(im2col, first.number + row);
      bool is_inside = pixel.image < view.sizes[4];
      offset = along(view, 4, pixel.image);
#pragma unroll
      for (int axis = 3 - IM2COL_RANK; axis < 3; ++axis) {
        is_inside &= u32(pixel.start[axis]) + shift[axis] < u32(view.sizes[3 - axis]);
        offset += along(view, 3 - axis, pixel.start[axis]);
      }
      return is_inside;
    });
  }
};

template <class Box, bool IM2COL>
DEVICE void load_boxes(const Params& p, const View* parts, u32 stage, const Tile& tile, const Step& step, bool exists,
                       Share& share) {
#pragma unroll
  for (int number = 0; number < Box::COUNT; ++number) {
    const Box box = Box::of(p.operands, p.schedule, tile, number);
    box.load(AsyncCopier<IM2COL>{parts, exists && box.is_needed, share}, stage, p.operands, step);
  }
}

// Starts a share of the copies of the step with this number. Past the last step, they read nothing.
DEVICE void load_step(const Params& p, u32 pipeline, const Tile& tile, const Step& step, u32 number, Share share) {
  const u32 stage = pipeline + number % STAGES * STAGE_BYTES;
  load_boxes<ABox, A_IM2COL>(p, &p.a, stage, tile, step, number < tile.steps, share);
  load_boxes<BBox, (WGRAD && SHARED_TAPS > 1)>(p, p.b, stage, tile, step, number < tile.steps, share);
  if (share.own + 1 == share.shares) commit_copies();
}

// A warp's operands for one slice.
struct Slice {
  u32 rows[ROW_BLOCKS][4], columns[TILE_N / 16][B_PARTS][4];

  DEVICE void load(u32 stage, int number, int warp_row, int first_column) {
    const int tap = number / TAP_SLICES, k = number % TAP_SLICES * MMA_K;
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t) RowFragments(stage + rows_start(tap), warp_row).load(rows[t], 64 * t, k);
#pragma unroll
    for (int i = 0; i < TILE_N / 16 * B_PARTS; ++i)
      ColumnFragments(stage + columns_start(tap, i % B_PARTS), first_column)
          .load(columns[i / B_PARTS][i % B_PARTS], i / B_PARTS * 16, k);
  }

  static DEVICE void multiply(Accumulators& sums, int block, const u32 (&rows)[ROW_BLOCKS][4], const u32 (&columns)[4]) {
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t) {
      mma<Element>(&sums[t][8 * block], rows[t], columns[0], columns[1]);
      mma<Element>(&sums[t][8 * block + 4], rows[t], columns[2], columns[3]);
    }
  }

  // Tensor cores truncate as they add, so exact fp32 and fp8 sum each tap in `fresh`, and add that to the total.
  DEVICE void multiply(Accumulators& total, Accumulators& fresh, int number) {
    constexpr bool PROMOTES = EXACT_FP32 || is_same<Element, Float8>;
    Accumulators& sums = PROMOTES ? fresh : total;
    u32 low_rows[ROW_BLOCKS][4];
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t) {
      if constexpr (is_same<Element, float>) split_fragment<EXACT_FP32>(rows[t], low_rows[t]);
#pragma unroll
      for (int i = 0; PROMOTES && number % TAP_SLICES == 0 && i < TILE_N / 2; ++i) fresh[t][i] = 0;
    }
#pragma unroll
    for (int block = 0; block < TILE_N / 16; ++block) {
      if constexpr (EXACT_FP32) {
        multiply(sums, block, low_rows, columns[block][0]);
        multiply(sums, block, rows, columns[block][B_PARTS - 1]);
      }
      multiply(sums, block, rows, columns[block][0]);
    }
    if (PROMOTES && (number + 1) % TAP_SLICES == 0) add_sums(total, fresh);
  }
};

// Starts the copies of a tile's first steps into all stages but the last, and gives the step that comes next.
DEVICE Step fill_pipeline(const Params& p, u32 pipeline, const Tile& tile) {
  Step step = Step::first(p.schedule, tile);
#pragma unroll 1
  for (int number = 0; number < STAGES - 1; ++number, step.advance(p.schedule, tile)) {
    if (number < tile.steps) load_step(p, pipeline, tile, step, number, {0, 1});
    else commit_copies();
  }
  return step;
}

// Every warp leaves the barrier at once. If all then issued a whole step's copies and waited for their first
// fragments, the tensor cores would idle. So LOOKAHEAD spreads the copies among the slices, and
// multiplies a slice behind, which leaves MMAs to run after the barrier. The first of them are on zeros.
DEVICE void multiply(Accumulators& sums, const Params& p, u32 pipeline, const Tile& tile, Step step, int warp_row,
                     int first_column) {
  constexpr int SHARES = LOOKAHEAD ? SLICES : 1;
  Accumulators fresh = {};
  Slice behind = {};
#pragma unroll 1
  for (u32 number = 0; number < tile.steps; ++number, step.advance(p.schedule, tile)) {
    await_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SLICES; ++i) {
      Slice slice;
      if (LOOKAHEAD) slice.load(pipeline + number % STAGES * STAGE_BYTES, i, warp_row, first_column);
      if (i < SHARES) load_step(p, pipeline, tile, step, number + STAGES - 1, {i, SHARES});
      if (!LOOKAHEAD) slice.load(pipeline + number % STAGES * STAGE_BYTES, i, warp_row, first_column);
      if (LOOKAHEAD) behind.multiply(sums, fresh, i + SLICES - 1), behind = slice;
      else slice.multiply(sums, fresh, i);
    }
  }
  if (LOOKAHEAD) behind.multiply(sums, fresh, SLICES - 1);
  await_copies<0>();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, PERSISTENT_BLOCKS) igemm_mma(const __grid_constant__ Params p) {
  const int warpgroup = threadIdx.x / 128, first_row = (BLOCK_TILES > 1 ? 0 : warpgroup) * WARPGROUP_ROWS;
  const int first_column = BLOCK_TILES > 1 ? warpgroup * TILE_N : 0;
  const int warp_row = first_row + threadIdx.x % 128 / 32 * 16;
  const u32 pipeline = shared_address(shared_memory());
  i64* const table = reinterpret_cast<i64*>(shared_memory() + TABLES_START + warpgroup * TABLE_BYTES);
  char* const staging = shared_memory() + STAGING_START + warpgroup * STAGING_BYTES;
  TileEpilogue epilogue = {p.output, table, staging, 1 + warpgroup, first_row};
  u32 number = blockIdx.x;
  Tile tile = find_tile(p.schedule, p.phases, number);
  await_predecessor();
  Step step = fill_pipeline(p, pipeline, tile);
  bool has_next;
#pragma unroll 1
  do {
    Tile own_tile = tile;
    (SWAPPED ? own_tile.a_start : own_tile.b_start) += first_column;
    const auto terms = epilogue.request_terms(own_tile);
    epilogue.prepare(own_tile);
    epilogue.keep_terms(terms);
    Accumulators sums = {};
    multiply(sums, p, pipeline, tile, step, warp_row, first_column);
    if constexpr (TILE_PHASES > 1) {
      tile = find_tile(p.schedule, p.phases, number, 1), step = fill_pipeline(p, pipeline, tile);
      epilogue.keep_even_phase(sums);
      multiply(sums, p, pipeline, tile, step, warp_row, first_column);
    }
    // The next tile's operands travel while this one is stored.
    has_next = PERSISTENT_BLOCKS && (number += gridDim.x) < p.schedule.tiles;
    if (has_next) tile = find_tile(p.schedule, p.phases, number), step = fill_pipeline(p, pipeline, tile);
    epilogue.store(sums);
  } while (has_next);
}
