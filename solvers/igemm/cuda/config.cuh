// Every compile-time choice of the implicit GEMM. The host gives each as a macro CFG_NAME.
// Four more are common to all solvers: DTYPE and an 8-bit layer's OUT_DTYPE (element.cuh), and EPILOGUE_SCALES and
// EPILOGUE_ACTIVATION (epilogue.cuh). docs/implicit-gemm.md follows one layer through all of this.
//
//   direction     A    B    K runs over        result
//   fwd           x    w    taps and channels  y
//   bwd-data      dy   w    taps and channels  dx
//   bwd-weights   x    dy   pixels             dw
#pragma once
#include "element.cuh"

#ifdef CFG_TILE_M  // Both main loops.
constexpr bool WGRAD = CFG_WGRAD;            // backward-weights. The other two directions are the same code
constexpr bool EXACT_FP32 = CFG_EXACT_FP32;  // 3xTF32: each operand is split into a high and a low TF32 part
// A passes through registers on its way to the tensor cores: in fp32 where it has to be split, rounded or transposed.
// Hopper's TMA rounds to TF32 as it copies, so wgmma reads a K-major A from shared memory, as in 16 bits.
constexpr bool A_IN_REGISTERS = CFG_A_IN_REGISTERS;
// A tile's rows and columns, as the tensor cores see them. A gives the rows, or with SWAPPED the columns.
// Rows come in blocks of 64 and columns of 16, so swapping suits a layer with few pixels.
constexpr int TILE_M = CFG_TILE_M, TILE_N = CFG_TILE_N;
constexpr bool SWAPPED = CFG_SWAPPED;
constexpr int TILE_K_BYTES = CFG_TILE_K_BYTES;        // how much of K one step of the main loop takes
constexpr int TILE_WARPGROUPS = CFG_TILE_WARPGROUPS;  // that divide a tile's rows among them
// The portable loop can put two such tiles side by side in a block. They share the operand that gives the rows.
constexpr int BLOCK_TILES = CFG_BLOCK_TILES;
// 0 for an operand that is K-major in shared memory. Otherwise it is MN-major, and each row of a swizzle
// atom holds so many of its indices at one k.
constexpr int A_ATOM_WIDTH = CFG_A_ATOM_WIDTH, B_ATOM_WIDTH = CFG_B_ATOM_WIDTH;
// So many taps along the filter's width share one load of A, which has a halo of more pixels for them.
// Each tap reads it TAP_DILATION pixels further on. They are 1 and 0 where every tap has a load of its own.
// In WGRAD the taps are not summed, so they lie side by side as the tile's columns, which needs SWAPPED.
constexpr int SHARED_TAPS = CFG_SHARED_TAPS, TAP_DILATION = CFG_TAP_DILATION;
// Merged groups make B's tile block-diagonal. Above 1, it has so many blocks, and the zeros between them are neither
// loaded nor multiplied. A block is one group, or as many as fill an MMA's 16 along K. Only wgmma does this.
constexpr int DIAGONAL_BLOCKS = CFG_DIAGONAL_BLOCKS;
constexpr bool SLABS = CFG_SLABS;  // Hopper: A is not in the stages, but in slabs that serve several steps (slabs.cuh)
// Hopper: above 0, nor is B, which stays in shared memory whole. So many taps are gathered at once (gathered_b.cuh).
constexpr int GATHERED_TAPS = CFG_GATHERED_TAPS;
constexpr bool GATHERS_B = GATHERED_TAPS > 0;
constexpr bool CLUSTER_SPLIT = CFG_CLUSTER_SPLIT;  // Hopper: a cluster's blocks share K (cluster_split.cuh)
// 2 where a tile takes both phases along the width, one after the other, and stores their pixels together.
constexpr int TILE_PHASES = CFG_TILE_PHASES;

