// Backward-weights on Hopper, from channels-first lines as they lie. Pixels are K, so both operands are K-major.
//
// A tap one pixel further on would start in the middle of 16 bytes, where wgmma cannot read shared memory. So x gives
// the rows, which pass through registers, and a thread shifts them there for each tap along the width. dy gives the
// columns. A line of x meets several neighbouring lines of dy, one for each tap along the height, and one wgmma can
// take them all. The remaining taps are further rows.
#include "descriptors.cuh"
#include "divisor.cuh"
#include "ptx/hopper.cuh"
#include "ring.cuh"
#include "tf32.cuh"

// x or dy. A tile's row is one channel at one tap, and its axes are depth, height and width. Along each, position i
// reads it at i * stride + lower + tap * dilation, and zero outside `sizes`.
struct Lines {
  const char* start;
  Divisor channels, height_taps;  // a row's digits, fastest first, below its tap along the depth
  int rows;                       // of one GEMM
  int sizes[3], stride[3], lower[3], dilation[2];
  i64 image_bytes, channel_bytes, depth_bytes, line_bytes, step_bytes;  // the last is stride[1] lines
};

struct Params {
  Lines x, dy;
  float* partials;                        // (split, k, tap, channel of the group)
  Divisor column_tiles, row_tiles, gemms;  // a block's digits, below its split
  Divisor pieces, bands, depths;           // a step's digits, below its image
  Divisor group_c;
  int group_k, taps, steps, splits, stages;
  i64 split_stride;
};

// Where a row starts, and how far its tap moves it. A row past the last is outside the depth.
struct alignas(16) Row {
  i64 offset_bytes;
  int depth, line;
};

constexpr int ELEMENT_BYTES = sizeof(Element), CONSUMERS = ROW_WARPGROUPS * COLUMN_WARPGROUPS;
constexpr int X_ROWS = 64 * ROW_WARPGROUPS, DY_ROWS = TILE_CHANNELS * COLUMN_WARPGROUPS;
constexpr int DY_LINES = LINES + COLUMN_TAPS - 1, DY_LINE_BYTES = TILE_CHANNELS * PIECE_BYTES;
constexpr int X_START_BYTES = COLUMN_WARPGROUPS * DY_LINES * DY_LINE_BYTES, X_LINE_BYTES = X_ROWS * X_PITCH_BYTES;
constexpr int STAGE_BYTES = (X_START_BYTES + LINES * X_LINE_BYTES + 1023) / 1024 * 1024;
constexpr int LINE_PRODUCTS = PIECE_BYTES / 32, PRODUCTS = LINES * LINE_PRODUCTS;
static_assert(STAGE_BYTES == CFG_LINES_STAGE_BYTES, "as the host plans");
static_assert(PRODUCTS % 2 == 0, "two sets of fragments take turns");
static_assert(X_PITCH_BYTES % 32 == 16, "eight rows fall on different banks");

struct DyTile {
  static constexpr int ROW_BYTES = PIECE_BYTES, ATOM_STRIDE_BYTES = 0;
  static constexpr bool MN_MAJOR = false;
};

// The rows' table follows the stages, and then two barriers for each stage.
struct Stages : Ring {
  DEVICE u32 tiles() const { return start + stage * STAGE_BYTES; }
  DEVICE Row* rows() const { return reinterpret_cast<Row*>(shared_memory() + stages * STAGE_BYTES); }
  DEVICE u32 full() const { return start + stages * STAGE_BYTES + (X_ROWS + DY_ROWS) * sizeof(Row) + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }
};

DEVICE Row find_row(const Lines& lines, int gemm, int row) {
  if (row >= lines.rows) return {0, -(1 << 30), 0};
  const int channel = gemm * lines.channels.value + take_digit(row, lines.channels);
  const int line = take_digit(row, lines.height_taps) * lines.dilation[1], depth = row * lines.dilation[0];
  return {channel * lines.channel_bytes + depth * lines.depth_bytes + line * lines.line_bytes, depth, line};
}

