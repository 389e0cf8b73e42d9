// The two passes of a norm over a tile of channels: the first sums, and the second writes y or dx.
// One launch may run either or both, so that a single binary serves every size.
// z is the activation's input, and dz its gradient.
//
// BACKWARD, RESIDUAL, ACTIVATION   of the problem
// BY_ROWS                          the view of x, see tiling.py
// SPANS_PLANES                     by rows, whether a channel has several elements in a row
// GROUPED                          whether several channels share a mean
// VECTOR                           the elements in one access
#include "gradients.cuh"
#include "lanes.cuh"

using Statistic = DType<STATISTICS_DTYPE>::Held;
using Elements = Packed<Element, VECTOR>;
using Results = Packed<Result, VECTOR>;

constexpr int MAX_THREADS = BY_ROWS ? 512 : 1024;  // each slot takes registers of its own

// How many steps of a pass are loaded before the first is used: 64 KB or more in flight for each SM.
constexpr int batch_steps(int operands) {
  if (BY_ROWS) return operands > 1 ? 4 : 8;
  return (sizeof(Elements) + sizeof(Results) > 16 ? 4 : 8) / (operands > 2 ? 2 : 1);  // as 64 registers allow
}

// Null pointers are absent.
struct Params {
  Tiling tiling;
  Partials partials;  // that a first pass alone writes, or a second pass alone reads
  const Element *x, *shift;
  const Result* dy;
  const Result* residual;  // y in the backward pass of a ReLU
  Result* y;               // dresidual in the backward pass
  Element* dx;
  const Parameter *weight, *bias, *z_weight;  // the last two make z, and backward may be the rows of `affine`
  Parameter *running_mean, *running_variance, *dweight, *dbias, *affine;
  Statistic *mean, *inverse_deviation;
  float epsilon, momentum, negative_slope;
  float inverse_count, inverse_count_less_one;
  int training, runs_first_pass, runs_second_pass;
  int groups, gradient_channels;  // the latter are each block's share of its tile's dweight and dbias
  int prefetched_steps, held_steps;
  int lane_pitch;
  int channel_sums_at, group_terms_at, held_x_at, held_dy_at;  // bytes into shared memory
};

template <class T>
DEVICE T* shared(int at_bytes) { return reinterpret_cast<T*>(shared_memory() + at_bytes); }

struct ChannelFactors {
  float mean, inverse_deviation, weight, bias, z_weight;

  DEVICE float scale() const { return weight * inverse_deviation; }
  // Subtracting first keeps the digits that a large mean would cost.
  DEVICE float z(float x) const { return fmaf(x - mean, z_weight * inverse_deviation, bias); }
};

// Rounded correctly, so that both directions find the same z from the running variance.
DEVICE float inverse_deviation_of(const Params& p, float variance) { return 1 / sqrtf(variance + p.epsilon); }

DEVICE i64 statistic_index(const Params& p, const Place& place, int group) {
  return i64(place.image) * p.groups + group;
}

// It moves its channel's mean, and so is never added to the values themselves.
DEVICE float shift_of(const Params& p, const Place& place, int channel) {
  return !BACKWARD && p.shift ? widen(p.shift[i64(place.image) * p.tiling.channels + channel]) : 0;
}

DEVICE void load_factors(const Params& p, const Place& place, ChannelFactors (&factors)[SLOTS]) {
  const auto for_slots = [&](auto load) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) load(factors[slot], place.channel(p.tiling, slot));
  };
  for_slots([&](ChannelFactors& to, int channel) {
    to = {0, 0, parameter_or(p.weight, channel, 1), parameter_or(p.bias, channel, 0),
          parameter_or(p.z_weight, channel, 1)};
  });
  if (!p.training) {
    for_slots([&](ChannelFactors& to, int channel) {
      to.mean = widen(p.running_mean[channel]), to.inverse_deviation = widen(p.running_variance[channel]);
    });
    for_slots([&](ChannelFactors& to, int) { to.inverse_deviation = inverse_deviation_of(p, to.inverse_deviation); });
  } else if (!BACKWARD && p.shift) {
    for_slots([&](ChannelFactors& to, int channel) { to.mean = -shift_of(p, place, channel); });
  } else if (BACKWARD) {
    for_slots([&](ChannelFactors& to, int channel) {
      const i64 index = statistic_index(p, place, group_of(p.tiling, channel));
      to.mean = widen(p.mean[index]), to.inverse_deviation = widen(p.inverse_deviation[index]);
    });
  }
}

