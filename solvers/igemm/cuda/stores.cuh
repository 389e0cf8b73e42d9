// A warpgroup turns its sums into vectors of the result, 64 rows by up to 64 columns at a time.
//
// An element's offset is its row's plus its column's, so two small tables place a whole tile in any
// layout. Memory is contiguous along the columns, or with ROWS_ARE_INNER along the rows.
#pragma once
#include "epilogue.cuh"
#include "schedule.cuh"

using Stored = Either<STORE_SUMS, Sum, Result>;   // a later pass finishes stored sums
using Staged = Either<FUSED, Sum, Stored>;

// The image's index is (top, digit 0, digit 1, digit 2): (image, depth, height, width) for pixels.
struct Target {
  char* result;
  Epilogue epilogue;
  Divisor span, radix_1, radix_2;
  int top_limit, limits[3], matrix_limit;
  i64 top_stride, strides[3], matrix_stride;
};

constexpr int CHUNK_COLUMNS = TILE_N <= 32 ? TILE_N : 64;
constexpr int COLUMN_CHUNKS = (TILE_N + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS;
constexpr int TABLE_ENTRIES = GROUP_ROWS + COLUMN_CHUNKS * CHUNK_COLUMNS;
constexpr int CHUNK_INNER = ROWS_ARE_INNER ? 64 : CHUNK_COLUMNS, CHUNK_LINES = ROWS_ARE_INNER ? CHUNK_COLUMNS : 64;
// The padding spreads a warp's writes over the banks.
constexpr int PITCH_BYTES = CHUNK_INNER * sizeof(Staged) + (sizeof(Staged) == 4 && !ROWS_ARE_INNER ? 32 : 16);
constexpr bool CHANNELS_ARE_INNER = ROWS_ARE_INNER == SWAPPED;
constexpr i64 OUTSIDE = -(1ll << 61);  // a sum of offsets stays negative
static_assert(TABLE_BYTES >= TABLE_ENTRIES * 8 && CHUNK_BYTES >= CHUNK_LINES * PITCH_BYTES, "as the host plans");

DEVICE i64 image_offset(const Target& target, const Tile& tile, int index) {
  int digits[3];
  digits[0] = take_digit(index, target.span);
  digits[2] = take_digit(digits[0], target.radix_2);
  digits[1] = take_digit(digits[0], target.radix_1);
  bool inside = index < target.top_limit;
  i64 offset = index * target.top_stride;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    inside &= digits[i] < target.limits[i] - tile.shortfall[i];
    offset += digits[i] * target.strides[i];
  }
  return inside ? offset : OUTSIDE;
}

DEVICE i64 matrix_offset(const Target& target, const Tile& tile, int index) {
  return index < target.matrix_limit ? tile.result_offset + index * target.matrix_stride : OUTSIDE;
}

struct TileStore {
  const Target& target;
  i64* table;   // the rows' offsets, then the columns'
  char* chunk;
  int barrier;  // of this warpgroup
  int first_row;

  DEVICE void synchronise() const { sync_threads(barrier, 128); }

  // Comes before the main loop, which then hides the residual's way from memory.
  DEVICE void prepare(const Tile& tile) const {
    synchronise();
#pragma unroll
    for (int first = 0; first < TABLE_ENTRIES; first += 128) {
      const int entry = first + threadIdx.x % 128;
      const bool is_row = entry < GROUP_ROWS;
      const int index = is_row ? first_row + entry : entry - GROUP_ROWS;
      if (entry < TABLE_ENTRIES)
        table[entry] = entry >= GROUP_ROWS + TILE_N ? OUTSIDE
                       : is_row != SWAPPED          ? image_offset(target, tile, tile.image + index)
                                                    : matrix_offset(target, tile, tile.matrix + index);
    }
    if (FUSED && target.epilogue.residual) prefetch_residual();
  }

  DEVICE void prefetch_residual() const {
    constexpr int LINES = ROWS_ARE_INNER ? TILE_N : GROUP_ROWS, INNER = ROWS_ARE_INNER ? GROUP_ROWS : TILE_N;
    const i64 *lines = table + (ROWS_ARE_INNER ? GROUP_ROWS : 0), *inner = table + (ROWS_ARE_INNER ? 0 : GROUP_ROWS);
    constexpr int PIECE = 64 / sizeof(Result), PIECES = (INNER + PIECE - 1) / PIECE;
    synchronise();
#pragma unroll 1
    for (u32 i = threadIdx.x % 128; i < LINES * PIECES; i += 128) {
      const i64 offset = lines[i / PIECES] + inner[i % PIECES * PIECE];
      if (offset >= 0) prefetch_l2(target.epilogue.residual + offset);
    }
  }

