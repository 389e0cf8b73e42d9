// The Hopper main loop. A producer warpgroup fills a ring of stages by TMA. GROUPS consumer warpgroups
// share each tile, or two TEAMS of one take turns, so that one stores while the other multiplies.
#include "loads.cuh"
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"
#include "stores.cuh"
#include "tf32.cuh"

struct Params {
  TensorMap image, matrix[2];
  int stages;
  Schedule schedule;
  Operands operands;
  Target target;
  Phases phases;
};

constexpr int CONSUMERS = GROUPS * TEAMS, THREADS = 128 * (CONSUMERS + 1);
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = CONSUMERS == 2 ? 224 : 200;
// Up to two warps load each operand, as one thread is too slow to issue many boxes.
constexpr int IMAGE_WARPS = ImageBox::COUNT > 1 ? 2 : 1, MATRIX_WARPS = MatrixBox::COUNT > 1 ? 2 : 1;

// A place in the ring. The barriers follow the stages, the teams' two first.
struct Ring {
  u32 start, stages, stage = 0, parity = 0;

  DEVICE u32 tiles() const { return start + stage * STAGE_BYTES; }
  DEVICE u32 team_turn(int team) const { return start + stages * STAGE_BYTES + 8 * team; }
  DEVICE u32 filled() const { return team_turn(2) + 16 * stage; }
  DEVICE u32 emptied() const { return filled() + 8; }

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

template <bool MULTICAST>
struct BulkCopier {
  const TensorMap* parts;
  u32 barrier;

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    bulk_load_box<MULTICAST>(to, parts + part, barrier, inner, middle, outer);
  }

  template <class Layout>
  DEVICE void window(u32 to, const Walk& walk, int channel, const Pixel& pixel, const int (&offset)[3]) const {
    bulk_load_pixels<MULTICAST>(to, parts, barrier, walk.rank, channel, pixel.image, pixel.start, offset);
  }
};

// One thread loads every second box of an operand. A cluster's blocks take turns at a shared one.
template <class Box, bool MULTICAST>
DEVICE void produce(const Params& p, const TensorMap* parts, Ring ring, Tile tile, int first_box) {
  if (first_box >= Box::COUNT) return;
  constexpr int MOST_BOXES = (Box::COUNT + 1) / 2;
  const int count = Box::COUNT == 1 ? 1 : Box::COUNT % 2 ? MOST_BOXES - first_box : MOST_BOXES;
  for (int number = blockIdx.x;;) {
    Box boxes[MOST_BOXES];
#pragma unroll
    for (int i = 0; i < MOST_BOXES; ++i) boxes[i] = Box::of(p.operands, p.schedule, tile, 2 * i + first_box);
    Step step = Step::first(p.schedule, tile);
#pragma unroll 1
    for (int left = tile.steps; left > 0; --left, step.advance(p.schedule, tile), ring.advance()) {
      await_barrier(ring.emptied(), ring.parity ^ 1);
      arrive_expecting(ring.filled(), count * Box::BYTES);
      if (MULTICAST && ring.stage % 2 != blockIdx.x % 2) continue;
#pragma unroll
      for (int i = 0; i < MOST_BOXES; ++i)
        if (i < count) boxes[i].load(BulkCopier<MULTICAST>{parts, ring.filled()}, ring.tiles(), p.operands, step);
    }
    number += gridDim.x;
    if (number >= p.schedule.tiles) return;
    tile = find_tile(p.schedule, p.phases, number);
  }
}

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
    for (int depth = 0; depth < DEPTH; depth += PRODUCT_DEPTH)
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t)
        wgmma<T>(sums[t], moved(rows, rows_start(tap) + RowTile::offset_bytes(64 * t, depth)),
                 moved(columns, columns_start(tap, 0) + ColumnTile::offset_bytes(0, depth)));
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
    u32 high[ROW_TILES][PRODUCTS][4], low[ROW_TILES][PRODUCTS][4];
#pragma unroll
    for (int i = 0; i < ROW_TILES * PRODUCTS; ++i) {
      const int t = i / PRODUCTS, product = i % PRODUCTS;
      load_fragment<RowTile>(high[t][product], stage + rows_start(tap), warp_row + 64 * t, product * PRODUCT_DEPTH);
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
  if (clustered) {
    if (lane < 2) arrive_in_block(emptied, lane);
  } else if (lane == 0) {
    arrive(emptied);
  }
}

template <class T>
DEVICE void consume(const Params& p, Ring ring, Tile tile, int consumer) {
  const int team = consumer / GROUPS, first_row = consumer % GROUPS * GROUP_ROWS;
  char* const scratch = shared_memory() + p.stages * STAGE_BYTES + BARRIER_BYTES + consumer * (TABLE_BYTES + CHUNK_BYTES);
  const TileStore store = {p.target, reinterpret_cast<i64*>(scratch), scratch + TABLE_BYTES, 1 + consumer, first_row};
  for (int number = blockIdx.x, turn = 0;; ++turn) {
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
      store.store(tile, sums);
    }
    number += gridDim.x;
    if (number >= p.schedule.tiles) return;
    tile = find_tile(p.schedule, p.phases, number);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, CONSUMERS == 1 ? 2 : 1)
igemm_wgmma(const __grid_constant__ Params p) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), sharing = p.schedule.sharing;
  const Ring ring = {shared_address(shared_memory()), u32(p.stages)};
  if (warp < 2 && elect_one()) {
#pragma unroll 1
    for (Ring each = ring; each.stage < each.stages; ++each.stage) {
      if (warp) init_barrier(each.filled(), IMAGE_WARPS + MATRIX_WARPS);
      else init_barrier(each.emptied(), 4 * GROUPS * (sharing ? 2 : 1));
    }
    if (TEAMS > 1) init_barrier(ring.team_turn(warp), 4);
    publish_barriers();
  }
  if (warp == 2 && elect_one()) {
    prefetch_tensor_map(&p.image);
    for (int part = 0; part < PARTS; ++part) prefetch_tensor_map(p.matrix + part);
  }
  const Tile tile = find_tile(p.schedule, p.phases, blockIdx.x);
  __syncthreads();
  if (sharing) sync_cluster();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    await_predecessor();
    if (elect_one()) {
      if (warp < 2 && sharing == SHARE_IMAGE) produce<ImageBox, true>(p, &p.image, ring, tile, warp);
      else if (warp < 2) produce<ImageBox, false>(p, &p.image, ring, tile, warp);
      else if (sharing == SHARE_MATRIX) produce<MatrixBox, true>(p, p.matrix, ring, tile, warp - 2);
      else produce<MatrixBox, false>(p, p.matrix, ring, tile, warp - 2);
    }
    __syncwarp();
    if (sharing) sync_cluster();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    await_predecessor();
    consume<Element>(p, ring, tile, warp / 4 - 1);
    // A block must outlive its neighbour's last arrival at its barriers.
    if (sharing) sync_cluster();
  }
}