DEVICE float dz_of(const Params& p, const ChannelFactors& factors, float x, float dy, float residual) {
  const float z = !RESIDUAL ? factors.z(x) : ACTIVATION == RELU ? residual : factors.z(x) + residual;
  return through_activation<ACTIVATION>(dy, z, p.negative_slope);
}

// The first pass runs from the last step to the first, and the second pass back again. So each starts on what
// L2 got last. The steps that L2 got first, and would lose first, are held in shared memory.
template <class T>
DEVICE T* held(int at_bytes, int steps_from_end) {
  return shared<T>(at_bytes) + steps_from_end * blockDim.x + threadIdx.x;
}

DEVICE void first_pass(const Params& p, const Place& place, const ChannelFactors (&factors)[SLOTS],
                       SumPair (&sums)[SLOTS]) {
  constexpr int BATCH = batch_steps(BACKWARD ? 2 + RESIDUAL : 1);
  float pivots[SLOTS] = {};  // forward, sums are of the distances from the thread's first value
  for (int done = 0; done < place.steps; done += BATCH) {
    Elements x[BATCH];
    Results dy[BATCH], residual[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {  // steps beyond the last load it again: a branch would serialise the loads
      const i64 offset = place.offset(p.tiling, max(place.steps - 1 - done - i, 0));
      x[i] = *Elements::at(p.x + offset);
      if constexpr (BACKWARD) dy[i] = *Results::at(p.dy + offset);
      if constexpr (BACKWARD && RESIDUAL) residual[i] = *Results::at(p.residual + offset);
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
      if (done == 0) pivots[slot] = x[0][slot];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i > 0 && done + i >= place.steps) continue;
      float dz[VECTOR];
      SumPair in_vector = {};  // one channel's vector is summed apart first, so the long sum is rounded less often
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) {
        const ChannelFactors& own = factors[k % SLOTS];
        const float centred = x[i][k] - (BACKWARD ? own.mean : pivots[k % SLOTS]);
        if constexpr (BACKWARD) dz[k] = dz_of(p, own, x[i][k], dy[i][k], RESIDUAL ? residual[i][k] : 0);
        const float term = BACKWARD ? dz[k] : centred;
        SumPair& to = BY_ROWS ? sums[k % SLOTS] : in_vector;
        to = {to.first + term, fmaf(term, centred, to.second)};
      }
      if constexpr (!BY_ROWS) sums[0].first += in_vector.first, sums[0].second += in_vector.second;
      if constexpr (BACKWARD && RESIDUAL)  // the second pass takes dz from here, and so reads one operand less
        dy[i] = store_rounded(p.y + place.offset(p.tiling, place.steps - 1 - done - i), dz);
      if (done + i < p.held_steps) {
        *held<Elements>(p.held_x_at, done + i) = x[i];
        if constexpr (BACKWARD) *held<Results>(p.held_dy_at, done + i) = dy[i];
      }
    }
  }
  const float inverse_count = __fdividef(1, max(place.steps, 1) * float(VECTOR / SLOTS));
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    auto& [first, second] = sums[slot];
    const float shift = first * inverse_count;
    if constexpr (BACKWARD) second *= factors[slot].inverse_deviation;
    else second = at_least(fmaf(-shift, first, second), 0.0f), first = pivots[slot] + shift;
  }
}

// Two terms for each group of the tile. Forward they are the mean and the inverse deviation, and backward the averages
// of dz * weight and of that times the normalised x. The gaps keep threads that are eight channels apart off one bank.
DEVICE SumPair& group_terms(const Params& p, const Place& place, int group) {
  const u32 index = group - group_of(p.tiling, place.first_channel);
  return shared<SumPair>(p.group_terms_at)[index + index / 8];
}

DEVICE Sums weighted(const Params& p, int channel, const Sums& sums) {
  const float weight = BACKWARD ? parameter_or(p.weight, channel, 1) : 1;
  return BACKWARD ? Sums{0, sums.first * weight, sums.second * weight} : sums;
}

