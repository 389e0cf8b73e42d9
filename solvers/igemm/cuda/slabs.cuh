// Slabs: A is loaded once for all taps along the filter's width, or its height and width, into a ring of its own.
//
// A slab has a row for each of a tile's positions and a halo of more, by one step's channels. Lines are padded
// (slabs.py), so a tap is the same slab read some rows further on. The pipeline's stages then only hold B.
#pragma once
#include "loads.cuh"
#include "ptx/hopper.cuh"
#include "ring.cuh"
#include "tf32.cuh"

constexpr int TRANSPOSING_WARPS = TRANSPOSED_PIXELS ? 3 + GATHERS_B : 0;  // or else the producer's fourth loads B
// Each lane that has touched a slab by itself also arrives for itself, as in producers.cuh.
constexpr bool LANES_RELEASE_SLABS = TRANSPOSED_PIXELS && A_IN_REGISTERS;

// A channels-first A, for TRANSPOSED_PIXELS. `channels` are one GEMM's.
struct SlabPlanes {
  const Element* start;
  int images, channels, sizes[3];
  u32 plane_bytes;
  i64 image_stride, strides[3];
};

struct Slabs {
  int start_bytes, count, slab_bytes;  // in shared memory. Two barriers for each slab follow the last
  int rows, line_steps, lines;         // a slab serves so many steps along the width, for so many lines of the filter
  int head_bytes, tap_bytes, line_bytes;  // where in it the first tap starts, and how far the next tap and line
  SlabPlanes planes;
};

struct SlabRing : Ring {
  const Slabs& slabs;
  int tap = 0, line = 0;  // of a consumer's next step

  static DEVICE SlabRing of(const Slabs& slabs) {
    return {{shared_address(shared_memory()) + slabs.start_bytes, u32(slabs.count)}, slabs};
  }

  DEVICE u32 slab() const { return start + stage * slabs.slab_bytes; }
  DEVICE u32 full() const { return start + stages * slabs.slab_bytes + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void skip_steps(u32 steps) { skip(steps / (slabs.line_steps * slabs.lines)); }

  DEVICE void init_barriers() {
#pragma unroll 1
    for (; stage < stages; ++stage) {
      init_barrier(full(), TRANSPOSED_PIXELS ? 32 * TRANSPOSING_WARPS : 1);
      init_barrier(empty(), 4 * TILE_WARPGROUPS * (LANES_RELEASE_SLABS ? 32 : 1));
    }
  }

  // Where a consumer's next step finds A.
  DEVICE u32 await_step() const {
    if (!(tap | line)) await_barrier(full(), parity);
    return slab() + slabs.head_bytes + tap * slabs.tap_bytes + line * slabs.line_bytes;
  }

  // Gives the barrier to release once that step's MMAs are done, or 0 if the slab has more steps to serve.
  DEVICE u32 end_step() {
    if (++tap < slabs.line_steps) return 0;
    tap = 0;
    if (++line < slabs.lines) return 0;
    line = 0;
    const u32 barrier = empty();
    advance();
    return barrier;
  }

  static DEVICE void release(u32 barrier) {
    if (barrier && (LANES_RELEASE_SLABS || threadIdx.x % 32 == 0)) arrive(barrier);
  }

  // Calls `fill(step)` with the first step of each of a tile's slabs.
  template <class Fill>
  DEVICE void for_each_slab(const Schedule& schedule, const Tile& tile, Fill fill) {
    Step step = Step::first(schedule, tile);
#pragma unroll 1
    for (int left = tile.steps; left > 0; left -= slabs.line_steps * slabs.lines, advance()) {
      step.offset[2] = 0;  // a slab starts where its line does
      fill(step);
      step.taps[2] = slabs.line_steps - 1, step.taps[1] += slabs.lines - 1;
      step.advance(schedule, tile);
    }
  }
};

// Fills slabs from channels-first planes, through registers. Tensor cores could read planes as they lie, but a tap
// one pixel further on would start in the middle of 16 bytes. So a slab's rows are pixels, as with channels last.
//
// A lane loads PIXELS neighbours of each channel, so a warp reads a run of each plane, at any alignment.
// Only registers hold what is in flight, so a warp asks for a whole batch before it stores any.
template <int PIXELS>
struct Transposer {
  static constexpr int ACCESS = 16 / sizeof(Element), ROW_ACCESSES = TILE_K / ACCESS;
  static constexpr int BATCH_REGISTERS = 128, RUN_ROWS = 32 * PIXELS;
  static constexpr int BATCH_RUNS = TILE_K < 32 ? 4 : BATCH_REGISTERS / TILE_K;

