// What the Hopper kernel's producers and consumers share: its parameters, and the pipeline of stages.
#pragma once
#include "gathered_b.cuh"
#include "loads.cuh"
#include "ptx/hopper.cuh"
#include "slabs.cuh"
#include "tile_epilogue.cuh"
#include "windows.cuh"
#include "words.cuh"

struct Params {
  TensorMap a, b[2];
  int stages;
  int a_is_ready, b_is_ready;  // read in place, after a packing pass that has already waited for its writer
  int inbox_start_bytes;       // CLUSTER_SPLIT: in shared memory
  int b_loading_tiles;         // a tile with this number or a later one finds its B still in the stages
  GatheredB gathered_b;
  Slabs slabs;
  Planes a_planes, b_planes;
  Windows windows;
  Schedule schedule;
  Operands operands;
  Output output;
  Phases phases;
};

// The mbarriers follow the stages: two that order the turns of PINGPONG or ALTERNATES, then three for each stage.
constexpr int MAX_STAGES = 16, BARRIER_BYTES = 8 * (2 + 3 * MAX_STAGES);

constexpr bool USES_STAGES = !(SLABS && GATHERS_B);

struct Pipeline : Ring {
  DEVICE u32 tiles() const { return start + stage * STAGE_BYTES; }
  DEVICE u32 turn_barrier(int side) const { return start + stages * STAGE_BYTES + 8 * side; }
  DEVICE u32 full() const { return turn_barrier(2) + 3 * 8 * stage; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 landed() const { return full() + 16; }  // the copies in words have arrived, and await their fence
  // CLUSTER_SPLIT takes the last `landed`, as words never have that many stages.
  DEVICE u32 inbox_barrier() const { return turn_barrier(0) + BARRIER_BYTES - 8; }
};

// Moves on to this block's next tile, if it has one.
DEVICE bool next_tile(const Params& p, int& number, Tile& tile) {
  number += gridDim.x;
  if (CLUSTER_SPLIT || number >= p.schedule.tiles) return false;
  tile = find_tile(p.schedule, p.phases, number);
  return true;
}
