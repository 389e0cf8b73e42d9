// Moves a box of a tensor between global and shared memory, in aligned vectors whatever its sizes.
//
// A box is a set of contiguous runs. An element's offsets in the two memories are congruent modulo the
// vector, so a run is covered by the same aligned vectors in both, and gaps between runs take the excess.
// Runs are numbered by LEVELS digits. Unless SKEWED, all runs are whole vectors.
#pragma once
#include "divisor.cuh"
#include "element.cuh"

// Axes are (n, channel, depth, height, width). Distances count elements.
struct Box {
  int global_strides[5], shared_strides[5];
  int last_origin[5];  // a box slides back until it lies inside the tensor, so that its size is constant
  int start_bytes;     // in shared memory
  int run, runs;
  Divisor level_sizes[3];
  int global_steps[4], shared_steps[4];
  Divisor team_size;  // a team of threads takes a run
  int teams;
  i64 tensor_elements;
};

template <class T>
struct PlacedBox {
  static constexpr int VECTOR = ALIGNMENT_BYTES > sizeof(T) ? ALIGNMENT_BYTES / sizeof(T) : 1;
  const Box& box;
  int origin[5], skew;
  i64 offset;  // of the origin in the tensor

  DEVICE PlacedBox(const Box& box, const int (&wanted)[5]) : box(box) {
    int in_image = 0;
#pragma unroll
    for (int axis = 0; axis < 5; ++axis) {
      origin[axis] = min(wanted[axis], box.last_origin[axis]);
      if (axis) in_image += origin[axis] * box.global_strides[axis];
    }
    offset = i64(origin[0]) * box.global_strides[0] + in_image;
    skew = SKEWED ? int(offset) & (VECTOR - 1) : 0;
  }

  DEVICE T* shared() const { return reinterpret_cast<T*>(shared_memory() + box.start_bytes); }

  DEVICE int shared_bytes(int axis, int coordinate) const {
    return (coordinate - origin[axis]) * box.shared_strides[axis] * int(sizeof(T));
  }

  // From the start of shared memory to a channel and a column of the box's first line.
  DEVICE int column_bytes(int channel, int column) const {
    return box.start_bytes + skew * int(sizeof(T)) + shared_bytes(1, channel) + shared_bytes(4, column);
  }

  // From the box's first line to another.
  DEVICE int line_bytes(int image, int depth, int row) const {
    return shared_bytes(0, image) + shared_bytes(2, depth) + shared_bytes(3, row);
  }

  // Calls move(in_global, in_shared, at) on this thread's runs. `at` is where in the run its first vector
  // starts, which can be before the run does.
  template <class Move>
  DEVICE void for_each_run(int runs, Move move) const {
    int team = threadIdx.x;
    const int lane = take_digit(team, box.team_size);
    if (team >= box.teams) return;
#pragma unroll 1
    for (int run = team; run < runs; run += box.teams) {
      int rest = run, in_global = skew, in_shared = skew;
#pragma unroll
      for (int level = 0; level < LEVELS; ++level) {
        const int digit = level + 1 < LEVELS ? take_digit(rest, box.level_sizes[level % 3]) : rest;
        in_global += digit * box.global_steps[level];
        in_shared += digit * box.shared_steps[level];
      }
      move(in_global, in_shared, lane * VECTOR - (SKEWED ? in_global & (VECTOR - 1) : 0));
    }
  }

  DEVICE void start_prefetching(const T* tensor) const {
    const T* aligned = tensor + (offset - skew);
    for_each_run(box.runs, [&](int in_global, int, int at) {
#pragma unroll 1
      for (; at < box.run; at += box.team_size.value * VECTOR) prefetch(aligned + (in_global + at));
    });
  }

  // The copies complete with await_copies.
  DEVICE void start_loading(const T* tensor) const {
    const T* aligned = tensor + (offset - skew);
    const int step = box.team_size.value * VECTOR;
    for_each_run(box.runs, [&](int in_global, int in_shared, int at) {
      const T* from = aligned + (in_global + at);
      T* to = shared() + (in_shared + at);
      const auto copy = [&](bool is_whole, int count) {
        if constexpr (VECTOR * sizeof(T) >= 4)
          if (is_whole) return copy_async<VECTOR * sizeof(T)>(shared_address(to), from);
        for (int i = 0; i < count; ++i) to[i] = from[i];
      };
#pragma unroll 1
      for (; at <= box.run - VECTOR; at += step, from += step, to += step) copy(true, VECTOR);
      // A run's last vector reaches into the gap after it, but must not leave the tensor.
      if (SKEWED && at < box.run) copy(from - tensor + VECTOR <= box.tensor_elements, box.run - at);
    });
  }

  // For a box that does not slide, and is one run or one run for each image. `counts` are its sizes
  // inside the tensor.
  DEVICE void store(T* tensor, const int (&counts)[5]) const {
    using Whole = Either<(VECTOR * sizeof(T) < 4), T, Vector<u32, (VECTOR * sizeof(T) + 3) / 4>>;
    int run = 1 + (box.runs == 1 ? (counts[0] - 1) * box.global_strides[0] : 0);
#pragma unroll
    for (int axis = 1; axis < 5; ++axis) run += (counts[axis] - 1) * box.global_strides[axis];
    T* aligned = tensor + (offset - skew);
    const int step = box.team_size.value * VECTOR;
    for_each_run(min(box.runs, counts[0]), [&](int in_global, int in_shared, int at) {
      const T* from = shared() + in_shared;
      T* to = aligned + in_global;
      const auto copy_part = [&] {
#pragma unroll 1
        for (int i = max(at, 0); i < min(at + VECTOR, run); ++i) to[i] = from[i];
      };
      if (SKEWED && at < 0) copy_part(), at += step;
#pragma unroll 1
      for (; at <= run - VECTOR; at += step)
        *reinterpret_cast<Whole*>(to + at) = *reinterpret_cast<const Whole*>(from + at);
      if (SKEWED) copy_part();
    });
  }
};
