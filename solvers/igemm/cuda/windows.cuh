// Gathers x's windows from where they lie, by cp.async, for layers whose pixels are too narrow for TMA.
//
// A row of the tile is one position's window, or a part of it: the filter's lines one after the other, each
// in whole words (windows.py). Along the width, everything here is counted in words.
#pragma once
#include "loads.cuh"

struct Windows {
  const char* start;
  Im2col im2col;
  int images, plane, words;  // `plane` has no padding, and `words` are those of one window
  Divisor line_words, height_taps, depth_taps;
  int dilation[2], reach[3];  // from a window's first tap to its last
  int last_start[3];          // of a window that ends inside x
  int image_bytes, channel_bytes, stride_bytes[2];
};

// A word's address and whether it lies in x are each its window's part plus its own. `edges` has five bits for
// each end of each axis. A window holds how far it sticks out of x there, and a word holds 15 less its distance
// from that end of the window. So the fifth bit of the sum is set just where the word is padding.
struct Place {
  u32 offset_bytes, edges;
};
constexpr int MAX_OVERHANG = 15;
constexpr u32 ABSENT = 1u << 30, PADDING_BITS = 3 * ABSENT | 0x21084210;

DEVICE u32 edges_of(int axis, int before, int after) { return (max(before, 0) + 32 * max(after, 0)) << 10 * axis; }

DEVICE Place place_of_window(const Windows& x, int number) {
  const Pixel pixel = find_pixel(x.im2col, number);
  Place place = {u32(pixel.image) * x.image_bytes + u32(pixel.start[2]) * WINDOW_WORD_BYTES};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (axis < 2) place.offset_bytes += u32(pixel.start[axis]) * x.stride_bytes[axis];
    place.edges += edges_of(axis, -pixel.start[axis], pixel.start[axis] - x.last_start[axis]);
  }
  if (pixel.image >= x.images || pixel.position >= x.plane) place.edges = ABSENT;
  return place;
}

DEVICE Place place_in_window(const Windows& x, int word) {
  int channel = word, at[3];
  at[2] = take_digit(channel, x.line_words);
  at[1] = take_digit(channel, x.height_taps) * x.dilation[1];
  at[0] = take_digit(channel, x.depth_taps) * x.dilation[0];
  Place place = {u32(channel) * x.channel_bytes + at[2] * WINDOW_WORD_BYTES};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (axis < 2) place.offset_bytes += u32(at[axis]) * x.stride_bytes[axis];
    place.edges += edges_of(axis, MAX_OVERHANG - at[axis], MAX_OVERHANG - (x.reach[axis] - at[axis]));
  }
  if (word >= x.words) place.edges = ABSENT;
  return place;
}

DEVICE Place place_from_lane(const Place& place, int lane) {
  return {__shfl_sync(~0u, place.offset_bytes, lane), __shfl_sync(~0u, place.edges, lane)};
}

// One instruction copies four neighbouring words of eight windows, which meets every bank once. Each of four
// warps holds the places of a `quarter` of what a tile keeps: its windows, or in WGRAD its words. Those of the
// other kind change with each step. Lanes work out one place each, and pass them round.
template <class Layout, int BYTES>
struct WindowCopier {
  static constexpr int WORD = BYTES / sizeof(Element), ROW_QUADS = Layout::ROW_BYTES / BYTES / 4;
  static constexpr int OCTETS = Layout::BOX_ROWS / 8, QUADS = Layout::BOXES * ROW_QUADS;
  static constexpr int KEPT_GROUP = WGRAD ? 4 : 8, KEPT_GROUPS = WGRAD ? QUADS : OCTETS, HELD = (KEPT_GROUPS + 3) / 4;
  static constexpr int STEP_GROUP = WGRAD ? 8 : 4, STEP_GROUPS = WGRAD ? OCTETS : QUADS;

  const Windows& x;
  int quarter;
  Place held[HELD];

  // Wide words go by half or quarter warps, whose rows must swizzle far apart: hence the reversed bits.
  static DEVICE int own_row() { return (threadIdx.x & 4) | (threadIdx.x >> 2 & 2) | (threadIdx.x >> 4 & 1); }
  static DEVICE int own_word() { return threadIdx.x % 4; }

  DEVICE void start_tile(const Tile& tile) {
    Place found;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int lane = threadIdx.x % 32, index = (4 * (i + lane / KEPT_GROUP) + quarter) * KEPT_GROUP + lane % KEPT_GROUP;
      if (i * KEPT_GROUP % 32 == 0)
        found = WGRAD ? place_in_window(x, tile.a_start / WORD + index) : place_of_window(x, tile.a_start + index);
      held[i] = place_from_lane(found, i * KEPT_GROUP % 32 + (WGRAD ? own_word() : own_row()));
    }
  }

  DEVICE void copy(u32 stage, const Step& step) const {
    const u32 own_bytes = Layout::swizzle(own_row() * Layout::ROW_BYTES + own_word() * BYTES);
    Place found;
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; ++group) {
      const int index = group * STEP_GROUP + threadIdx.x % 32;
      if (group * STEP_GROUP % 32 == 0)
        found = WGRAD ? place_of_window(x, step.k + index) : place_in_window(x, u32(step.k) / WORD + index);
      const Place place = place_from_lane(found, group * STEP_GROUP % 32 + (WGRAD ? own_row() : own_word()));
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const u32 kept = 4 * i + quarter, octet = WGRAD ? group : kept, quad = WGRAD ? kept : group;
        const u32 in_octet = own_bytes ^ quad % ROW_QUADS * 4 * BYTES;
        if (4 * i + 4 <= KEPT_GROUPS || kept < KEPT_GROUPS)
          copy_async<BYTES>(stage + in_octet + quad / ROW_QUADS * Layout::BOX_BYTES + octet * 8 * Layout::ROW_BYTES,
                            x.start + (place.offset_bytes + held[i].offset_bytes),
                            !(place.edges + held[i].edges & PADDING_BITS));
      }
    }
  }
};

struct NoWindows {
  const Windows& x;
  int quarter;

  DEVICE void start_tile(const Tile&) {}
  DEVICE void copy(u32, const Step&) const {}
};
