// The portable main loop: cp.async and mma.sync, one tile to a block. It has none of TMA's limits.
#include "loads.cuh"
#include "stores.cuh"
#include "tf32.cuh"

// A tensor from its contiguous axis outwards: three axes for boxes, or (channel, width, height, depth,
// image) for windows.
struct View {
  const Element* start;
  int sizes[5];
  i64 strides[5];
};

struct Params {
  View image, matrix[2];
  Schedule schedule;
  Operands operands;
  Target target;
  Phases phases;
};

constexpr int THREADS = 128 * GROUPS, PIECE = 16 / sizeof(Element);
// The tables come after the ring, whose place the result's chunks take in the end.
constexpr int RING_BYTES = STAGES * STAGE_BYTES > GROUPS * CHUNK_BYTES ? STAGES * STAGE_BYTES : GROUPS * CHUNK_BYTES;

// All threads copy a box together, in pieces of 16 bytes. What lies outside the tensor becomes zeros.
struct AsyncCopier {
  const View* parts;

  // `find_row(row, offset)` says whether a row is inside, and sets its offset.
  template <class Layout, class FindRow>
  static DEVICE void copy(u32 to, const View& view, int inner, FindRow find_row) {
    constexpr int LANES = Layout::ROW_BYTES / 16, ROW_STEP = THREADS / LANES;
    const int lane = threadIdx.x % LANES, first = inner + lane * PIECE;
    const int bytes = max(0, min(PIECE, view.sizes[0] - first)) * sizeof(Element);
#pragma unroll
    for (int first_row = 0; first_row < Layout::BOX_ROWS; first_row += ROW_STEP) {
      const int row = first_row + threadIdx.x / LANES;
      if (first_row + ROW_STEP > Layout::BOX_ROWS && row >= Layout::BOX_ROWS) break;
      i64 offset;
      const bool inside = find_row(row, offset) && bytes;
      copy_async<16>(Layout::swizzle(to + row * Layout::ROW_BYTES + lane * 16),
                     view.start + (inside ? offset + first : 0), inside ? bytes : 0);
    }
  }

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    const View& view = parts[part];
    copy<Layout>(to, view, inner, [&](int row, i64& offset) {
      offset = (middle + row) * view.strides[1] + outer * view.strides[2];
      return middle + row < view.sizes[1] && outer < view.sizes[2];
    });
  }

  template <class Layout>
  DEVICE void window(u32 to, const Walk& walk, int channel, const Pixel& first, const int (&shift)[3]) const {
    const View& view = *parts;
    copy<Layout>(to, view, channel, [&](int row, i64& offset) {
      const Pixel pixel = find_pixel(walk, first.number + row);
      bool inside = pixel.image < view.sizes[4];
      i64 start_offset = pixel.image * view.strides[4], shift_offset = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        inside &= u32(pixel.start[axis]) + shift[axis] < u32(view.sizes[3 - axis]);
        start_offset += pixel.start[axis] * view.strides[3 - axis];
        shift_offset += shift[axis] * view.strides[3 - axis];
      }
      offset = start_offset + shift_offset;
      return inside;
    });
  }
};

DEVICE void load_stage(const Params& p, u32 stage, const Tile& tile, const Step& step) {
#pragma unroll
  for (int box = 0; box < ImageBox::COUNT; ++box)
    ImageBox::of(p.operands, p.schedule, tile, box).load(AsyncCopier{&p.image}, stage, p.operands, step);
#pragma unroll
  for (int box = 0; box < MatrixBox::COUNT; ++box)
    MatrixBox::of(p.operands, p.schedule, tile, box).load(AsyncCopier{p.matrix}, stage, p.operands, step);
}

DEVICE void multiply_fragments(Sums& sums, int column, const u32 (&rows)[ROW_TILES][4], const u32 (&columns)[4]) {
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
    mma<Element>(&sums[t][column / 2], rows[t], columns[0], columns[2]);
    mma<Element>(&sums[t][column / 2 + 4], rows[t], columns[1], columns[3]);
  }
}

DEVICE void multiply_tap(Sums& sums, u32 stage, int tap, int warp_row) {
#pragma unroll
  for (int depth = 0; depth < DEPTH; depth += PRODUCT_DEPTH) {
    u32 rows[ROW_TILES][4], low_rows[ROW_TILES][4];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      load_fragment<RowTile>(rows[t], stage + rows_start(tap), warp_row + 64 * t, depth);
      if constexpr (is_same<Element, float>) split_fragment<EXACT_FP32>(rows[t], low_rows[t]);
    }
#pragma unroll
    for (int column = 0; column < TILE_N; column += 16) {
      u32 columns[4], low_columns[4];
      load_fragment<ColumnTile>(columns, stage + columns_start(tap, 0), column, depth);
      if constexpr (EXACT_FP32) {
        load_fragment<ColumnTile>(low_columns, stage + columns_start(tap, 1), column, depth);
        multiply_fragments(sums, column, low_rows, columns);
        multiply_fragments(sums, column, rows, low_columns);
      }
      multiply_fragments(sums, column, rows, columns);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) igemm_mma(const __grid_constant__ Params p) {
  const int group = threadIdx.x / 128, first_row = group * GROUP_ROWS;
  const u32 ring = shared_address(shared_memory());
  i64* const table = reinterpret_cast<i64*>(shared_memory() + RING_BYTES + group * TABLE_BYTES);
  const TileStore store = {p.target, table, shared_memory() + group * CHUNK_BYTES, 1 + group, first_row};
  const Tile tile = find_tile(p.schedule, p.phases, blockIdx.x);
  Step step = Step::first(p.schedule, tile);
  await_predecessor();
  store.prepare(tile);

  Sum sums[ROW_TILES][TILE_N / 2] = {};
  // Loads run STAGES - 1 steps ahead of the products.
#pragma unroll 1
  for (int loading = 0, multiplying = 1 - STAGES; multiplying < tile.steps; ++loading, ++multiplying) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (loading < tile.steps) load_stage(p, ring + u32(loading) % STAGES * STAGE_BYTES, tile, step);
    commit_copies();
    step.advance(p.schedule, tile);
    if (multiplying < 0) continue;
    const u32 stage = ring + u32(multiplying) % STAGES * STAGE_BYTES;
#pragma unroll 1
    for (int tap = 0; tap < STEP_TAPS; ++tap) {
      // Tensor cores truncate as they add, so exact sums only stay in them for one tap.
      Sum fresh[ROW_TILES][TILE_N / 2] = {};
      multiply_tap(EXACT_FP32 ? fresh : sums, stage, tap, first_row + threadIdx.x % 128 / 32 * 16);
      if (EXACT_FP32) add_sums(sums, fresh);
    }
  }
  __syncthreads();
  store.store(tile, sums);
}