// Their epilogue.
// Unrounded sums go to the workspace, for a second kernel to finish: with split-K, with a dw that has to be
// rearranged, and with interleaved phases that have an epilogue.
constexpr bool STORES_SUMS = CFG_STORES_SUMS;
// With EPILOGUE_SCALES (epilogue.cuh) each channel has a scale and a shift, its `terms`. The shift includes the
// bias, so BIAS is then false.
constexpr bool BIAS = CFG_BIAS, RESIDUAL = CFG_RESIDUAL;  // added here, so never with STORES_SUMS
constexpr int ACTIVATION = CFG_ACTIVATION;                // an `Activation`. EPILOGUE_ACTIVATION overrides it
constexpr bool STORES_DIAGONAL = CFG_STORES_DIAGONAL;  // WGRAD of merged groups drops products across groups
constexpr bool DEPTH_TO_SPACE = CFG_DEPTH_TO_SPACE;    // an index of B is a channel and a pixel in a patch of dx
// Channels first has only one line of a patch together in memory, and then the next position's. So a warp's stores
// take the same few indices of B from many positions.
constexpr bool STORES_ACROSS_LINES = CFG_STORES_ACROSS_LINES;
// Stores run along a column, as a tile's rows are nearest in memory: neighbours, or a stride apart in a phase.
constexpr bool COLUMN_MAJOR = CFG_COLUMN_MAJOR;
// The elements in one store to global memory. 0 where that follows the sizes, and is a run-time argument.
constexpr int STORE_VECTOR = CFG_STORE_VECTOR;

// Shared memory as the host has planned it. Static assertions hold these to the kernels' own layout.
constexpr int STAGE_BYTES = CFG_STAGE_BYTES;  // one step's operands
constexpr int TABLE_BYTES = CFG_TABLE_BYTES, STAGING_BYTES = CFG_STAGING_BYTES;  // one warpgroup's epilogue
// A block's shared memory less its stages and CLUSTER_SPLIT's inbox. igemm_mma.cu reuses the stages for staging, so
// only the excess counts.
constexpr int FIXED_SHARED_BYTES = CFG_FIXED_SHARED_BYTES;
#endif

#ifdef CFG_STAGES  // igemm_mma.cu. On Hopper the first three are run-time arguments.
constexpr int STAGES = CFG_STAGES;            // the steps that shared memory holds
constexpr bool A_IM2COL = CFG_A_IM2COL;       // A is gathered through the filter's window, and is no plain matrix
constexpr int IM2COL_RANK = CFG_IM2COL_RANK;  // the spatial axes that the gather checks: 2 or 3
constexpr bool LOOKAHEAD = CFG_LOOKAHEAD;     // fragments load one MMA's K ahead, and copies go among the MMAs
constexpr bool WIDE_OFFSETS = CFG_WIDE_OFFSETS;  // an operand spans more than 2^32 elements
// Above 0, so many blocks stay on each SM and take all tiles in turn. Otherwise a block takes one.
constexpr int PERSISTENT_BLOCKS = CFG_PERSISTENT_BLOCKS;
#endif

#ifdef CFG_PINGPONG  // igemm_wgmma.cu
constexpr bool PINGPONG = CFG_PINGPONG;  // two warpgroups take tiles in turn: one stores while the other multiplies
// Planes that TMA cannot address are copied by cp.async, in words of 4 or 8 bytes (words.cuh).
constexpr bool A_IN_WORDS = CFG_A_IN_WORDS, B_IN_WORDS = CFG_B_IN_WORDS;
constexpr int WORD_BYTES = CFG_WORD_BYTES;   // of planes' words only, and 4 if there are none
constexpr bool B_WORDS_TRANSPOSE = CFG_B_WORDS_TRANSPOSE;  // B is a TF32 dy that is channels last, and no planes
constexpr bool ODD_PLANES = CFG_ODD_PLANES;  // 16-bit planes of an odd size: every other one is shifted into place
// Above 0, A_IN_WORDS copies x's windows, not planes, in words of this size: 4, 8 or 16 (windows.cuh).
constexpr int WINDOW_WORD_BYTES = CFG_WINDOW_WORD_BYTES;
// Above 0, SLABS are filled from channels-first planes, with so many pixels to a load: 1 or 2. Otherwise by TMA.
constexpr int TRANSPOSED_PIXELS = CFG_TRANSPOSED_PIXELS;
// fp8 adds each wgmma's partial sums to fp32 totals (promotion.cuh). These keep the tensor cores busy meanwhile.
// Where registers hold two sets of partial sums, a warpgroup starts its next wgmma before it adds the last one's.
constexpr bool TWO_PARTIAL_SUMS = CFG_TWO_PARTIAL_SUMS;
// Otherwise a tile's two warpgroups start their wgmmas in turn. PINGPONG differs in taking turns by whole tiles.
constexpr bool ALTERNATES = CFG_ALTERNATES;
// The instruction's text spells these out, so they stay macros (ptx/wgmma.cuh). Its A and B are rows and columns.
#define WGMMA_COLUMNS CFG_WGMMA_COLUMNS           // int: TILE_N / DIAGONAL_BLOCKS, which fp8 may halve to save registers
#define WGMMA_TRANSPOSE_A CFG_ROWS_MN_MAJOR       // bool: the operand that gives the rows is MN-major
#define WGMMA_TRANSPOSE_B CFG_COLUMNS_MN_MAJOR    // bool: so is the one that gives the columns
#endif