// Copies COUNT lines of each row, in WORDS words of BYTES. A thread keeps its word, and goes from row to row.
// `place(row, word)` is where the first line's goes in the stage, and the next line's is LINE_BYTES further on.
template <int ROWS, int COUNT, int LINE_BYTES, int WORDS, int BYTES, class Place>
DEVICE void copy_lines(const Lines& lines, const Row* rows, int image, const int (&position)[3], Place place) {
  constexpr int ROW_STEP = 128 / WORDS;
  const int word = threadIdx.x % WORDS, first_row = threadIdx.x / WORDS;
  int at[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) at[axis] = position[axis] * lines.stride[axis] + lines.lower[axis];
  at[2] += word * (BYTES / ELEMENT_BYTES);
  const u32 depths = u32(at[2]) < lines.sizes[2] ? lines.sizes[0] : 0;
  const char* const first = lines.start + image * lines.image_bytes + at[0] * lines.depth_bytes +
                            at[1] * lines.line_bytes + i64(at[2]) * ELEMENT_BYTES;
  if (first_row >= ROW_STEP) return;
  // The compiler moves no load past a copy, so a batch of rows is looked up first.
  constexpr int BATCH = 4;
#pragma unroll 1
  for (int number = first_row; number < ROWS; number += BATCH * ROW_STEP) {
    Row batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = rows[min(number + i * ROW_STEP, ROWS - 1)];
#pragma unroll
    for (int i = 0; i < BATCH && i * ROW_STEP < ROWS; ++i) {
      const u32 heights = u32(at[0] + batch[i].depth) < depths ? lines.sizes[1] : 0;
      const u32 to = place(number + i * ROW_STEP, word);
      const char* from = first + batch[i].offset_bytes;
#pragma unroll
      for (int line = 0; line < COUNT; ++line, from += lines.step_bytes)
        if (number + i * ROW_STEP < ROWS)
          copy_async<BYTES>(to + line * LINE_BYTES, from, u32(at[1] + batch[i].line + line * lines.stride[1]) < heights);
    }
  }
}

// The splits take the steps in turn. All blocks are then near each other in x, so L2 serves a line's further uses.
DEVICE void produce(const Params& p, Stages stages, int split) {
  await_predecessor();
#pragma unroll 1
  for (int step = split; step < p.steps; step += p.splits, stages.advance()) {
    int image = step, position[3];
    position[2] = take_digit(image, p.pieces) * (PIECE_BYTES / ELEMENT_BYTES);
    position[1] = take_digit(image, p.bands) * LINES;
    position[0] = take_digit(image, p.depths);
    const u32 tiles = stages.tiles();
    await_barrier(stages.empty(), stages.parity ^ 1);
    copy_lines<X_ROWS, LINES, X_LINE_BYTES, X_WORDS, X_WORD_BYTES>(
        p.x, stages.rows(), image, position,
        [&](u32 row, u32 word) { return tiles + X_START_BYTES + row * X_PITCH_BYTES + word * X_WORD_BYTES; });
    copy_lines<DY_ROWS, DY_LINES, DY_LINE_BYTES, PIECE_BYTES / DY_WORD_BYTES, DY_WORD_BYTES>(
        p.dy, stages.rows() + X_ROWS, image, position, [&](u32 row, u32 word) {
          if (COLUMN_WARPGROUPS > 1 && row >= TILE_CHANNELS) row += (DY_LINES - 1) * TILE_CHANNELS;
          const u32 to = tiles + row * PIECE_BYTES + word * DY_WORD_BYTES;
          return to ^ (to >> 3 & PIECE_BYTES - 16);  // the swizzle of tiles.cuh
        });
    arrive_once_copied(stages.full());
  }
  commit_copies();
  await_copies<0>();
}

// A fragment's word at one tap. `own` is where the thread's windows start, a multiple of WIDTH_STRIDE words.
// Neighbouring taps read the same words, which the compiler loads once.
DEVICE u32 shifted_word(const char* own, int tap) {
  constexpr int VECTOR = WIDTH_STRIDE % 2 ? 1 : 2;
  const auto word = [&](int index) {
    return load_vector<u32, VECTOR>(reinterpret_cast<const u32*>(own) + index / VECTOR * VECTOR).values[index % VECTOR];
  };
  const int first = X_HEAD + tap * WIDTH_DILATION, second = first + WIDTH_STRIDE;
  if constexpr (ELEMENT_BYTES == 4) return rounded_for_mma(word(first));
  else return __byte_perm(word(first / 2), word(second / 2), 0x5410 + first % 2 * 0x22 + second % 2 * 0x2200);
}

using Sums = float[WIDTH_TAPS][WGMMA_COLUMNS / 2];

