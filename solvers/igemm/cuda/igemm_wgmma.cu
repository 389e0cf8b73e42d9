// The Hopper main loop. A producer warpgroup fills a ring of stages by TMA. GROUPS consumer warpgroups
// share each tile, or two TEAMS of one take turns, so that one stores while the other multiplies.
#include "producers.cuh"
#include "ptx/wgmma.cuh"
#include "tf32.cuh"

constexpr int CONSUMERS = GROUPS * TEAMS, PRODUCERS = 1 + COPIES_WORDS, WARPGROUPS = CONSUMERS + PRODUCERS;
constexpr int BLOCKS_PER_SM = WARPGROUPS == 2 ? 2 : 1;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = WARPGROUPS == 3 ? 224 : 200;

template <class Layout>
DEVICE u64 descriptor(u32 address) {
  constexpr u64 SWIZZLE = Layout::ROW_BYTES == 128 ? 1 : Layout::ROW_BYTES == 64 ? 2 : 3;
  constexpr u64 SLAB_STRIDE = Layout::SLAB ? Layout::SLAB_STRIDE_BYTES / 16 : 1, EIGHT_ROWS = Layout::ROW_BYTES / 2;
  return (address & 0x3ffff) / 16 | SLAB_STRIDE << 16 | EIGHT_ROWS << 32 | SWIZZLE << 62;
}

// The address field never carries, so only the low word takes part.
DEVICE u64 moved(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }

DEVICE void pin_all(Sums& sums) {
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t)
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) pin(sums[t][i]);
}

// Starts a stage's products, and leaves them running.
template <class T>
DEVICE void multiply_shared(Sums& sums, u32 stage, int first_row) {
  const u64 rows = descriptor<RowTile>(stage + RowTile::offset_bytes(first_row, 0));
  const u64 columns = descriptor<ColumnTile>(stage);
  begin_products();
#pragma unroll
  for (int tap = 0; tap < STEP_TAPS; ++tap)
#pragma unroll
    for (int depth = 0; depth < DEPTH; depth += PRODUCT_DEPTH) {
      const int column = depth / (DEPTH / SLICES) * WGMMA_COLUMNS;
      const u32 block_bytes = MATRIX_SLAB ? ColumnTile::offset_bytes(0, depth)
                                          : ColumnTile::offset_bytes(column, depth % (DEPTH / SLICES));
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t)
        wgmma<T>(&sums[t][column / 2], moved(rows, rows_start(tap) + RowTile::offset_bytes(64 * t, depth)),
                 moved(columns, columns_start(tap, 0) + block_bytes));
    }
  commit_products();
}

// fp32 rows pass through registers to be rounded or split. Tensor cores truncate as they add, so an
// exact product sums each tap afresh, small terms first, and adds that to the total in fp32.
template <class Total>
DEVICE void multiply_fp32(Total& sums, u32 stage, int first_row) {
  constexpr int PRODUCTS = DEPTH / PRODUCT_DEPTH;
  const u64 columns = descriptor<ColumnTile>(stage);
  const int warp_row = first_row + threadIdx.x % 128 / 32 * 16;
#pragma unroll 1
  for (int tap = 0; tap < STEP_TAPS; ++tap) {
    const RowFragments rows(stage + rows_start(tap), warp_row);
    u32 high[ROW_TILES][PRODUCTS][4], low[ROW_TILES][PRODUCTS][4];
#pragma unroll
    for (int i = 0; i < ROW_TILES * PRODUCTS; ++i) {
      const int t = i / PRODUCTS, product = i % PRODUCTS;
      rows.load(high[t][product], 64 * t, product * PRODUCT_DEPTH);
      split_fragment<EXACT_FP32>(high[t][product], low[t][product]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        pin(high[t][product][word]);
        if (EXACT_FP32) pin(low[t][product][word]);
      }
    }
    Total fresh;
    Total& into = EXACT_FP32 ? fresh : sums;
    begin_products();
#pragma unroll
    for (int term = EXACT_FP32 ? 0 : 2; term < 3; ++term)
#pragma unroll
      for (int i = 0; i < ROW_TILES * PRODUCTS; ++i) {
        const int t = i % ROW_TILES, product = i / ROW_TILES;
        wgmma_tf32(into[t], term == 0 ? low[t][product] : high[t][product],
                   moved(columns, columns_start(tap, term == 1) + 32 * product), term || product);
      }
    commit_products();
    await_products<0>();
    pin_all(into);
    if (EXACT_FP32) add_sums(sums, fresh);
  }
}

