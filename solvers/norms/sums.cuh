// The two sums of a norm, and how a block adds them up in a fixed order.
#pragma once
#include "access.cuh"
#include "divisor.cuh"

// Forward, the mean of `count` values and their squared distances from it: plain sums of squares would cancel
// where the mean is large. Backward, the sums of dz and of dz times the normalised x, which are dbias and dweight.
struct Sums {
  float count, first, second;
};

// Sums in memory. Their count follows from where they lie.
struct alignas(8) SumPair {
  float first, second;
};

DEVICE Sums merged(const Sums& a, const Sums& b) {
  if constexpr (BACKWARD) return {0, a.first + b.first, a.second + b.second};
  // Chan's update. The share is exact beside an empty part, so that equal values keep a variance of zero.
  const float count = a.count + b.count, share = a.count > 0 ? __fdividef(b.count, count) : 1.0f;
  const float gap = b.first - a.first;
  return {count, fmaf(gap, share, a.first), fmaf(gap * (a.count * share), gap, a.second + b.second)};
}

// The first of each `lanes` neighbours gets their total.
DEVICE Sums merged_in_warp(Sums sums, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(~0u, value, distance); };
    sums = merged(sums, {BACKWARD ? 0 : other(sums.count), other(sums.first), other(sums.second)});
  }
  return sums;
}

constexpr int WARP_SUMS_BYTES = 32 * sizeof(Sums);  // what `reduce` takes from the start of shared memory

// For each of `totals` totals, merges load(total, term) over `terms` terms, and has one thread store(total, sums).
// The whole block calls it, with a barrier between two calls.
template <class Load, class Store>
DEVICE void reduce(int totals, int terms, Load load, Store store) {
  constexpr int LOADS = 4;  // in flight. A thread takes as many terms before a team grows, since shuffles cost more
  const int thread = threadIdx.x, threads = blockDim.x;
  // A team is the power of two of threads that the terms need, or the largest of which all teams fit in the block.
  const int spare_bits = max(__clz(totals) - __clz(threads), 0), needed_bits = 32 - __clz(u32(terms - 1) / LOADS);
  const int team_bits = max(min(spare_bits - (totals << spare_bits > threads), needed_bits), 0);
  const int team = 1 << team_bits, member = thread & (team - 1);
  for (int first = 0; first < totals; first += threads) {  // teams of several threads need only one round
    const int total = first + (thread >> team_bits);
    Sums sums = {};
    for (int term = member; total < totals && term < terms; term += LOADS * team) {
      Sums parts[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) parts[i] = load(total, min(term + i * team, terms - 1));
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        if (term + i * team < terms) sums = merged(sums, parts[i]);
    }
    const bool warp_has_work = (thread & -32) >> team_bits < totals;
    if (warp_has_work) sums = merged_in_warp(sums, min(team, 32));
    if (team > 32) {
      Sums* const of_warp = reinterpret_cast<Sums*>(shared_memory()) + thread / 32;
      if (thread % 32 == 0) *of_warp = sums;
      __syncthreads();
      if (warp_has_work && member < 32) sums = merged_in_warp(member < team / 32 ? of_warp[member] : Sums{}, team / 32);
    }
    if (member == 0 && total < totals) store(total, sums);
  }
}

// Sums by (image, channel, split). The rows were dealt out to the splits in turn, `lanes` at a time.
struct Partials {
  SumPair* sums;
  i64 image_stride;
  Divisor splits;
  int images, lanes;
  int even_rows, last_rows;  // that each split got in the full rounds, and that were left for the last round
  float row_values;          // of a channel in one row
};

DEVICE SumPair& partial_pair(const Partials& partials, int image, int channel, int split) {
  return partials.sums[image * partials.image_stride + i64(channel) * partials.splits.value + split];
}

DEVICE Sums partial_at(const Partials& partials, int image, int channel, int split) {
  const SumPair pair = partial_pair(partials, image, channel, split);
  const int rows = partials.even_rows + max(0, min(partials.last_rows - split * partials.lanes, partials.lanes));
  return {rows * partials.row_values, pair.first, pair.second};
}

DEVICE void write_parameter_gradients(const Partials& partials, int first_channel, int channels, Parameter* dweight,
                                      Parameter* dbias) {
  const auto load = [&](int channel, int image) {
    const int split = take_digit(image, partials.splits);
    return partial_at(partials, image, first_channel + channel, split);
  };
  reduce(channels, partials.images * partials.splits.value, load, [&](int channel, const Sums& sums) {
    dbias[first_channel + channel] = narrow<Parameter>(sums.first);
    if (dweight) dweight[first_channel + channel] = narrow<Parameter>(sums.second);
  });
}