// Every block of a group finds the same bits. The first one records the statistics.
DEVICE void finish_group(const Params& p, const Place& place, int group, const Sums& sums) {
  if constexpr (BACKWARD) {
    group_terms(p, place, group) = {sums.first * p.inverse_count, sums.second * p.inverse_count};
    return;
  }
  const float inverse_deviation = inverse_deviation_of(p, sums.second * p.inverse_count);
  group_terms(p, place, group) = {sums.first, inverse_deviation};
  if (place.split > 0 || group * int(p.tiling.group_channels.value) < place.first_channel) return;
  const i64 index = statistic_index(p, place, group);
  p.mean[index] = narrow<Statistic>(sums.first), p.inverse_deviation[index] = narrow<Statistic>(inverse_deviation);
  if (GROUPED || !p.running_mean) return;
  const float mean = widen(p.running_mean[group]), variance = widen(p.running_variance[group]), kept = 1 - p.momentum;
  p.running_mean[group] = narrow<Parameter>(fmaf(p.momentum, sums.first, kept * mean));
  const float unbiased = sums.second * p.inverse_count_less_one;
  p.running_variance[group] = narrow<Parameter>(fmaf(p.momentum, unbiased, kept * variance));
}

// Merges the threads' sums into one pair for each channel.
DEVICE void sum_channels(const Params& p, const Place& place, const SumPair (&sums)[SLOTS]) {
  merge_lanes(p.tiling, place, p.lane_pitch, sums, [&](int in_tile, Sums total) {
    const int channel = place.first_channel + in_tile;
    total.first += shift_of(p, place, channel);
    if (p.partials.sums) partial_pair(p.partials, place.image, channel, place.split) = {total.first, total.second};
    if (!p.runs_second_pass) return;
    shared<SumPair>(p.channel_sums_at)[in_tile] = {total.first, total.second};
    if (!GROUPED) finish_group(p, place, channel, weighted(p, channel, total));
  });
}

// Merges the channels and splits of each group that reaches into the tile.
DEVICE void sum_groups(const Params& p, const Place& place, const Partials& partials) {
  const int first_group = group_of(p.tiling, place.first_channel);
  const int groups = group_of(p.tiling, place.first_channel + place.channels - 1) - first_group + 1;
  const int group_channels = GROUPED ? p.tiling.group_channels.value : 1;
  const auto load = [&](int group, int term) {
    const int split = GROUPED ? take_digit(term, partials.splits) : term;
    const int channel = (first_group + group) * group_channels + (GROUPED ? term : 0);
    return weighted(p, channel, partial_at(partials, place.image, channel, split));
  };
  reduce(groups, group_channels * partials.splits.value, load,
         [&](int group, const Sums& sums) { finish_group(p, place, first_group + group, sums); });
}

DEVICE void second_pass(const Params& p, const Place& place, ChannelFactors (&factors)[SLOTS]) {
  constexpr int BATCH = batch_steps(BACKWARD || RESIDUAL ? 2 : 1);
  SumPair terms[SLOTS] = {};  // backward, the statistics add first + second * (x - mean) to dx
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!p.training) break;
    const auto [first, second] = group_terms(p, place, group_of(p.tiling, place.channel(p.tiling, slot)));
    float& inverse = factors[slot].inverse_deviation;
    if constexpr (BACKWARD) terms[slot] = {-inverse * first, -inverse * inverse * second};
    else factors[slot].mean += first, inverse = second;
  }
  for (int done = 0; done < place.steps; done += BATCH) {
    Elements x[BATCH];
    Results other[BATCH];  // forward the residual, and backward dy or dz
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int step = min(done + i, place.steps - 1), from_end = place.steps - 1 - step;
      const i64 offset = place.offset(p.tiling, step);
      const bool is_held = from_end < p.held_steps;
      x[i] = *(is_held ? held<Elements>(p.held_x_at, from_end) : Elements::at(p.x + offset));
      if constexpr (BACKWARD)
        other[i] = *(is_held ? held<Results>(p.held_dy_at, from_end) : Results::at((RESIDUAL ? p.y : p.dy) + offset));
      else if constexpr (RESIDUAL) other[i] = *Results::at(p.residual + offset);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      float results[VECTOR];
#pragma unroll
      for (int k = 0; k < VECTOR; ++k) {
        const ChannelFactors& own = factors[k % SLOTS];
        const float value = x[i][k], given = BACKWARD || RESIDUAL ? other[i][k] : 0;
        if constexpr (BACKWARD) {
          const float of_statistics = fmaf(value - own.mean, terms[k % SLOTS].second, terms[k % SLOTS].first);
          const float dz = RESIDUAL ? given : dz_of(p, own, value, given, 0);
          results[k] = fmaf(dz, own.scale(), p.training ? of_statistics : 0);
        } else {
          const float z = RESIDUAL ? own.z(value) + given : own.z(value);
          results[k] = ACTIVATION == IDENTITY ? z : activated<ACTIVATION>(z, p.negative_slope);
        }
      }
      if (i > 0 && done + i >= place.steps) continue;
      if constexpr (BACKWARD) store_rounded(p.dx + place.offset(p.tiling, done + i), results);
      else store_rounded(p.y + place.offset(p.tiling, done + i), results);
    }
  }
}