  const Slabs& slabs;
  const Operands& operands;
  int run;  // this warp's next. Warps take runs in turn, and go on counting from one slab into the next

  DEVICE void load_run(u32 (&words)[TILE_K], int row, const Tile& tile, const Step& step) const {
    const SlabPlanes& planes = slabs.planes;
    const Pixel pixel = find_pixel(operands.a, tile.a_start + row);
    bool is_inside = row < slabs.rows & pixel.image < planes.images;
    i64 offset = pixel.image * planes.image_stride;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int at = pixel.start[axis] + step.offset[axis];
      is_inside &= u32(at) < planes.sizes[axis];
      offset += at * planes.strides[axis];
    }
    const char* from = reinterpret_cast<const char*>(planes.start + offset);
    from += u64(planes.plane_bytes) * u32(tile.gemm * planes.channels + step.k);
    const int channels = is_inside ? planes.channels - step.k : 0;  // whole accesses
#pragma unroll
    for (u32 channel = 0; channel < TILE_K; ++channel) {
      const char* const word = from + u64(planes.plane_bytes) * channel;
      words[channel] = 0;
      if (int(channel / ACCESS * ACCESS) >= channels) continue;
      if constexpr (PIXELS * sizeof(Element) == 4) words[channel] = load_in_run(reinterpret_cast<const u32*>(word));
      else words[channel] = *reinterpret_cast<const u16*>(word);
    }
  }

  DEVICE void store_run(const u32 (&words)[TILE_K], int row, u32 slab) const {
#pragma unroll
    for (int turn = 0; turn < PIXELS; ++turn) {
      // Every second row would meet only half of the banks, so half of each eight lanes start with their odd pixel.
      const int pixel = (turn + threadIdx.x / 4) % PIXELS;
      const u32 to = ATile::swizzle(slab + (row + pixel) * ATile::ROW_BYTES);
#pragma unroll
      for (int access = 0; access < ROW_ACCESSES; ++access) {
        const u32* const own = words + access * ACCESS;
        Vector<u32, 4> channels;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (ACCESS == 4) channels.values[i] = EXACT_FP32 ? own[i] : rounded_for_mma(own[i]);
          else channels.values[i] = __byte_perm(own[2 * i], own[2 * i + 1], pixel ? 0x7632 : 0x5410);
        }
        if (row < slabs.rows) *shared_pointer<Vector<u32, 4>>(to ^ 16 * access) = channels;
      }
    }
  }

  DEVICE void fill(const SlabRing& ring, const Tile& tile, const Step& step) {
    const int runs = (slabs.rows + RUN_ROWS - 1) / RUN_ROWS;
#pragma unroll 1
    do {
      const auto exists = [&](int i) { return run + i * TRANSPOSING_WARPS < runs; };
      const auto row_of = [&](int i) { return (run + i * TRANSPOSING_WARPS) * RUN_ROWS + threadIdx.x % 32 * PIXELS; };
      u32 words[BATCH_RUNS][TILE_K];
#pragma unroll
      for (int i = 0; i < BATCH_RUNS; ++i)
        if (exists(i)) load_run(words[i], row_of(i), tile, step);
      await_barrier(ring.empty(), ring.parity ^ 1);
#pragma unroll
      for (int i = 0; i < BATCH_RUNS; ++i)
        if (exists(i)) store_run(words[i], row_of(i), ring.slab());
      run += BATCH_RUNS * TRANSPOSING_WARPS;
    } while (run < runs);
    run = (run - runs) % TRANSPOSING_WARPS;
    publish_shared();
    arrive(ring.full());
  }
};
