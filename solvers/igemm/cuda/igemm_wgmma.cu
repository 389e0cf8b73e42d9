// The Hopper main loop, persistent and warp-specialised: producer warps fill a pipeline of stages by TMA,
// and consumer warpgroups multiply them by wgmma.
#include "cluster_split.cuh"
#include "prefetch.cuh"
#include "producers.cuh"
#include "promotion.cuh"
#include "tf32.cuh"

constexpr int CONSUMERS = PINGPONG ? 2 : TILE_WARPGROUPS, PRODUCERS = 1 + COPIES_WORDS;
constexpr int WARPGROUPS = CONSUMERS + PRODUCERS, BLOCKS_PER_SM = WARPGROUPS == 2 ? 2 : 1;
// An SM has 512 registers for each lane of a warpgroup. Producers keep what their address arithmetic needs,
// and two consumers share the rest: 56 + 2 * 224 beside one producer, and 2 * (56 + 200) beside two.
// A producer that transposes needs as many as a consumer, so all keep the 168 that they start with.
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = WARPGROUPS == 3 ? 224 : 200;
static_assert(!A_IN_REGISTERS || EXACT_FP32 || STEP_TAPS == 1, "TF32 taps that share a load are K-major");
static_assert(STAGE_BYTES == TILES_BYTES + ODD_PLANES * STAGE_SPILL_BYTES, "as the host plans");
static_assert(FIXED_SHARED_BYTES == BARRIER_BYTES + CONSUMERS * (TABLE_BYTES + STAGING_BYTES), "likewise");

// Keeps the compiler from moving a use of the sums across an asynchronous wgmma or its wait.
DEVICE void pin_all(Accumulators& sums) {
#pragma unroll
  for (int t = 0; t < ROW_BLOCKS; ++t)
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) pin(sums[t][i]);
}

// Starts a step's MMAs, and leaves them running. Each diagonal block has its own columns of the tile.
// `a` and `b` are the stage, unless SLABS or GATHERS_B keep that operand elsewhere.
template <class T>
DEVICE void multiply_shared(Accumulators& sums, u32 a, u32 b, int first_row) {
  const u64 rows = descriptor<RowTile>((SWAPPED ? b : a) + RowTile::offset_bytes(first_row, 0));
  const u64 columns = descriptor<ColumnTile>(SWAPPED ? a : b);
  begin_products();
#pragma unroll
  for (int tap = 0; tap < STEP_TAPS; ++tap)
#pragma unroll
    for (int k = 0; k < TILE_K; k += MMA_K) {
      const int column = k / (TILE_K / DIAGONAL_BLOCKS) * WGMMA_COLUMNS;
      const u32 block_bytes = B_ATOM_WIDTH ? ColumnTile::offset_bytes(0, k)
                                           : ColumnTile::offset_bytes(column, k % (TILE_K / DIAGONAL_BLOCKS));
#pragma unroll
      for (int t = 0; t < ROW_BLOCKS; ++t)
        wgmma<T>(&sums[t][column / 2], moved(rows, rows_start(tap) + RowTile::offset_bytes(64 * t, k)),
                 moved(columns, columns_start(tap, 0) + block_bytes));
    }
  commit_products();
}

// TF32 rows that wgmma cannot read as they lie. Each MMA's K is a group of its own, whose fragments are loaded while
// the groups before it run. When this returns, the last step's have all ended.
template <class Total>
DEVICE void multiply_tf32(Total& sums, u32 a, u32 b, int first_row) {
  constexpr int GROUPS = TILE_K / MMA_K;
  const u64 columns = descriptor<ColumnTile>(b);
  const Fragments<RowTile, 1, B_WORDS_TRANSPOSE> rows(a, first_row + threadIdx.x % 128 / 32 * 16);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    await_products<GROUPS - 1>();  // which frees the registers that this group had in the last step
    u32 fragments[ROW_BLOCKS][4];
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t) {
      rows.load(fragments[t], 64 * t, group * MMA_K);
#pragma unroll
      for (u32& word : fragments[t]) {
        if (A_IN_WORDS) word = rounded_for_mma(word);
        pin(word);
      }
    }
    begin_products();
#pragma unroll
    for (int t = 0; t < ROW_BLOCKS; ++t)
      wgmma_from_registers<float>(sums[t], fragments[t], moved(columns, columns_start(0, 0) + 32 * group));
    commit_products();
  }
  __syncwarp();  // the arrival that frees this stage only orders its own lane's reads
}