DEVICE void multiply(const Params& p, Sums& sums, Stages stages, int split, int row, int column_warpgroup) {
  const u32 own_bytes = X_START_BYTES + row * X_PITCH_BYTES + threadIdx.x % 4 * 4 * WIDTH_STRIDE;
  u32 running = 0;  // the `empty` barrier of the stage that MMAs may still be reading
#pragma unroll 1
  for (int step = split; step < p.steps; step += p.splits, stages.advance()) {
    await_barrier(stages.full(), stages.parity);
    publish_shared();  // what cp.async wrote, for wgmma
    const char* const own = shared_memory() + stages.stage * STAGE_BYTES + own_bytes;
    const u64 columns = descriptor<DyTile>(stages.tiles() + column_warpgroup * DY_LINES * DY_LINE_BYTES);
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) {
      const int line = product / LINE_PRODUCTS, k_bytes = product % LINE_PRODUCTS * 32;
      await_products<1>();  // which frees the fragments of the product before the last
      if (product == 1 && running) arrive(running);
      u32 fragments[WIDTH_TAPS][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int tap = 0; tap < WIDTH_TAPS; ++tap) {
          const int row_bytes = line * X_LINE_BYTES + i % 2 * 8 * X_PITCH_BYTES;
          fragments[tap][i] = shifted_word(own + row_bytes + (k_bytes + i / 2 * 16) * WIDTH_STRIDE, tap);
        }
#pragma unroll
      for (int i = 0; i < 4 * WIDTH_TAPS; ++i) pin(fragments[i / 4][i % 4]);
      begin_products();
#pragma unroll
      for (int tap = 0; tap < WIDTH_TAPS; ++tap)
        wgmma_from_registers<Element>(sums[tap], fragments[tap], moved(columns, line * DY_LINE_BYTES + k_bytes));
      commit_products();
    }
    running = stages.empty();
  }
  await_products<0>();
}

// Eight lanes hold neighbouring channels of x, so they fill a sector. Products across merged groups are dropped.
DEVICE void store(const Params& p, const Sums& sums, int split, int gemm, int first_row, int first_k) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int tap = first_row + 8 * half;
    if (tap >= p.x.rows) continue;
    int group = take_digit(tap, p.x.channels);
    const int channel = take_digit(group, p.group_c), group_c = p.group_c.value, k_stride = p.taps * group_c;
    float* const own = p.partials + split * p.split_stride + i64(gemm * p.dy.rows + first_k) * k_stride +
                       (tap * COLUMN_TAPS * WIDTH_TAPS * group_c + channel);
#pragma unroll
    for (int i = 0; i < TILE_CHANNELS / 4; ++i) {
      const int k = i / 2 * 8 + i % 2;
      if (u32(first_k + k - group * p.group_k) >= p.group_k) continue;
#pragma unroll
      for (int j = 0; j < COLUMN_TAPS * WIDTH_TAPS; ++j) {  // a later line of dy meets an earlier tap
        const int column = (COLUMN_TAPS - 1 - j / WIDTH_TAPS) * TILE_CHANNELS + i / 2 * 8;
        own[k * k_stride + j * group_c] = sums[j % WIDTH_TAPS][column / 2 + 2 * half + i % 2];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 + 128 * CONSUMERS, 3 - CONSUMERS)
igemm_lines(const __grid_constant__ Params p) {
  const Stages stages = {{shared_address(shared_memory()), u32(p.stages)}};
  int split = blockIdx.x;
  const int first_k = take_digit(split, p.column_tiles) * DY_ROWS, first_row = take_digit(split, p.row_tiles) * X_ROWS;
  const int gemm = take_digit(split, p.gemms), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  for (int row = threadIdx.x; row < X_ROWS + DY_ROWS; row += blockDim.x)
    stages.rows()[row] = row < X_ROWS ? find_row(p.x, gemm, first_row + row) : find_row(p.dy, gemm, first_k + row - X_ROWS);
  if (threadIdx.x < p.stages) {
    const Stages own = {{stages.start, stages.stages, threadIdx.x}};
    init_barrier(own.full(), 128), init_barrier(own.empty(), 128 * CONSUMERS), publish_barriers();
  }
  __syncthreads();

  // An SM has 512 registers for each lane of a warpgroup: two blocks with one consumer each, or one with two.
  if (warp < 4) {
    shrink_registers<56>();
    produce(p, stages, split);
  } else {
    grow_registers<CONSUMERS == 1 ? 200 : 224>();
    const int column_warpgroup = (warp / 4 - 1) / ROW_WARPGROUPS, row = (warp - 4) * 16 % X_ROWS + threadIdx.x % 32 / 4;
    Sums sums = {};
    const auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < WIDTH_TAPS * WGMMA_COLUMNS / 2; ++i) pin(sums[i % WIDTH_TAPS][i / WIDTH_TAPS]);
    };
    pin_sums();
    await_predecessor();
    multiply(p, sums, stages, split, row, column_warpgroup);
    pin_sums();
    store(p, sums, split, gemm, first_row + row, first_k + column_warpgroup * TILE_CHANNELS + threadIdx.x % 4 * 2);
  }
}
