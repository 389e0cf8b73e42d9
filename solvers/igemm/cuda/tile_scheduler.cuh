// Which part of the GEMM a tile is, and its steps along K. Spatial axes are depth, height and width.
#pragma once
#include "divisor.cuh"
#include "tiles.cuh"

// The positions along one axis that share their filter taps. Only backward-data has several.
struct Phase {
  int first_tap, taps, first_offset;  // that of the first tap, within the window
  int shortfall;  // 1 where it has one position fewer than the first phase
  i64 result_offset;
};

struct PhaseAxis {
  int first_phase;         // in the table of all axes' phases
  int tap_step, dilation;  // from one of a phase's taps to the next: in w, and in A
  Divisor phases;
};

// The two blocks of a cluster take neighbouring tiles, and load the operand that they share once.
enum Multicast { MULTICAST_NONE, MULTICAST_A, MULTICAST_B };

// A tile's number has the Divisors below as its digits, fastest first, and then its split of K. A's tiles come
// in bands that fit in L2, and all phases of one band run before the next.
struct Schedule {
  int tiles, multicast, has_one_phase;
  Divisor cluster_splits, b_tiles, gemm_count, band_tiles;
  PhaseAxis axes[3];
  Divisor bands, splits;  // in all: those in the workspace, times those in a cluster
  int k_blocks;  // the steps for each tap
  i64 gemm_stride, split_stride;
};

struct Phases {
  Phase entries[72];  // MAX_PHASES on the host
};

struct Tile {
  int a_start, b_start, gemm;  // its first index along either operand, within one GEMM of a grouped layer
  int number, first_step, steps, cluster_rank;
  int first_tap, taps[3], first_offset[3], shortfall[3];
  i64 result_offset;
};

// `part` is which of its TILE_PHASES the steps are for.
DEVICE Tile find_tile(const Schedule& schedule, const Phases& phases, int number, int part = 0) {
  Tile tile = {};
  tile.number = number;
  const int rank = number % 2;  // in its cluster
  if (schedule.multicast) number /= 2;
  if (CLUSTER_SPLIT) tile.cluster_rank = take_digit(number, schedule.cluster_splits);
  int b_tile = take_digit(number, schedule.b_tiles);
  tile.gemm = take_digit(number, schedule.gemm_count);
  int a_tile = take_digit(number, schedule.band_tiles);
  int steps = schedule.k_blocks;
  const auto take_phase = [&](int axis, const Phase& phase) {
    tile.first_tap += phase.first_tap;
    tile.taps[axis] = phase.taps;
    tile.first_offset[axis] = phase.first_offset;
    tile.shortfall[axis] = phase.shortfall;
    tile.result_offset += phase.result_offset;
    steps *= phase.taps;
  };
  // Each digit waits for the last, and its entry for the digit. Short tiles feel that, and most layers need none.
  if (!WGRAD && schedule.has_one_phase) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) take_phase(axis, phases.entries[axis]);
  } else if (!WGRAD) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const PhaseAxis& along = schedule.axes[axis];
      take_phase(axis, phases.entries[along.first_phase + take_digit(number, along.phases) + (axis == 2) * part]);
    }
    a_tile += take_digit(number, schedule.bands) * schedule.band_tiles.value;
  }
  tile.b_start = (schedule.multicast == MULTICAST_A ? 2 * b_tile + rank : b_tile) * BTile::EXTENT;
  tile.a_start = (schedule.multicast == MULTICAST_B ? 2 * a_tile + rank : a_tile) * ATile::EXTENT;
  const int split = CLUSTER_SPLIT ? number * schedule.cluster_splits.value + tile.cluster_rank : number;
  const int longer_splits = take_digit(steps, schedule.splits);
  tile.first_step = split * steps + min(split, longer_splits);
  tile.steps = steps + (split < longer_splits);
  tile.result_offset += tile.gemm * schedule.gemm_stride + number * schedule.split_stride;
  return tile;
}

// A block of channels at one tap, or in WGRAD a block of pixels. The channels advance first, or with SLABS the taps.
struct Step {
  int k;  // its first channel or pixel
  int taps[3];  // counted within the phase
  int tap, offset[3];  // in w, and within A's window

  static DEVICE Step first(const Schedule& schedule, const Tile& tile) {
    Step step = {WGRAD ? tile.first_step * TILE_K : 0};
    if (!WGRAD && tile.first_step && tile.steps) {
      const u32 tap = u32(tile.first_step) / schedule.k_blocks, line = tap / tile.taps[2];
      step.k = (tile.first_step - tap * schedule.k_blocks) * TILE_K;
      step.taps[2] = tap - line * tile.taps[2];
      step.taps[0] = line / tile.taps[1];
      step.taps[1] = line - step.taps[0] * tile.taps[1];
    }
    step.locate_tap(schedule, tile);
    return step;
  }

  DEVICE void locate_tap(const Schedule& schedule, const Tile& tile) {
    tap = tile.first_tap;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      tap += taps[axis] * schedule.axes[axis].tap_step;
      offset[axis] = tile.first_offset[axis] + taps[axis] * schedule.axes[axis].dilation;
    }
  }

  DEVICE void advance(const Schedule& schedule, const Tile& tile) {
    if (!SLABS) {
      k += TILE_K;
      if (WGRAD || k < schedule.k_blocks * TILE_K) return;
      k = 0;
    }
    if (++taps[2] == tile.taps[2]) {
      taps[2] = 0;
      if (++taps[1] == tile.taps[1]) {
        taps[1] = 0;
        if (++taps[0] == tile.taps[0] && SLABS) taps[0] = 0, k += TILE_K;
      }
    }
    locate_tap(schedule, tile);
  }
};