// Tensor cores truncate as they add, so exact fp32 sums each tap afresh, as low * high + high * low + high * high,
// and then adds that to the total.
template <class Total>
DEVICE void multiply_exactly(Total& sums, u32 a, u32 b, int first_row) {
  constexpr int PRODUCTS = TILE_K / MMA_K;
  const u64 columns = descriptor<ColumnTile>(b);
  const int warp_row = first_row + threadIdx.x % 128 / 32 * 16;
#pragma unroll 1
  for (int tap = 0; tap < STEP_TAPS; ++tap) {
    const RowFragments rows(a + rows_start(tap), warp_row);
    u32 high[ROW_BLOCKS][PRODUCTS][4], low[ROW_BLOCKS][PRODUCTS][4];
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * PRODUCTS; ++i) {
      const int t = i / PRODUCTS, product = i % PRODUCTS;
      rows.load(high[t][product], 64 * t, product * MMA_K);
      split_fragment<true>(high[t][product], low[t][product]);
#pragma unroll
      for (int word = 0; word < 4; ++word) pin(high[t][product][word]), pin(low[t][product][word]);
    }
    Total fresh;
    begin_products();
#pragma unroll
    for (int term = 0; term < 3; ++term)
#pragma unroll
      for (int i = 0; i < ROW_BLOCKS * PRODUCTS; ++i) {
        const int t = i % ROW_BLOCKS, product = i / ROW_BLOCKS;
        wgmma_from_registers<float>(fresh[t], term == 0 ? low[t][product] : high[t][product],
                                    moved(columns, columns_start(tap, term == 1) + 32 * product), term || product);
      }
    commit_products();
    await_products<0>();
    pin_all(fresh);
    add_sums(sums, fresh);
  }
}

// A tile's main loop. `hand_over` is called once its last MMAs have started. promotion.cuh has fp8's.
template <class T, class Total, class Release, class HandOver>
DEVICE void multiply(const Params& p, Total& sums, Pipeline& pipeline, SlabRing& slabs, const Tile& tile,
                     int first_row, Release release, HandOver hand_over) {
  Step step = Step::first(p.schedule, tile);  // only GATHERS_B follows it
  u32 running = 0, running_slab = 0;  // the `empty` barriers of what MMAs may still be reading
#pragma unroll 1
  for (int left = tile.steps; left > 0; --left, pipeline.advance()) {
    const u32 b = GATHERS_B ? gathered_tile(p.gathered_b, step.tap, step.k) : pipeline.tiles();
    if (USES_STAGES) await_barrier(pipeline.full(), pipeline.parity);
    const u32 a = SLABS ? slabs.await_step() : pipeline.tiles();
    if constexpr (EXACT_FP32) {
      multiply_exactly(sums, a, b, first_row);
      __syncwarp();  // an arrival only orders its own lane's reads
      release(pipeline.empty());
      if (SLABS) slabs.release(slabs.end_step());
    } else {
      if constexpr (A_IN_REGISTERS) multiply_tf32(sums, a, b, first_row);
      else multiply_shared<T>(sums, a, b, first_row);
      if (GATHERS_B) step.advance(p.schedule, tile);
      if (!A_IN_REGISTERS) await_products<1>();
      if (running) release(running);
      if (USES_STAGES) running = pipeline.empty();
      if (SLABS) slabs.release(running_slab), running_slab = slabs.end_step();
    }
  }
  hand_over();
  await_products<0>();
  pin_all(sums);
  if (running) release(running);
  if (SLABS) slabs.release(running_slab);
}

// Gives a stage back. In a cluster, every warp tells both blocks, since either may load into it.
DEVICE void release(u32 empty, bool clustered) {
  const int lane = threadIdx.x % 32;
  if (LANES_RELEASE) {
    arrive(empty);
    if (clustered && lane == 0) arrive_in_block(empty, blockIdx.x % 2 ^ 1);
  } else if (clustered) {
    if (lane < 2) arrive_in_block(empty, lane);
  } else if (lane == 0) {
    arrive(empty);
  }
}

