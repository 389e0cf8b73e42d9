// How one step's operands lie in a stage of shared memory. Both main loops use the layout that TMA writes.
#pragma once
#include "config.cuh"

constexpr int TILE_K = TILE_K_BYTES / sizeof(Element), MMA_K = 32 / sizeof(Element);  // of a step, and of one MMA
constexpr int WARPGROUP_ROWS = TILE_M / TILE_WARPGROUPS, ROW_BLOCKS = WARPGROUP_ROWS / 64;
// The taps that one step multiplies. In WGRAD, shared taps are more columns of the tile instead.
constexpr int STEP_TAPS = WGRAD ? 1 : SHARED_TAPS;
constexpr int B_PARTS = EXACT_FP32 ? 2 : 1;   // B was split when it was packed. A is split in registers
constexpr int SWIZZLE_PERIOD_BYTES = 8 * 128;  // the widest pattern's, at a multiple of which every tile starts

using Accumulators = Sum[ROW_BLOCKS][TILE_N / 2];  // one thread's

// EXTENT indices by K of one operand. A box is what one copy brings.
// K-major, there is one box with a row for each index. MN-major, each atom is a box with a row for each k.
template <int EXTENT_, int ATOM_WIDTH_, int HALO_ROWS, int K = TILE_K>
struct TileLayout {
  static constexpr int EXTENT = EXTENT_, ATOM_WIDTH = ATOM_WIDTH_;
  static constexpr bool MN_MAJOR = ATOM_WIDTH > 0;
  static constexpr int ROW_BYTES = (MN_MAJOR ? ATOM_WIDTH : K) * sizeof(Element);
  static constexpr int BOX_ROWS = (MN_MAJOR ? K : EXTENT) + HALO_ROWS, BOX_BYTES = BOX_ROWS * ROW_BYTES;
  // With a halo, the atoms are the shared taps: they overlap in one box, each a few rows further down.
  static constexpr int BOXES = MN_MAJOR && !HALO_ROWS ? EXTENT / (MN_MAJOR ? ATOM_WIDTH : 1) : 1;
  static constexpr int ATOM_STRIDE_BYTES = HALO_ROWS ? TAP_DILATION * ROW_BYTES : BOX_BYTES;
  static constexpr int BYTES = ((BOXES * BOX_BYTES - 1) / SWIZZLE_PERIOD_BYTES + 1) * SWIZZLE_PERIOD_BYTES;
  static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128, "a row is one swizzle wide");

  static DEVICE u32 offset_bytes(u32 index, u32 k) {
    if constexpr (MN_MAJOR)
      return index / ATOM_WIDTH * ATOM_STRIDE_BYTES + k * ROW_BYTES + index % ATOM_WIDTH * u32(sizeof(Element));
    else return index * ROW_BYTES + k * u32(sizeof(Element));
  }

  // Address bits 7 and up permute a row's 16-byte units, so that eight rows fall on different banks.
  static DEVICE u32 swizzle(u32 address) { return address ^ (address >> 3 & ROW_BYTES - 16); }
};

constexpr int BLOCK_N = BLOCK_TILES * TILE_N;
using ATile = TileLayout<SWAPPED ? BLOCK_N : TILE_M, A_ATOM_WIDTH, (SHARED_TAPS - 1) * TAP_DILATION>;
// Diagonal blocks lie one below the other, which shortens the rows.
using BTile = TileLayout<(SWAPPED ? TILE_M : BLOCK_N) / (B_ATOM_WIDTH ? DIAGONAL_BLOCKS : 1), B_ATOM_WIDTH, 0,
                         TILE_K / (B_ATOM_WIDTH ? 1 : DIAGONAL_BLOCKS)>;
