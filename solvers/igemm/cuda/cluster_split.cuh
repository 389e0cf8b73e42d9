// Split-K without a second kernel. A cluster's blocks each sum a part of one tile's K. Warp w of every block
// then sends its accumulators to the inbox of block w % blocks, whose warp w adds them and stores those rows.
#pragma once
#include "pipeline.cuh"

using SumVector = Vector<Sum, 4>;
constexpr int TILE_WARPS = 4 * TILE_WARPGROUPS, SUM_VECTORS = ROW_BLOCKS * TILE_N / 8;  // of a thread
constexpr int WARP_SUMS_BYTES = SUM_VECTORS * 32 * sizeof(SumVector);

// A bit for each warp whose rows this block stores.
DEVICE u32 own_warps(const Schedule& schedule, const Tile& tile) {
  u32 warps = 0;
#pragma unroll
  for (int warp = 0; warp < TILE_WARPS; ++warp) {
    int turn = warp;
    warps |= u32(take_digit(turn, schedule.cluster_splits) == tile.cluster_rank) << warp;
  }
  return warps;
}

DEVICE void init_inbox(const Params& p, const Pipeline& pipeline, const Tile& tile) {
  init_barrier(pipeline.inbox_barrier(), 1);
  const int parts = __popc(own_warps(p.schedule, tile)) * p.schedule.cluster_splits.value;
  arrive_expecting(pipeline.inbox_barrier(), parts * WARP_SUMS_BYTES);
}

// An inbox at the start of shared memory lies over the stages, which every block must first have finished
// with. All threads call this.
DEVICE void await_free_inboxes(const Params& p) {
  if (!p.inbox_start_bytes) sync_cluster_and_memory();
}

// An owner sends to itself too, so that every row is added in the same order.
DEVICE void add_across_cluster(const Params& p, const Pipeline& pipeline, const Tile& tile, int warp, Accumulators& sums) {
  const int blocks = p.schedule.cluster_splits.value;
  int turn = warp;
  const int owner = take_digit(turn, p.schedule.cluster_splits);
  const u32 inbox = pipeline.start + p.inbox_start_bytes + turn * blocks * WARP_SUMS_BYTES + threadIdx.x % 32 * 16;
  const auto own = [&](int vector, int i) -> Sum& { return sums[vector / (TILE_N / 8)][vector % (TILE_N / 8) * 4 + i]; };
  const u32 to = in_block(inbox + tile.cluster_rank * WARP_SUMS_BYTES, owner);
  const u32 barrier = in_block(pipeline.inbox_barrier(), owner);
  await_free_inboxes(p);
#pragma unroll
  for (int vector = 0; vector < SUM_VECTORS; ++vector)
    send(to + vector * 32 * 16, SumVector{own(vector, 0), own(vector, 1), own(vector, 2), own(vector, 3)}, barrier);
  // Every warp waits, which keeps the block alive for as long as anything is on its way to it.
  await_barrier_of_cluster(pipeline.inbox_barrier(), 0);
  if (owner != tile.cluster_rank) return;
#pragma unroll
  for (int i = 0; i < 4 * SUM_VECTORS; ++i) own(i / 4, i % 4) = 0;
#pragma unroll(SUM_VECTORS <= 4 ? 4 : 1)
  for (int block = 0; block < blocks; ++block)
#pragma unroll
    for (int vector = 0; vector < SUM_VECTORS; ++vector) {
      const SumVector part = *shared_pointer<SumVector>(inbox + block * WARP_SUMS_BYTES + vector * 32 * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) own(vector, i) += part.values[i];
    }
}
