// y (64 x 16) = x (64 x 128) * w (16 x 128)^T through one shared stage, by either main loop.
// It is right unless `mistake` names one to make.
#include "element.cuh"
#include "ptx/hopper.cuh"
#define WGMMA_COLUMNS 16
#define WGMMA_TRANSPOSE_A 0
#define WGMMA_TRANSPOSE_B 0
#include "ptx/wgmma.cuh"

enum Mistake {
  NONE,
  NO_PREDECESSOR_WAIT,
  GLOBAL_READ_PAST_END,
  GLOBAL_WRITE_PAST_END,
  SHARED_PAST_END,
  ARRAY_PAST_END,
  MISALIGNED_VECTOR,
  MISALIGNED_COPY,
  WRITE_TO_INPUT,
  ELEMENT_LEFT_OUT,
  DIVERGED_WARP,
  ENDLESS_SPIN,
  NO_COPY_WAIT,
  NO_SYNC_AFTER_COPIES,
  NO_SYNC_BEFORE_REFILL,
  UNORDERED_EQUAL_WRITES,
  TOO_MANY_BYTES_EXPECTED,
  NO_BARRIER_WAIT,
  EARLY_RELEASE,
  RELEASE_FOR_OTHER_LANES,
  NO_PRODUCT_WAIT,
  WRONG_SWIZZLE,
  TOO_MANY_REGISTERS,
};

struct Params {
  TensorMap x_map, w_map;
  Half* x;
  const Half* w;
  Half* y;
  int hopper, mistake;
};

constexpr int DEPTH = 128, STEP = 64, W_OFFSET = 64 * 128, STAGE_BYTES = 80 * 128;

DEVICE void portable_loop(const Params& p, float (&sum)[8]) {
  const u32 stage = shared_address(shared_memory());
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int k = 0; k < DEPTH; k += STEP) {
    for (int piece = threadIdx.x; piece < STAGE_BYTES / 16; piece += 128) {
      const Half* row = piece < 64 * 8 ? p.x + piece / 8 * DEPTH : p.w + (piece / 8 - 64) * DEPTH;
      copy_async<16>(stage + 16 * piece, row + k + piece % 8 * 8 + (p.mistake == MISALIGNED_COPY));
    }
    commit_copies();
    if (p.mistake != NO_COPY_WAIT) await_copies<0>();
    if (p.mistake != NO_SYNC_AFTER_COPIES) __syncthreads();
    for (int byte = 0; byte < 128; byte += 32) {
      u32 a[4], b[4];
      const u32 lane_address = stage + lane % 16 * 128 + lane / 16 * 16 + byte;
      load_matrices<false>(a, lane_address + warp * 16 * 128);
      load_matrices<false>(b, lane_address + W_OFFSET);
      mma<Half>(sum, a, b[0], b[2]);
      mma<Half>(sum + 4, a, b[1], b[3]);
    }
    if (p.mistake != NO_SYNC_BEFORE_REFILL) __syncthreads();
  }
}

DEVICE void hopper_loop(const Params& p, float (&sum)[8]) {
  const u32 stage = shared_address(shared_memory()), full = stage + STAGE_BYTES, empty = full + 8;
  if (threadIdx.x == 0) init_barrier(full, 1), init_barrier(empty, 4), publish_barriers();
  __syncthreads();
  if (threadIdx.x >= 128) shrink_registers<40>();
  else if (p.mistake == TOO_MANY_REGISTERS) grow_registers<224>();
  else grow_registers<216>();
  const auto release = [&] {
    if (p.mistake != RELEASE_FOR_OTHER_LANES) __syncwarp();
    if (elect_one()) arrive(empty);
  };

  for (int turn = 0; turn < DEPTH / STEP; ++turn) {
    if (threadIdx.x == 128) {
      await_barrier(empty, turn % 2 ^ 1);
      arrive_expecting(full, STAGE_BYTES + 16 * (p.mistake == TOO_MANY_BYTES_EXPECTED));
      bulk_load_box<TO_BLOCK>(stage, &p.x_map, full, turn * STEP, 0, 0);
      bulk_load_box<TO_BLOCK>(stage + W_OFFSET, &p.w_map, full, turn * STEP, 0, 0);
    } else if (threadIdx.x < 128) {
      if (p.mistake != NO_BARRIER_WAIT || turn) await_barrier(full, turn % 2);
      const u64 layout = 64ull << 32 | (p.mistake == WRONG_SWIZZLE ? 2ull : 1ull) << 62;
      begin_products();
      for (int byte = 0; byte < 128; byte += 32)
        wgmma<Half>(sum, layout | (stage + byte) >> 4, layout | (stage + W_OFFSET + byte) >> 4);
      commit_products();
      if (p.mistake == EARLY_RELEASE) release();
      if (p.mistake != NO_PRODUCT_WAIT) await_products<0>();
      if (p.mistake == NO_BARRIER_WAIT) await_barrier(full, turn % 2);
      if (p.mistake == EARLY_RELEASE) continue;
      static_cast<volatile char*>(shared_memory())[threadIdx.x];  // a read of each lane's own
      release();
    }
  }
}

extern "C" __global__ __launch_bounds__(256, 2) void mistakes(const __grid_constant__ Params p) {
  if (p.mistake != NO_PREDECESSOR_WAIT) await_predecessor();
  float sum[8] = {};
  p.hopper ? hopper_loop(p, sum) : portable_loop(p, sum);
  if (threadIdx.x >= 128) return;

  if (p.mistake == GLOBAL_READ_PAST_END) sum[0] += widen(p.x[64 * DEPTH]);
  if (p.mistake == GLOBAL_WRITE_PAST_END) p.y[64 * 16] = Half{};
  if (p.mistake == SHARED_PAST_END) shared_memory()[STAGE_BYTES + 16] = 0;
  if (p.mistake == UNORDERED_EQUAL_WRITES) shared_memory()[5] = 0;
  if (p.mistake == ARRAY_PAST_END) sum[threadIdx.x % 9] = 0;
  if (p.mistake == MISALIGNED_VECTOR) sum[0] += widen(load_vector<Half, 8>(p.x + 4).values[0]);
  if (p.mistake == WRITE_TO_INPUT) p.x[0] = Half{};
  if (p.mistake == DIVERGED_WARP) threadIdx.x % 2 ? __syncwarp() : __syncthreads();
  while (p.mistake == ENDLESS_SPIN) *static_cast<volatile char*>(shared_memory()) = 0;

  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = p.mistake == ELEMENT_LEFT_OUT && threadIdx.x == 5; i < 4; ++i)
    store_narrowed<2>(p.y + (row + i % 2 * 8) * 16 + i / 2 * 8 + column, sum + 2 * i);
}
