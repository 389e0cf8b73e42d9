// What the Hopper kernel's producers and consumers share: its parameters, and the ring of stages.
#pragma once
#include "loads.cuh"
#include "ptx/hopper.cuh"
#include "stores.cuh"
#include "words.cuh"

struct Params {
  TensorMap image, matrix[2];
  int stages;
  int image_is_ready, matrix_is_ready;  // in place, behind a packing pass that has waited for them
  Planes image_planes, matrix_planes;
  Schedule schedule;
  Operands operands;
  Target target;
  Phases phases;
};

// A place in the ring. The barriers follow the stages, the teams' two first.
struct Ring {
  u32 start, stages, stage = 0, parity = 0;

  DEVICE u32 tiles() const { return start + stage * STAGE_BYTES; }
  DEVICE u32 team_turn(int team) const { return start + stages * STAGE_BYTES + 8 * team; }
  DEVICE u32 filled() const { return team_turn(2) + 24 * stage; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE u32 landed() const { return filled() + 16; }  // of the copies in words

  DEVICE void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / stages % 2;
    stage = (stage + steps) % stages;
  }
};

// Moves on to this block's next tile, if it has one.
DEVICE bool next_tile(const Params& p, int& number, Tile& tile) {
  number += gridDim.x;
  if (number >= p.schedule.tiles) return false;
  tile = find_tile(p.schedule, p.phases, number);
  return true;
}
