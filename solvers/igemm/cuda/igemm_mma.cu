// The portable main loop: cp.async and mma.sync, one tile to a block. It has none of TMA's limits.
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

struct Params {
  View a, b[2];
  Schedule schedule;
  Operands operands;
  Output output;
  Phases phases;
};

constexpr int THREADS = 128 * TILE_WARPGROUPS, ACCESS = 16 / sizeof(Element);
// The result is staged over the spent pipeline, unless a residual needs the room sooner. The tables come last.
constexpr int PIPELINE_BYTES = STAGES * STAGE_BYTES, STAGING_START = RESIDUAL ? PIPELINE_BYTES : 0;
constexpr int STAGING_END = STAGING_START + TILE_WARPGROUPS * STAGING_BYTES;
constexpr int TABLES_START = STAGING_END > PIPELINE_BYTES ? STAGING_END : PIPELINE_BYTES;
static_assert(STAGE_BYTES == TILES_BYTES, "as the host plans");
static_assert(PIPELINE_BYTES + FIXED_SHARED_BYTES == TABLES_START + TILE_WARPGROUPS * TABLE_BYTES, "likewise");

// All threads copy a box together, 16 bytes to an access. What lies outside the tensor becomes zeros.
// It has no branches, so that the compiler can hoist the address arithmetic out of the main loop.
template <bool IM2COL>
struct AsyncCopier {
  const View* parts;
  bool is_needed;

  DEVICE constexpr bool is_im2col(const Im2col&) const { return IM2COL; }

  // `find_row(row, offset)` says whether a row is inside, and sets its part of the offset.
  template <class Layout, class FindRow>
  DEVICE void copy(u32 to, const View& view, int inner, i64 common_offset, FindRow find_row) const {
    constexpr int LANES = Layout::ROW_BYTES / 16, ROW_STEP = THREADS / LANES;
    const int first_row = threadIdx.x / LANES, first = inner + threadIdx.x % LANES * ACCESS;
    const bool lane_is_inside = is_needed & first < view.sizes[0];
    const Element* const from = view.start + common_offset + first;
    to += Layout::swizzle(threadIdx.x * 16);
#pragma unroll
    for (int row = 0; row < Layout::BOX_ROWS; row += ROW_STEP) {
      i64 offset;
      const bool is_inside = find_row(first_row + row, offset) & lane_is_inside;
      if (row + ROW_STEP <= Layout::BOX_ROWS || first_row + row < Layout::BOX_ROWS)
        copy_async<16>(to + row * Layout::ROW_BYTES, from + offset, is_inside);
    }
  }

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    const View& view = parts[part];
    const int rows = outer < view.sizes[2] ? view.sizes[1] - middle : 0;
    copy<Layout>(to, view, inner, middle * view.strides[1] + outer * view.strides[2], [&](int row, i64& offset) {
      offset = row * view.strides[1];
      return row < rows;
    });
  }

  template <class Layout>
  DEVICE void im2col_box(u32 to, const Im2col& im2col, int channel, const Pixel& first, const int (&shift)[3]) const {
    const View& view = *parts;
    i64 shift_offset = 0;
#pragma unroll
    for (int axis = 3 - IM2COL_RANK; axis < 3; ++axis) shift_offset += shift[axis] * view.strides[3 - axis];
    copy<Layout>(to, view, channel, shift_offset, [&](int row, i64& offset) {
      const Pixel pixel = find_pixel(im2col, first.number + row);
      bool is_inside = pixel.image < view.sizes[4];
      offset = pixel.image * view.strides[4];
#pragma unroll
      for (int axis = 3 - IM2COL_RANK; axis < 3; ++axis) {
        is_inside &= u32(pixel.start[axis]) + shift[axis] < u32(view.sizes[3 - axis]);
        offset += pixel.start[axis] * view.strides[3 - axis];
      }
      return is_inside;
    });
  }
};

template <class Box, bool IM2COL>
DEVICE void load_boxes(const Params& p, const View* parts, u32 stage, const Tile& tile, const Step& step, bool exists) {
#pragma unroll
  for (int number = 0; number < Box::COUNT; ++number) {
    const Box box = Box::of(p.operands, p.schedule, tile, number);
    box.load(AsyncCopier<IM2COL>{parts, exists && box.is_needed}, stage, p.operands, step);
  }
}

