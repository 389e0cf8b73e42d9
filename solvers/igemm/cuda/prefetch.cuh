// A block often starts while the kernel before it still runs, and may not load until that has finished.
// Its consumers are idle then, so two of their warps have L2 fetch the first steps' operands.
#pragma once
#include "producers.cuh"

// More steps would hold up the real loads, which queue behind these in TMA.
constexpr int PREFETCHED_A_STEPS = SLABS ? 1 : 2, PREFETCHED_B_STEPS = 2;

template <class Box>
DEVICE void prefetch_steps(const Params& p, const TensorMap* parts, const Tile& tile, int steps) {
  Step step = Step::first(p.schedule, tile);
#pragma unroll 1
  for (int left = min(steps, tile.steps); left > 0; --left, step.advance(p.schedule, tile))
#pragma unroll
    for (int number = 0; number < Box::COUNT; ++number) {
      const Box box = Box::of(p.operands, p.schedule, tile, number);
      if (box.is_needed) box.load(TmaCopier<TO_L2>{parts}, 0, p.operands, step);
    }
}

// Only for operands that have a tensor map, and whose producer has to wait. `warp` counts the consumers' warps.
DEVICE void prefetch_operands(const Params& p, const Tile& tile, int warp) {
  if (warp == 0 && !A_IN_WORDS && !TRANSPOSED_PIXELS && !p.a_is_ready && elect_one())
    prefetch_steps<ABox>(p, &p.a, tile, PREFETCHED_A_STEPS);
  if (warp == 1 && B_WARPS && !p.b_is_ready && elect_one()) prefetch_steps<BBox>(p, p.b, tile, PREFETCHED_B_STEPS);
  __syncwarp();
}
