// Which boxes of the operands a step needs. A Copier moves them, with three methods:
//   takes_windows(walk)                               whether the operand comes in windows, or in boxes
//   box<Layout>(to, part, inner, middle, outer)       a plain box of a tensor with three axes
//   window<Layout>(to, walk, channel, pixel, offset)  a run of pixels, each shifted by a tap's offset
#pragma once
#include "schedule.cuh"

// How the GEMM's pixels fall on an activation. `rank` counts a window's axes, and is 0 for plain boxes.
struct Walk {
  Divisor plane, width, height;
  int rank, lower[3], step[3];
};

struct Operands {
  Walk image, matrix;
  int image_bundle_channels, matrix_bundle_channels;
  // When reducing over pixels, the image's index is (tap, channel), with these radices.
  Divisor tap_channels, width_taps, height_taps;
  int depth_taps, matrix_channels, matrix_bundle_depth;
};

struct Pixel {
  int number, image, position;
  int start[3];  // of its window
};

DEVICE Pixel find_pixel(const Walk& walk, int number) {
  Pixel pixel = {number, number};
  int rest = pixel.position = take_digit(pixel.image, walk.plane);
  pixel.start[2] = take_digit(rest, walk.width) * walk.step[2] + walk.lower[2];
  pixel.start[1] = take_digit(rest, walk.height) * walk.step[1] + walk.lower[1];
  pixel.start[0] = rest * walk.step[0] + walk.lower[0];
  return pixel;
}

template <class Layout, class Copier>
DEVICE void load_activation(const Copier& copier, u32 to, int part, const Walk& walk, int channel,
                            const Pixel& pixel, const int (&offset)[3]) {
  constexpr bool ROWS_ARE_PIXELS = REDUCE == (Layout::SLAB > 0);
  if constexpr (!ROWS_ARE_PIXELS) copier.template box<Layout>(to, part, pixel.position, channel, pixel.image);
  else if (copier.takes_windows(walk)) copier.template window<Layout>(to, walk, channel, pixel, offset);
  else copier.template box<Layout>(to, part, channel, pixel.position, pixel.image);
}

// One box of the image. `of` works out what all steps of a tile have in common. A box that lies wholly
// outside the result is not needed, as nothing that it goes into is stored.
struct ImageBox {
  static constexpr int COUNT = ImageTile::BOXES, BYTES = ImageTile::BOX_BYTES;
  bool is_needed;
  u32 start_bytes;
  int channel, offset[3];
  Pixel pixel;

  static DEVICE ImageBox of(const Operands& operands, const Schedule& schedule, const Tile& tile, int number) {
    ImageBox box = {true, u32(number * BYTES), tile.bundle * operands.image_bundle_channels};
    if constexpr (REDUCE) {
      int tap = tile.image / WIDTH_TAPS + number * IMAGE_SLAB;
      box.channel += take_digit(tap, operands.tap_channels);
      box.offset[2] = take_digit(tap, operands.width_taps) * schedule.axes[2].offset_step;
      box.offset[1] = take_digit(tap, operands.height_taps) * schedule.axes[1].offset_step;
      box.offset[0] = tap * schedule.axes[0].offset_step;
      box.is_needed = tap < operands.depth_taps;
    } else {
      box.pixel = find_pixel(operands.image, tile.image + number * IMAGE_SLAB);
    }
    return box;
  }

  template <class Copier>
  DEVICE void load(const Copier& copier, u32 stage, const Operands& operands, const Step& step) const {
    const Walk& walk = operands.image;
    const u32 to = stage + start_bytes;
    if constexpr (REDUCE) load_activation<ImageTile>(copier, to, 0, walk, channel, find_pixel(walk, step.depth), offset);
    else load_activation<ImageTile>(copier, to, 0, walk, channel + step.depth, pixel, step.offset);
  }
};

struct MatrixBox {
  static constexpr int COUNT = STEP_TAPS * PARTS * MatrixTile::BOXES, BYTES = MatrixTile::BOX_BYTES;
  bool is_needed;
  u32 start_bytes;
  int part, channel, tap, first_depth;

  static DEVICE MatrixBox of(const Operands& operands, const Schedule& schedule, const Tile& tile, u32 number) {
    const int slab = number % MatrixTile::BOXES, part = number / MatrixTile::BOXES % PARTS;
    const int width_tap = STEP_TAPS > 1 ? number / MatrixTile::BOXES / PARTS : 0;
    const int channel = tile.matrix + slab * MATRIX_SLAB;
    return {!slab || channel < operands.matrix_channels, matrix_start(width_tap, part) + slab * BYTES, part,
            tile.bundle * operands.matrix_bundle_channels + channel, width_tap * schedule.axes[2].tap_step,
            tile.bundle * operands.matrix_bundle_depth};
  }

  template <class Copier>
  DEVICE void load(const Copier& copier, u32 stage, const Operands& operands, const Step& step) const {
    const Walk& walk = operands.matrix;
    const u32 to = stage + start_bytes;
    const int no_offset[3] = {};
    if constexpr (REDUCE)
      load_activation<MatrixTile>(copier, to, part, walk, channel, find_pixel(walk, step.depth), no_offset);
    else if constexpr (MATRIX_SLAB > 0) copier.template box<MatrixTile>(to, part, channel, first_depth + step.depth, step.tap + tap);
    else copier.template box<MatrixTile>(to, part, step.depth, channel, step.tap + tap);
  }
};