// With PINGPONG, `side` is which of the two consumers this is, and `turn` counts the block's tiles.
template <class T>
DEVICE void consume(const Params& p, Pipeline pipeline, Tile tile, int consumer) {
  const int side = consumer / TILE_WARPGROUPS, first_row = consumer % TILE_WARPGROUPS * WARPGROUP_ROWS;
  char* const scratch =
      shared_memory() + p.stages * STAGE_BYTES + BARRIER_BYTES + consumer * (TABLE_BYTES + STAGING_BYTES);
  TileEpilogue epilogue = {p.output, reinterpret_cast<i64*>(scratch), scratch + TABLE_BYTES, 1 + consumer, first_row};
  SlabRing slabs = SlabRing::of(p.slabs);
  int number = blockIdx.x, turn = 0;
  u32 piece_parity = consumer == 0;  // the first warpgroup's first turn passes at once
  do {
    const Tile odd_phase = TILE_PHASES > 1 ? find_tile(p.schedule, p.phases, number, 1) : Tile{};
    if (PINGPONG && turn % 2 != side) {
      pipeline.skip(tile.steps + odd_phase.steps);
      if (SLABS) slabs.skip_steps(tile.steps);
    } else {
      const auto terms = epilogue.request_terms(tile);
      epilogue.prepare(tile, CLUSTER_SPLIT ? own_warps(p.schedule, tile) >> 4 * consumer : 0xf);
      epilogue.keep_terms(terms);
      Accumulators sums = {};
      pin_all(sums);
      // Waits for the other side's main loop. Turn 0 asks for the parity that a new barrier passes at once.
      if (PINGPONG) await_barrier(pipeline.turn_barrier(side), (turn + 3) / 2 % 2);
      const auto give_back = [&](u32 empty) { release(empty, p.schedule.multicast); };
      const auto hand_over = [&] {
        if (PINGPONG && elect_one()) arrive(pipeline.turn_barrier(1 - side));
      };
      if constexpr (TILE_PHASES > 1) {
        multiply<T>(p, sums, pipeline, slabs, tile, first_row, give_back, [] {});
        epilogue.keep_even_phase(sums);
        pin_all(sums);
        multiply<T>(p, sums, pipeline, slabs, odd_phase, first_row, give_back, hand_over);
      } else if constexpr (!is_same<T, Float8>) {
        multiply<T>(p, sums, pipeline, slabs, tile, first_row, give_back, hand_over);
      } else if constexpr (TWO_PARTIAL_SUMS) {
        multiply_ahead(sums, pipeline, tile.steps, first_row, give_back, hand_over);
      } else {
        multiply_in_turns(sums, pipeline, tile.steps, first_row, piece_parity, give_back);
        hand_over();
      }
      if constexpr (CLUSTER_SPLIT) add_across_cluster(p, pipeline, tile, 4 * consumer + threadIdx.x % 128 / 32, sums);
      epilogue.store(sums);
    }
    ++turn;
  } while (next_tile(p, number, tile));
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS, BLOCKS_PER_SM)
igemm_wgmma(const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), multicast = p.schedule.multicast;
  const Pipeline pipeline = {{shared_address(shared_memory()), u32(p.stages)}};
  if (warp < 2 && elect_one()) {  // two warps share the barriers out, as small layers feel every microsecond
#pragma unroll 1
    for (Pipeline at = pipeline; USES_STAGES && at.stage < at.stages; ++at.stage) {
      // The counts are of arrivals: a warpgroup has 4 warps, and 128 threads that copy words.
      if (warp) init_barrier(at.full(), FULL_ARRIVALS);
      else init_barrier(at.empty(), 4 * TILE_WARPGROUPS * ((LANES_RELEASE ? 32 : 1) + (multicast ? 1 : 0)));
      if (COPIES_WORDS && warp) init_barrier(at.landed(), 128);
    }
    if (PINGPONG || ALTERNATES) init_barrier(pipeline.turn_barrier(warp), 4);
    publish_barriers();
  }
  if (warp == 2 && elect_one()) {
    if (A_WARPS || SLABS && !TRANSPOSED_PIXELS) prefetch_tensor_map(&p.a);
    for (int part = 0; part < B_PARTS && B_WARPS; ++part) prefetch_tensor_map(p.b + part);
  }
  const Tile tile = find_tile(p.schedule, p.phases, blockIdx.x);
  if (CLUSTER_SPLIT && warp == 3 && elect_one()) init_inbox(p, pipeline, tile), publish_barriers();
  if (SLABS && warp == 3 && elect_one()) SlabRing::of(p.slabs).init_barriers(), publish_barriers();
  __syncthreads();
  if (CLUSTER_SPLIT || multicast) sync_cluster();

  if (warp < 4 * PRODUCERS) {
    if (!TRANSPOSED_PIXELS) shrink_registers<PRODUCER_REGISTERS>();
    produce(p, pipeline, tile, warp);
    if (CLUSTER_SPLIT) await_free_inboxes(p);
    if (multicast) sync_cluster();
  } else {
    if (!TRANSPOSED_PIXELS) grow_registers<CONSUMER_REGISTERS>();
    prefetch_operands(p, tile, warp - 4 * PRODUCERS);
    if constexpr (GATHERS_B)
      gather_b<128 * CONSUMERS>(p.gathered_b, tile, threadIdx.x - 128 * PRODUCERS, 1 + CONSUMERS,
                                [&] { await_operand(p.b_is_ready); });
    await_predecessor();
    consume<Element>(p, pipeline, tile, warp / 4 - PRODUCERS);
    // A block must outlive its neighbour's last arrival at its barriers.
    if (multicast) sync_cluster();
  }
}
