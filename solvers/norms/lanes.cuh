// From each thread's sums to each channel's.
#pragma once
#include "sums.cuh"
#include "tiling.cuh"

// One thread calls store(channel in the tile, its sums). The lanes' sums follow those of `reduce` in shared memory.
template <class Store>
DEVICE void merge_lanes(const Tiling& tiling, const Place& place, int pitch, const SumPair (&sums)[SLOTS], Store store) {
  SumPair* const lane_sums = reinterpret_cast<SumPair*>(shared_memory() + WARP_SUMS_BYTES);
  const auto of_lane = [&](int column, int slot, int lane) -> SumPair& {
    return lane_sums[(slot * tiling.columns.value + column) * pitch + lane];
  };
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot)
    if (place.is_inside) of_lane(place.column, slot, place.lane) = sums[slot];
  __syncthreads();
  const int channel_slots = SPANS_PLANES ? tiling.plane.value : 1;
  const auto load = [&](int channel, int term) {
    const int lane = SPANS_PLANES ? take_digit(term, tiling.lanes) : term;
    const u32 slot = SPANS_PLANES ? channel * channel_slots + term : channel;
    const SumPair pair = of_lane(slot / SLOTS, slot % SLOTS, lane);
    return Sums{place.steps_of(tiling, lane) * float(VECTOR / SLOTS), pair.first, pair.second};
  };
  reduce(place.channels, channel_slots * tiling.lanes.value, load, store);
}
