// Which boxes of A and B a step needs. Each main loop has a Copier that moves them, with three methods:
//   is_im2col(im2col)                                        whether the operand is gathered, or a plain tensor
//   box<Layout>(to, part, inner, middle, outer)              a box of a plain tensor with three axes
//   im2col_box<Layout>(to, im2col, channel, pixel, offset)   a run of pixels, each shifted by a tap's offset
#pragma once
#include "tile_scheduler.cuh"

// How the GEMM's pixels fall on x or dy: along each axis, position i has its window at i * stride + lower.
// `rank` counts the spatial axes, and is 0 for a plain tensor.
struct Im2col {
  Divisor plane, width, height;
  int rank, lower[3], stride[3];
};

struct Operands {
  Im2col a, b;
  int a_gemm_channels, b_gemm_channels;           // from one GEMM of a grouped layer to the next
  Divisor tap_channels, width_taps, height_taps;  // WGRAD: A's index is (channel, tap), fastest first
  int depth_taps, b_channels;
  int b_gemm_pixels;  // as above, for a w whose groups follow each other along K
};

struct Pixel {
  int number, image, position;
  int start[3];  // of its window
};

DEVICE Pixel find_pixel(const Im2col& im2col, int number) {
  Pixel pixel = {number, number};
  int rest = pixel.position = take_digit(pixel.image, im2col.plane);
  pixel.start[2] = take_digit(rest, im2col.width) * im2col.stride[2] + im2col.lower[2];
  pixel.start[1] = take_digit(rest, im2col.height) * im2col.stride[1] + im2col.lower[1];
  pixel.start[0] = rest * im2col.stride[0] + im2col.lower[0];
  return pixel;
}

template <class Layout, class Copier>
DEVICE void load_pixels(const Copier& copier, u32 to, int part, const Im2col& im2col, int channel,
                        const Pixel& pixel, const int (&offset)[3]) {
  constexpr bool ROWS_ARE_PIXELS = WGRAD == Layout::MN_MAJOR;
  if constexpr (!ROWS_ARE_PIXELS) copier.template box<Layout>(to, part, pixel.position, channel, pixel.image);
  else if (copier.is_im2col(im2col)) copier.template im2col_box<Layout>(to, im2col, channel, pixel, offset);
  else copier.template box<Layout>(to, part, channel, pixel.position, pixel.image);
}

// One box of A. `of` works out what all steps of a tile have in common. A box that lies wholly outside the
// result is not needed, as nothing that it goes into is stored.
struct ABox {
  static constexpr int COUNT = ATile::BOXES, BYTES = ATile::BOX_BYTES;
  bool is_needed;
  u32 start_bytes;
  int channel, offset[3];
  Pixel pixel;

  static DEVICE ABox of(const Operands& operands, const Schedule& schedule, const Tile& tile, int number) {
    ABox box = {true, u32(number * BYTES), tile.gemm * operands.a_gemm_channels};
    if constexpr (WGRAD) {
      int tap = tile.a_start / SHARED_TAPS + number * A_ATOM_WIDTH;
      box.channel += take_digit(tap, operands.tap_channels);
      box.offset[2] = take_digit(tap, operands.width_taps) * schedule.axes[2].dilation;
      box.offset[1] = take_digit(tap, operands.height_taps) * schedule.axes[1].dilation;
      box.offset[0] = tap * schedule.axes[0].dilation;
      box.is_needed = tap < operands.depth_taps;
    } else {
      box.pixel = find_pixel(operands.a, tile.a_start + number * A_ATOM_WIDTH);
    }
    return box;
  }

  template <class Copier>
  DEVICE void load(const Copier& copier, u32 stage, const Operands& operands, const Step& step) const {
    const Im2col& im2col = operands.a;
    const u32 to = stage + start_bytes;
    if constexpr (WGRAD) load_pixels<ATile>(copier, to, 0, im2col, channel, find_pixel(im2col, step.k), offset);
    else load_pixels<ATile>(copier, to, 0, im2col, channel + step.k, pixel, step.offset);
  }
};

// The same for B, which has boxes for each of a step's taps and parts.
struct BBox {
  static constexpr int COUNT = STEP_TAPS * B_PARTS * BTile::BOXES, BYTES = BTile::BOX_BYTES;
  bool is_needed;
  u32 start_bytes;
  int part, channel, tap, first_k;

  static DEVICE BBox of(const Operands& operands, const Schedule& schedule, const Tile& tile, u32 number) {
    const int atom = number % BTile::BOXES, part = number / BTile::BOXES % B_PARTS;
    const int width_tap = STEP_TAPS > 1 ? number / BTile::BOXES / B_PARTS : 0;
    const int channel = tile.b_start + atom * B_ATOM_WIDTH;
    return {!atom || channel < operands.b_channels, b_tile_start(width_tap, part) + atom * BYTES, part,
            tile.gemm * operands.b_gemm_channels + channel, width_tap * schedule.axes[2].tap_step,
            tile.gemm * operands.b_gemm_pixels};
  }

  template <class Copier>
  DEVICE void load(const Copier& copier, u32 stage, const Operands& operands, const Step& step) const {
    const Im2col& im2col = operands.b;
    const u32 to = stage + start_bytes;
    const int no_offset[3] = {};
    if constexpr (WGRAD)
      load_pixels<BTile>(copier, to, part, im2col, channel, find_pixel(im2col, step.k), no_offset);
    else if constexpr (BTile::MN_MAJOR)
      copier.template box<BTile>(to, part, channel, first_k + step.k, step.tap + tap);
    else copier.template box<BTile>(to, part, step.k, channel, step.tap + tap);
  }
};
