// How one step's operands lie in shared memory. Both main loops use the layout that TMA writes.
//
// The GEMM multiplies an image (x, or dy in backward-data) by a matrix (w, or dy in backward-weights).
// The image gives the product's rows, or with SWAPPED its columns.
#pragma once
#include "element.cuh"

constexpr int DEPTH = DEPTH_BYTES / sizeof(Element);
constexpr int PRODUCT_DEPTH = 32 / sizeof(Element);  // of one tensor-core instruction
constexpr int GROUP_ROWS = 64 * ROW_TILES, TILE_M = GROUPS * GROUP_ROWS;
// WIDTH_TAPS neighbouring taps share one load of the image, each reading it TAP_ROWS further down.
// They are more depth when gathering, and more columns when reducing over pixels.
constexpr int STEP_TAPS = REDUCE ? 1 : WIDTH_TAPS;
constexpr int PARTS = EXACT_FP32 ? 2 : 1;  // the matrix comes as a high and a low TF32 part

using Sums = Sum[ROW_TILES][TILE_N / 2];

// Without a SLAB, a row holds one index's depth. With one, a row holds SLAB indices at one depth.
template <int EXTENT_, int SLAB_, int HALO_ROWS, int TILE_DEPTH = DEPTH>
struct TileLayout {
  static constexpr int EXTENT = EXTENT_, SLAB = SLAB_;
  static constexpr int ROW_BYTES = (SLAB ? SLAB : TILE_DEPTH) * sizeof(Element);
  static constexpr int BOX_ROWS = (SLAB ? TILE_DEPTH : EXTENT) + HALO_ROWS;
  static constexpr int BOX_BYTES = BOX_ROWS * ROW_BYTES;
  static constexpr int BOXES = SLAB && !HALO_ROWS ? EXTENT / (SLAB ? SLAB : 1) : 1;
  static constexpr int SLAB_STRIDE_BYTES = HALO_ROWS ? TAP_ROWS * ROW_BYTES : BOX_BYTES;
  static constexpr int BYTES = (BOXES * BOX_BYTES + 1023) / 1024 * 1024;
  static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128, "a row is one swizzle wide");

  static DEVICE u32 offset_bytes(u32 index, u32 depth) {
    if constexpr (SLAB > 0)
      return index / SLAB * SLAB_STRIDE_BYTES + depth * ROW_BYTES + index % SLAB * u32(sizeof(Element));
    else return index * ROW_BYTES + depth * u32(sizeof(Element));
  }

  static DEVICE u32 swizzle(u32 address) { return address ^ (address >> 3 & ROW_BYTES - 16); }
};

using ImageTile = TileLayout<SWAPPED ? TILE_N : TILE_M, IMAGE_SLAB, (WIDTH_TAPS - 1) * TAP_ROWS>;
// With SLICES the matrix is block-diagonal, and its tile only holds the blocks, one below the other.
using MatrixTile = TileLayout<(SWAPPED ? TILE_M : TILE_N) / (MATRIX_SLAB ? SLICES : 1), MATRIX_SLAB, 0,
                              DEPTH / (MATRIX_SLAB ? 1 : SLICES)>;
using RowTile = Either<SWAPPED, MatrixTile, ImageTile>;
using ColumnTile = Either<SWAPPED, ImageTile, MatrixTile>;
constexpr int TILES_BYTES = ImageTile::BYTES + STEP_TAPS * PARTS * MatrixTile::BYTES;
static_assert(STAGE_BYTES >= TILES_BYTES, "as the host plans");
static_assert(!SWAPPED || sizeof(Element) != 4, "fp32 images are split in registers, so they give the rows");

// Where in a stage a tap's operands start.
DEVICE u32 image_start(int tap) { return tap * TAP_ROWS * ImageTile::ROW_BYTES; }
DEVICE u32 matrix_start(int tap, int part) { return ImageTile::BYTES + (tap * PARTS + part) * MatrixTile::BYTES; }
DEVICE u32 rows_start(int tap) { return SWAPPED ? matrix_start(tap, 0) : image_start(tap); }
DEVICE u32 columns_start(int tap, int part) { return SWAPPED ? image_start(tap) : matrix_start(tap, part); }

template <class T>
DEVICE T* shared_pointer(u32 address) {
  return reinterpret_cast<T*>(shared_memory() + (address - shared_address(shared_memory())));
}

// A warp's fragments of 16 indices by 32 bytes of depth. Of a fragment's four words, those with
// INDEX_BIT set hold the upper eight indices, and those with the other bit the upper half of the depth.
template <class Layout, int INDEX_BIT>
struct Fragments {
  static_assert(!Layout::SLAB || sizeof(Element) > 1, "int8 tiles hold their depth in rows");
  static constexpr bool LOADS_MATRICES = !Layout::SLAB || sizeof(Element) == 2;
  u32 lane_address;

  static DEVICE int index_of(int word) { return word & INDEX_BIT ? 8 : 0; }
  static DEVICE int depth_of(int word) { return word & 3 - INDEX_BIT ? PRODUCT_DEPTH / 2 : 0; }

  DEVICE Fragments(u32 start, int first_index) {
    const int lane = threadIdx.x % 32;
    const int index = LOADS_MATRICES ? index_of(lane / 8) + (Layout::SLAB ? 0 : lane % 8) : lane / 4;
    const int depth = LOADS_MATRICES ? depth_of(lane / 8) + (Layout::SLAB ? lane % 8 : 0) : lane % 4;
    lane_address = start + Layout::offset_bytes(first_index + index, depth);
  }

  // Whole groups of eight rows and moves along a row leave the swizzle alone, so few are worked out.
  DEVICE u32 address(int index, int depth) const {
    const u32 offset = Layout::offset_bytes(index, depth), along_row = offset % Layout::ROW_BYTES;
    const u32 within_group = offset % (8 * Layout::ROW_BYTES);
    return (Layout::swizzle(lane_address + within_group - along_row) ^ along_row) + offset - within_group;
  }

  DEVICE void load(u32 (&fragment)[4], int index, int depth) const {
    if constexpr (!LOADS_MATRICES) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = *shared_pointer<u32>(address(index + index_of(i), depth + depth_of(i)));
    } else {
      load_matrices<(Layout::SLAB > 0)>(fragment, address(index, depth));
    }
  }
};

using RowFragments = Fragments<RowTile, 1>;
using ColumnFragments = Fragments<ColumnTile, 2>;

DEVICE void add_sums(Sums& sums, const Sums& more) {
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t)
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) sums[t][i] += more[t][i];
}