// Starts the copies of the step with this number, and moves `step` on. Past the last, they read nothing.
DEVICE void load_step(const Params& p, u32 pipeline, const Tile& tile, Step& step, u32 number) {
  const u32 stage = pipeline + number % STAGES * STAGE_BYTES;
  load_boxes<ABox, A_IM2COL>(p, &p.a, stage, tile, step, number < tile.steps);
  load_boxes<BBox, (WGRAD && SHARED_TAPS > 1)>(p, p.b, stage, tile, step, number < tile.steps);
  commit_copies();
  step.advance(p.schedule, tile);
}

DEVICE void multiply_fragments(Accumulators& sums, int column, const u32 (&rows)[ROW_BLOCKS][4], const u32 (&columns)[4]) {
#pragma unroll
  for (int t = 0; t < ROW_BLOCKS; ++t) {
    mma<Element>(&sums[t][column / 2], rows[t], columns[0], columns[1]);
    mma<Element>(&sums[t][column / 2 + 4], rows[t], columns[2], columns[3]);
  }
}

DEVICE void multiply_tap(Accumulators& sums, u32 stage, int tap, int warp_row) {
  const RowFragments row_fragments(stage + rows_start(tap), warp_row);
  const ColumnFragments high_fragments(stage + columns_start(tap, 0), 0);
  const ColumnFragments low_fragments(stage + columns_start(tap, 1), 0);
#pragma unroll
  for (int k = 0; k < TILE_K; k += MMA_K) {
    u32 rows[ROW_BLOCKS][4], low_rows[ROW_BLOCKS][4];
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t) {
      row_fragments.load(rows[t], 64 * t, k);
      if constexpr (is_same<Element, float>) split_fragment<EXACT_FP32>(rows[t], low_rows[t]);
    }
#pragma unroll
    for (int column = 0; column < TILE_N; column += 16) {
      u32 columns[4], low_columns[4];
      high_fragments.load(columns, column, k);
      if constexpr (EXACT_FP32) {
        low_fragments.load(low_columns, column, k);
        multiply_fragments(sums, column, low_rows, columns);
        multiply_fragments(sums, column, rows, low_columns);
      }
      multiply_fragments(sums, column, rows, columns);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) igemm_mma(const __grid_constant__ Params p) {
  const int warpgroup = threadIdx.x / 128, first_row = warpgroup * WARPGROUP_ROWS;
  const int warp_row = first_row + threadIdx.x % 128 / 32 * 16;
  const u32 pipeline = shared_address(shared_memory());
  i64* const table = reinterpret_cast<i64*>(shared_memory() + TABLES_START + warpgroup * TABLE_BYTES);
  char* const staging = shared_memory() + STAGING_START + warpgroup * STAGING_BYTES;
  TileEpilogue epilogue = {p.output, table, staging, 1 + warpgroup, first_row};
  const Tile tile = find_tile(p.schedule, p.phases, blockIdx.x);
  Step step = Step::first(p.schedule, tile);
  await_predecessor();
  const auto terms = epilogue.request_terms(tile);
  epilogue.prepare(tile);

  Accumulators sums = {};
#pragma unroll 1
  for (int number = 0; number < STAGES - 1; ++number) load_step(p, pipeline, tile, step, number);
  epilogue.keep_terms(terms);
#pragma unroll 1
  for (u32 number = 0; number < tile.steps; ++number) {
    await_copies<STAGES - 2>();
    __syncthreads();
    load_step(p, pipeline, tile, step, number + STAGES - 1);
#pragma unroll
    for (int tap = 0; tap < STEP_TAPS; ++tap) {
      // Tensor cores truncate as they add, so exact fp32 and fp8 start afresh for each tap, and add that to the total.
      constexpr bool PROMOTES = EXACT_FP32 || is_same<Element, Float8>;
      Accumulators fresh = {};
      multiply_tap(PROMOTES ? fresh : sums, pipeline + number % STAGES * STAGE_BYTES, tap, warp_row);
      if (PROMOTES) add_sums(sums, fresh);
    }
  }
  await_copies<0>();
  __syncthreads();
  epilogue.store(sums);
}