using RowTile = Either<SWAPPED, BTile, ATile>;
using ColumnTile = Either<SWAPPED, ATile, BTile>;
constexpr int STAGED_A_BYTES = SLABS ? 0 : ATile::BYTES, B_START_BYTES = GATHERS_B ? 0 : STAGED_A_BYTES;
constexpr int TILES_BYTES = STAGED_A_BYTES + (GATHERS_B ? 0 : STEP_TAPS * B_PARTS * BTile::BYTES);
static_assert(!(SWAPPED && A_IN_REGISTERS), "wgmma takes only the rows from registers");

// Where in a stage a tap's operands start.
DEVICE u32 a_tile_start(int tap) { return tap * TAP_DILATION * ATile::ROW_BYTES; }
DEVICE u32 b_tile_start(int tap, int part) { return B_START_BYTES + (tap * B_PARTS + part) * BTile::BYTES; }
DEVICE u32 rows_start(int tap) { return SWAPPED ? b_tile_start(tap, 0) : a_tile_start(tap); }
DEVICE u32 columns_start(int tap, int part) { return SWAPPED ? a_tile_start(tap) : b_tile_start(tap, part); }

template <class T>
DEVICE T* shared_pointer(u32 address) {
  return reinterpret_cast<T*>(shared_memory() + (address - shared_address(shared_memory())));
}

// A warp's fragments of 16 indices by MMA_K. Of a fragment's four words, those whose number has INDEX_BIT
// set hold the upper eight indices, and those with the other bit the upper half of K.
// With EVEN_K_FIRST, the lower half of K is the tile's even rows, and the upper its odd ones. Four neighbouring rows of
// an MN-major fp32 tile would meet only half of the banks.
template <class Layout, int INDEX_BIT, bool EVEN_K_FIRST = false>
struct Fragments {
  static_assert(!Layout::MN_MAJOR || sizeof(Element) > 1, "8-bit tiles are K-major");
  static constexpr bool USES_LDMATRIX = !Layout::MN_MAJOR || sizeof(Element) == 2;  // it only transposes 16 bits
  u32 lane_address;

  static DEVICE int index_of(int word) { return word & INDEX_BIT ? 8 : 0; }
  static DEVICE int k_of(int word) { return word & 3 - INDEX_BIT ? EVEN_K_FIRST ? 1 : MMA_K / 2 : 0; }

  DEVICE Fragments(u32 start, int first_index) {
    const int lane = threadIdx.x % 32;
    const int index = USES_LDMATRIX ? index_of(lane / 8) + (Layout::MN_MAJOR ? 0 : lane % 8) : lane / 4;
    const int k = USES_LDMATRIX ? k_of(lane / 8) + (Layout::MN_MAJOR ? lane % 8 : 0) : lane % 4 << EVEN_K_FIRST;
    lane_address = start + Layout::offset_bytes(first_index + index, k);
  }

  // Equals swizzle(lane_address + offset). A move along a row is an XOR, and one by eight rows an addition,
  // so most fragments share one swizzled address and differ from it by constants.
  DEVICE u32 address(int index, int k) const {
    const u32 offset = Layout::offset_bytes(index, k), along_row = offset % Layout::ROW_BYTES;
    const u32 within_eight_rows = offset % (8 * Layout::ROW_BYTES);
    return (Layout::swizzle(lane_address + within_eight_rows - along_row) ^ along_row) + offset - within_eight_rows;
  }

  DEVICE void load(u32 (&fragment)[4], int index, int k) const {
    if constexpr (USES_LDMATRIX) {
      load_matrices<Layout::MN_MAJOR>(fragment, address(index, k));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = *shared_pointer<u32>(address(index + index_of(i), k + k_of(i)));
    }
  }
};

using RowFragments = Fragments<RowTile, 1>;
using ColumnFragments = Fragments<ColumnTile, 2>;

DEVICE void add_sums(Accumulators& sums, const Accumulators& more) {
#pragma unroll
  for (int t = 0; t < ROW_BLOCKS; ++t)
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) sums[t][i] += more[t][i];
}
