// Which part of the GEMM a tile is, and the steps of its reduction. Axes are depth, height and width.
#pragma once
#include "divisor.cuh"
#include "tiles.cuh"

// The positions along one axis that share their filter taps. Only backward-data has several.
struct Phase {
  int first_tap, taps, first_offset;
  int shortfall;  // 1 where it has one position fewer than the first phase
  i64 result_offset;
};

struct PhaseAxis {
  int first_phase, tap_step, offset_step;
  Divisor phases;
};

// The two blocks of a cluster take neighbouring tiles, and load the operand that they share once.
enum Sharing { SHARE_NOTHING, SHARE_IMAGE, SHARE_MATRIX };

// A tile's number has these digits, fastest first. Image tiles come in runs, so that every phase
// finds a run's pixels in L2.
struct Schedule {
  int tiles, sharing;
  Divisor matrix_tiles, bundles, run_tiles;
  PhaseAxis axes[3];
  Divisor runs, splits;
  int depth_blocks;
  i64 bundle_stride, split_stride;
};

struct Phases {
  Phase entries[72];
};

struct Tile {
  int image, matrix, bundle;  // its first index along either operand, within a bundle of groups
  int first_step, steps;
  int first_tap, taps[3], first_offset[3], shortfall[3];
  i64 result_offset;
};

DEVICE Tile find_tile(const Schedule& schedule, const Phases& phases, int number) {
  Tile tile = {};
  const int rank = number % 2;
  if (schedule.sharing) number /= 2;
  int matrix = take_digit(number, schedule.matrix_tiles);
  tile.bundle = take_digit(number, schedule.bundles);
  int image = take_digit(number, schedule.run_tiles);
  int steps = schedule.depth_blocks;
  if constexpr (!REDUCE) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const PhaseAxis& along = schedule.axes[axis];
      const Phase& phase = phases.entries[along.first_phase + take_digit(number, along.phases)];
      tile.first_tap += phase.first_tap;
      tile.taps[axis] = phase.taps;
      tile.first_offset[axis] = phase.first_offset;
      tile.shortfall[axis] = phase.shortfall;
      tile.result_offset += phase.result_offset;
      steps *= phase.taps;
    }
    image += take_digit(number, schedule.runs) * schedule.run_tiles.value;
  }
  tile.matrix = (schedule.sharing == SHARE_IMAGE ? 2 * matrix + rank : matrix) * MatrixTile::EXTENT;
  tile.image = (schedule.sharing == SHARE_MATRIX ? 2 * image + rank : image) * ImageTile::EXTENT;
  const int split = number, longer_splits = take_digit(steps, schedule.splits);
  tile.first_step = split * steps + min(split, longer_splits);
  tile.steps = steps + (split < longer_splits);
  tile.result_offset += tile.bundle * schedule.bundle_stride + split * schedule.split_stride;
  return tile;
}

// A block of channels at one tap, or when reducing over pixels, a block of those.
struct Step {
  int depth;
  int taps[3];  // counted within the phase
  int tap, offset[3];

  static DEVICE Step first(const Schedule& schedule, const Tile& tile) {
    Step step = {REDUCE ? tile.first_step * DEPTH : 0};
    if (!REDUCE && tile.first_step && tile.steps) {
      const u32 tap = u32(tile.first_step) / schedule.depth_blocks, line = tap / tile.taps[2];
      step.depth = (tile.first_step - tap * schedule.depth_blocks) * DEPTH;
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
      offset[axis] = tile.first_offset[axis] + taps[axis] * schedule.axes[axis].offset_step;
    }
  }

  DEVICE void advance(const Schedule& schedule, const Tile& tile) {
    depth += DEPTH;
    if (REDUCE || depth < schedule.depth_blocks * DEPTH) return;
    depth = 0;
    if (++taps[2] == tile.taps[2]) {
      taps[2] = 0;
      if (++taps[1] == tile.taps[1]) {
        taps[1] = 0;
        ++taps[0];
      }
    }
    locate_tap(schedule, tile);
  }
};