// Every warp tells each block that loads into this stage.
DEVICE void release(u32 emptied, bool clustered) {
  const int lane = threadIdx.x % 32;
  if (LANES_RELEASE) {
    arrive(emptied);
    if (clustered && lane == 0) arrive_in_block(emptied, blockIdx.x % 2 ^ 1);
  } else if (clustered) {
    if (lane < 2) arrive_in_block(emptied, lane);
  } else if (lane == 0) {
    arrive(emptied);
  }
}

template <class T>
DEVICE void consume(const Params& p, Ring ring, Tile tile, int consumer) {
  const int team = consumer / GROUPS, first_row = consumer % GROUPS * GROUP_ROWS;
  char* const scratch = shared_memory() + p.stages * STAGE_BYTES + BARRIER_BYTES + consumer * (TABLE_BYTES + STAGING_BYTES);
  TileStore store = {p.target, reinterpret_cast<i64*>(scratch), scratch + TABLE_BYTES, 1 + consumer, first_row};
  int number = blockIdx.x, turn = 0;
  do {
    if (TEAMS > 1 && turn % 2 != team) {
      ring.skip(tile.steps);
    } else {
      store.prepare(tile);
      Sum sums[ROW_TILES][TILE_N / 2] = {};
      pin_all(sums);
      if (TEAMS > 1) await_barrier(ring.team_turn(team), (turn + 3) / 2 % 2);
      u32 running = 0;  // the `emptied` barrier of the stage whose products may not be over
#pragma unroll 1
      for (int left = tile.steps; left > 0; --left, ring.advance()) {
        await_barrier(ring.filled(), ring.parity);
        if constexpr (is_same<T, float>) {
          multiply_fp32(reinterpret_cast<T(&)[ROW_TILES][TILE_N / 2]>(sums), ring.tiles(), first_row);
          __syncwarp();  // an arrival only orders its own lane's reads
          release(ring.emptied(), p.schedule.sharing);
        } else {
          multiply_shared<T>(sums, ring.tiles(), first_row);
          await_products<1>();
          if (running) release(running, p.schedule.sharing);
          running = ring.emptied();
        }
      }
      if (TEAMS > 1 && elect_one()) arrive(ring.team_turn(1 - team));
      await_products<0>();
      pin_all(sums);
      if (running) release(running, p.schedule.sharing);
      store.store(sums);
    }
    ++turn;
  } while (next_tile(p, number, tile));
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS, BLOCKS_PER_SM)
igemm_wgmma(const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), sharing = p.schedule.sharing;
  const Ring ring = {shared_address(shared_memory()), u32(p.stages)};
  if (warp < 2 && elect_one()) {
#pragma unroll 1
    for (Ring each = ring; each.stage < each.stages; ++each.stage) {
      if (warp) init_barrier(each.filled(), FILLING_ARRIVALS);
      else init_barrier(each.emptied(), 4 * GROUPS * ((LANES_RELEASE ? 32 : 1) + (sharing ? 1 : 0)));
      if (COPIES_WORDS && warp) init_barrier(each.landed(), 128);
    }
    if (TEAMS > 1) init_barrier(ring.team_turn(warp), 4);
    publish_barriers();
  }
  if (warp == 2 && elect_one()) {
    if (IMAGE_WARPS) prefetch_tensor_map(&p.image);
    for (int part = 0; part < PARTS && MATRIX_WARPS; ++part) prefetch_tensor_map(p.matrix + part);
  }
  const Tile tile = find_tile(p.schedule, p.phases, blockIdx.x);
  __syncthreads();
  if (sharing) sync_cluster();

  if (warp < 4 * PRODUCERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, ring, tile, warp);
    if (sharing) sync_cluster();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    await_predecessor();
    consume<Element>(p, ring, tile, warp / 4 - PRODUCERS);
    // A block must outlive its neighbour's last arrival at its barriers.
    if (sharing) sync_cluster();
  }
}