// The blocks of a tile, of all images and splits, each take a few of its channels.
DEVICE void write_share_of_gradients(const Params& p, const Place& place, const Partials& partials) {
  const i64 first = i64(place.image * p.tiling.splits.value + place.split) * p.gradient_channels;
  if (first >= place.channels) return;
  const int channels = min(p.gradient_channels, place.channels - int(first));
  write_parameter_gradients(partials, place.first_channel + first, channels, p.dweight, p.dbias);
}

// PyTorch's operator returns the two statistics in eval mode too.
DEVICE void save_running_statistics(const Params& p, const Place& place) {
  for (int in_tile = threadIdx.x; in_tile < place.channels; in_tile += blockDim.x) {
    const int channel = place.first_channel + in_tile;
    p.mean[channel] = narrow<Statistic>(widen(p.running_mean[channel]));
    p.inverse_deviation[channel] = narrow<Statistic>(inverse_deviation_of(p, widen(p.running_variance[channel])));
  }
}

DEVICE void save_affine(const Params& p, const Place& place) {
  for (int in_tile = threadIdx.x; in_tile < place.channels; in_tile += blockDim.x) {
    const int channel = place.first_channel + in_tile;
    p.affine[channel] = narrow<Parameter>(parameter_or(p.weight, channel, 1));
    p.affine[p.tiling.channels + channel] = narrow<Parameter>(parameter_or(p.bias, channel, 0));
  }
}

// Memory works on these while the kernel before this one ends, and while the factors are loaded.
DEVICE void prefetch_start(const Params& p, const Place& place) {
  for (int i = 0; i < min(place.steps, p.prefetched_steps); ++i) {
    const i64 offset = place.offset(p.tiling, p.runs_first_pass ? place.steps - 1 - i : i);
    prefetch(p.x + offset);
    if constexpr (BACKWARD) prefetch(p.dy + offset);
    if (RESIDUAL && (BACKWARD || p.runs_second_pass)) prefetch(p.residual + offset);
  }
  if (place.lane > 0 || !place.is_inside) return;
  const int channel = place.channel(p.tiling, 0);
  if (!BACKWARD && p.shift) prefetch(p.shift + i64(place.image) * p.tiling.channels + channel);
  if (p.weight) prefetch(p.weight + channel);
  if (p.bias) prefetch(p.bias + channel);
  if (p.running_mean) prefetch(p.running_mean + channel), prefetch(p.running_variance + channel);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) norm_passes(const __grid_constant__ Params p) {
  const Place place(p.tiling, p.runs_first_pass ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  prefetch_start(p, place);
  await_predecessor();
  ChannelFactors factors[SLOTS];
  SumPair sums[SLOTS] = {};
  if (BACKWARD) load_factors(p, place, factors);
  if (p.runs_first_pass) first_pass(p, place, factors, sums);
  if (!BACKWARD && p.runs_second_pass) load_factors(p, place, factors);  // the merges hide these loads
  Partials partials = p.partials;
  if (p.runs_first_pass) {
    sum_channels(p, place, sums);
    if (!p.runs_second_pass) return;
    partials.sums = shared<SumPair>(p.channel_sums_at) - place.first_channel, partials.image_stride = 0;
    __syncthreads();
  }
  if (p.training && (GROUPED || !p.runs_first_pass)) {
    sum_groups(p, place, partials);
    __syncthreads();
  }
  second_pass(p, place, factors);
  if (BACKWARD && p.dweight) write_share_of_gradients(p, place, partials);
  if (!BACKWARD && !p.training && place.split == 0) save_running_statistics(p, place);
  if (!BACKWARD && ACTIVATION && p.affine && place.split == 0 && place.image == 0) save_affine(p, place);
}
