// What the two direct kernels share: numbering threads past 2^31, loading channels, and long sums.
#pragma once
#include "divisor.cuh"
#include "element.cuh"

constexpr int THREADS = 256;

// 2^lane_bits neighbouring threads share an item, and split its sums.
struct Work {
  i64 items;
  int lane_bits;
  int steps_per_block;  // see BlockedSums
};

struct Share {
  i64 item;
  int lane, lanes;
  bool stores;
};

// Threads past the end repeat the last item, so that whole warps reach the shuffles.
DEVICE Share my_share(const Work& work) {
  const i64 item = ((i64(blockIdx.y) * gridDim.x + blockIdx.x) * THREADS + threadIdx.x) >> work.lane_bits;
  const int lanes = 1 << work.lane_bits, lane = threadIdx.x & (lanes - 1);
  return {item < work.items ? item : work.items - 1, lane, lanes, item < work.items && lane == 0};
}

DEVICE int take_wide_digit(i64& number, const Divisor& radix) {
  const i64 rest = number >> 31 ? i64(u64(number) / radix.value) : divide(int(number), radix);
  const int digit = int(number - rest * radix.value);
  number = rest;
  return digit;
}

// COUNT channels, VECTOR to a load. Those past `valid` repeat the last one.
template <int COUNT, int VECTOR>
DEVICE void load_channels(Sum (&to)[COUNT], const Element* from, i64 stride, int valid = COUNT) {
#pragma unroll
  for (int i = 0; i < COUNT; i += VECTOR) {
    const auto vector = load_vector<Element, VECTOR>(from + (VECTOR > 1 ? i : min(i, valid - 1) * stride));
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) to[i + j] = widen(vector.values[j]);
  }
}

// Sums in two levels, so that rounding errors grow with the fourth root of their length.
template <int COUNT>
struct BlockedSums {
  Sum block[COUNT] = {}, total[COUNT] = {};
  int steps = 0;

  DEVICE void close_block() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) total[i] += block[i], block[i] = 0;
    steps = 0;
  }

  DEVICE void count_step(const Work& work) {
    if (++steps == work.steps_per_block) close_block();
  }

  DEVICE void join_lanes(int lanes) {
    close_block();
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) total[i] += __shfl_xor_sync(~0u, total[i], distance);
    }
  }
};