  // Stages the 16 columns from `column`, whose sums are the eight at `sums`.
  DEVICE void stage(const Sum* sums, int column) const {
    const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16;
    if constexpr (sizeof(Staged) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair<Staged>(sums[2 * i], sums[2 * i + 1]);
      const int block_row = row + (lane & 8), block_column = column + lane / 16 * 8;
      const int line = (ROWS_ARE_INNER ? block_column : block_row) + lane % 8;
      const int inner = ROWS_ARE_INNER ? block_row : block_column;
      store_matrices<ROWS_ARE_INNER>(shared_address(chunk) + line * PITCH_BYTES + inner * 2, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair_row = row + lane / 4 + i % 2 * 8, pair_column = column + i / 2 * 8 + lane % 4 * 2;
        if constexpr (ROWS_ARE_INNER) {
          *reinterpret_cast<Sum*>(chunk + pair_column * PITCH_BYTES + pair_row * 4) = sums[2 * i];
          *reinterpret_cast<Sum*>(chunk + (pair_column + 1) * PITCH_BYTES + pair_row * 4) = sums[2 * i + 1];
        } else {
          *reinterpret_cast<Vector<Sum, 2>*>(chunk + pair_row * PITCH_BYTES + pair_column * 4) = {
              {sums[2 * i], sums[2 * i + 1]}};
        }
      }
    }
  }

  // Moves the staged chunk out. A batch's loads all come before its stores, so that they overlap.
  DEVICE void drain(int row, int column, int first_channel) const {
    constexpr int LANES = CHUNK_INNER / VECTOR, LINE_STEP = 128 / LANES, TURNS = CHUNK_LINES / LINE_STEP;
    constexpr int BATCH = TURNS < 4 ? TURNS : VECTOR > 2 || TURNS < 8 ? 4 : 8;
    const int inner = threadIdx.x % LANES * VECTOR;
    const i64* lines = table + (ROWS_ARE_INNER ? GROUP_ROWS + column : row);
    const i64 inner_offset = table[(ROWS_ARE_INNER ? row : GROUP_ROWS + column) + inner];
    Stored* const result = reinterpret_cast<Stored*>(target.result);
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += BATCH) {
      const int first_line = threadIdx.x % 128 / LANES + turn * LINE_STEP;
      const Staged* staged = reinterpret_cast<const Staged*>(chunk + first_line * PITCH_BYTES) + inner;
      constexpr int STAGED_STEP = LINE_STEP * PITCH_BYTES / sizeof(Staged);
      i64 offsets[BATCH];
      Vector<Stored, VECTOR> loaded[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        offsets[i] = lines[first_line + i * LINE_STEP] + inner_offset;
        if constexpr (!FUSED) loaded[i] = load_vector<Stored, VECTOR>(as_stored(staged + i * STAGED_STEP));
        else if (target.epilogue.residual && offsets[i] >= 0)
          loaded[i] = load_vector<Stored, VECTOR>(as_stored(target.epilogue.residual + offsets[i]));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (offsets[i] < 0) continue;
        if constexpr (FUSED) {
          const int channel = first_channel + (CHANNELS_ARE_INNER ? inner : first_line + i * LINE_STEP);
          finish(result + offsets[i], staged + i * STAGED_STEP, loaded[i], channel);
        } else {
          *reinterpret_cast<Vector<Stored, VECTOR>*>(result + offsets[i]) = loaded[i];
        }
      }
    }
  }

  template <class T>
  static DEVICE const Stored* as_stored(const T* pointer) { return reinterpret_cast<const Stored*>(pointer); }

  template <class T, class Residual>
  DEVICE void finish(Stored* to, const T* staged, const Residual& residual, int channel) const {
    Vector<T, VECTOR> sums = load_vector<T, VECTOR>(staged);
    add_bias<VECTOR, CHANNELS_ARE_INNER>(target.epilogue, channel, sums.values);
    add_vector(sums.values, residual);
    activate<VECTOR>(target.epilogue.activation, sums.values);
    store_narrowed<VECTOR>(to, sums.values);
  }

  // Registers need constant indices, so only the staging is unrolled.
  DEVICE void store(const Tile& tile, const Sums& sums) const {
    const int first_channel = tile.bundle * target.matrix_limit + tile.matrix;
#pragma unroll 1
    for (u32 number = 0; number < ROW_TILES * COLUMN_CHUNKS; ++number) {
      if (number) synchronise();
#pragma unroll
      for (int known = 0; known < ROW_TILES * COLUMN_CHUNKS; ++known) {
        if (known != number) continue;
        const int first_column = known % COLUMN_CHUNKS * CHUNK_COLUMNS;
#pragma unroll
        for (int column = 0; column < CHUNK_COLUMNS; column += 16)
          if (first_column + column < TILE_N) stage(&sums[known / COLUMN_CHUNKS][(first_column + column) / 2], column);
      }
      synchronise();
      const int row = number / COLUMN_CHUNKS * 64, column = number % COLUMN_CHUNKS * CHUNK_COLUMNS;
      drain(row, column, first_channel + (SWAPPED ? first_row + row : column));
    }
  }
};
