// Planes that TMA cannot address, such as 14 x 14 or 7 x 7, copied by a warpgroup in words of WORD_BYTES.
//
// A tile's row is 128 bytes of one channel, and runs on from one image into the next. With ODD_PLANES
// every other channel starts in the middle of a word. Planes are then padded by a pixel, and the odd
// rows land one pixel late and are straightened in place.
#pragma once
#include "tiles.cuh"

// Dense planes of `lines` lines, which the GEMM sees padded to `padded_line`.
struct Planes {
  const Element* start;
  int images, channels, plane, line;
  Divisor padded_line, lines;
};

// Of every eight rows, a `quarter` of the box has two neighbours, so its place in the swizzle is fixed.
template <class Layout>
struct WordBox {
  static constexpr int WORD = WORD_BYTES / sizeof(Element), LANES = 128 / WORD_BYTES;
  static constexpr int ROW_GROUPS = Layout::BOX_ROWS / 8, SPILL_BYTES = 4 * ROW_GROUPS * 4;

  const Planes& planes;
  u32 start, spill;  // the latter holds the word after each odd row
  int first_pixel, first_channel;

  DEVICE u32 word_address(int quarter, int parity, int word) const {
    return start + Layout::swizzle((2 * quarter + parity) * 128 + word * WORD_BYTES);
  }

  // Sets where a pixel is in this channel, unless it is padding.
  DEVICE bool find(int pixel, int channel, const char*& address) const {
    const int position = take_digit(pixel, planes.padded_line), line = take_digit(pixel, planes.lines);
    const i64 plane = i64(pixel) * planes.channels + channel;
    address = reinterpret_cast<const char*>(planes.start + plane * planes.plane + (line * planes.line + position));
    return pixel < planes.images & position < planes.line;
  }

  DEVICE void copy(int quarter) const {
    static_assert(Layout::ROW_BYTES == 128 && (!ODD_PLANES || WORD_BYTES == 4), "a row is one warp's words");
    const int lane = threadIdx.x % 32, word = lane % LANES, channel = first_channel + 2 * quarter + lane / LANES;
    const u32 plane_bytes = planes.plane * sizeof(Element);
    const char* from;
    const int rows = find(first_pixel + word * WORD, channel, from) ? planes.channels - channel : 0;
#pragma unroll
    for (int parity = 0; parity < LANES / 16; ++parity, from += plane_bytes - 2 * ODD_PLANES)
#pragma unroll
      for (u32 group = 0; group < ROW_GROUPS; ++group)
        copy_async<WORD_BYTES>(word_address(quarter, parity + lane / LANES, word) + 1024 * group,
                                  from + u64(plane_bytes) * (8 * group), int(8 * group + parity) < rows);
    if (ODD_PLANES && lane < ROW_GROUPS) {
      const int odd_channel = channel + 1 + 8 * lane;
      const bool exists = find(first_pixel + LANES * WORD, odd_channel, from) & odd_channel < planes.channels;
      copy_async<4>(spill + (quarter * ROW_GROUPS + lane) * 4, from - 2, exists);
    }
  }

  // A plane's padding pixel only needs to be zero where pixels are summed.
  DEVICE void straighten(int quarter) const {
    const int lane = threadIdx.x % 32;
    int pixel = first_pixel + 2 * lane;
    const bool is_padded = REDUCE && take_digit(pixel, planes.padded_line) + 1 == planes.line;
    u32* const odd = shared_pointer<u32>(word_address(quarter, 1, lane));
    u16* const even = shared_pointer<u16>(word_address(quarter, 0, lane));
    const u32* const spilled = shared_pointer<u32>(spill) + quarter * ROW_GROUPS;
    const u32* const next = lane < 31 ? shared_pointer<u32>(word_address(quarter, 1, lane + 1)) : spilled;
    constexpr int BATCH = ROW_GROUPS % 8 ? ROW_GROUPS % 4 ? 2 : 4 : 8;
#pragma unroll
    for (int first = 0; first < ROW_GROUPS; first += BATCH) {
      u32 words[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 following = is_padded ? 0 : next[(first + i) * (lane < 31 ? 256 : 1)];
        words[i] = odd[(first + i) * 256] >> 16 | following << 16;
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        odd[(first + i) * 256] = words[i];
        if (is_padded) even[(first + i) * 512 + 1] = 0;
      }
    }
  }
};