#ifdef CFG_LINES  // igemm_lines.cu
constexpr int LINES = CFG_LINES, PIECE_BYTES = CFG_PIECE_BYTES;  // a step takes so much of so many lines of dy
// A warpgroup has 64 rows of x, by TILE_CHANNELS of dy at each of COLUMN_TAPS along the height: all of them, or one.
constexpr int ROW_WARPGROUPS = CFG_ROW_WARPGROUPS, COLUMN_WARPGROUPS = CFG_COLUMN_WARPGROUPS;
constexpr int TILE_CHANNELS = CFG_TILE_CHANNELS, COLUMN_TAPS = CFG_COLUMN_TAPS;
// The filter along the width. Registers need constant indices, so it is compiled in.
constexpr int WIDTH_TAPS = CFG_WIDTH_TAPS, WIDTH_STRIDE = CFG_WIDTH_STRIDE, WIDTH_DILATION = CFG_WIDTH_DILATION;
constexpr int X_WORD_BYTES = CFG_X_WORD_BYTES, DY_WORD_BYTES = CFG_DY_WORD_BYTES;  // that cp.async copies
// A row of x is the X_WORDS that hold a piece's windows, which start X_HEAD elements into the first.
constexpr int X_WORDS = CFG_X_WORDS, X_HEAD = CFG_X_HEAD, X_PITCH_BYTES = CFG_X_PITCH_BYTES;
#define WGMMA_COLUMNS CFG_WGMMA_COLUMNS  // COLUMN_TAPS * TILE_CHANNELS
#define WGMMA_TRANSPOSE_A 0
#define WGMMA_TRANSPOSE_B 0
#endif

#ifdef CFG_STACKS  // igemm_pack.cu, where a job copies one operand into the workspace.
constexpr bool STACKS = CFG_STACKS;  // some job folds a stem, stacking several lines of pixels as channels (stems.py)
constexpr bool ROW_TAPS = CFG_ROW_TAPS;  // some job packs w for DEPTH_TO_SPACE: each row looks up its filter tap
// The elements in the widest load. Each goes to another packed row, of which a thread holds 16 bytes, so this
// sets the registers. 0 if all jobs fold a stem, as those load single elements.
constexpr int MAX_VECTOR = CFG_MAX_VECTOR;
#endif

#ifdef CFG_CONTIGUOUS  // igemm_reduce.cu, where a thread finishes a few neighbours in the result.
constexpr bool CONTIGUOUS = CFG_CONTIGUOUS;                  // they are neighbours in the partial sums too
// Channels-first dw: a block reads some channels of every tap, and puts the taps innermost through shared memory.
constexpr bool TRANSPOSES_TAPS = CFG_TRANSPOSES_TAPS;
constexpr int MAX_UNROLL = CFG_MAX_UNROLL;                 // splits loaded at once: up to 4, or 2 to save registers
constexpr bool CHANNELS_ARE_INNER = CFG_CHANNELS_ARE_INNER;  // channels last with a bias or scale: each has its own
#endif

#ifdef CFG_FROM_SUMS  // igemm_interleave.cu
constexpr bool FROM_SUMS = CFG_FROM_SUMS;  // the main loop's STORES_SUMS: the layer has an epilogue, which runs here
constexpr bool BIAS_ONLY = CFG_BIAS_ONLY;  // that has no residual or activation, whose code would cost registers
#endif
