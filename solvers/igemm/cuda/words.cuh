// Planes that TMA cannot address, such as 14 x 14 or 7 x 7, copied by a warpgroup in words of WORD_BYTES.
//
// A tile's row is 128 bytes of one channel, and runs on from one image into the next. With ODD_PLANES, every
// odd channel starts in the middle of a word. The GEMM then sees each plane padded by a pixel. An odd row is
// copied from one pixel earlier, where a word starts, and then shifted back in shared memory.
#pragma once
#include "tiles.cuh"

// Dense planes of `lines` lines, which the GEMM sees padded to `padded_line`.
struct Planes {
  const Element* start;
  int images, channels, plane, line;
  Divisor padded_line, lines;
};

constexpr int STAGE_SPILL_BYTES = SWIZZLE_PERIOD_BYTES;  // after a stage's tiles: one more word for each odd row

// Each of four warps takes a `quarter` of a box: the same two rows out of every eight, which swizzle alike.
template <class Layout>
struct WordBox {
  static constexpr int WORD = WORD_BYTES / sizeof(Element), LANES = 128 / WORD_BYTES;
  static constexpr int ROW_OCTETS = Layout::BOX_ROWS / 8, SPILL_BYTES = 4 * ROW_OCTETS * 4;
  static constexpr int OCTET_BYTES = 8 * 128;

  const Planes& planes;
  u32 start, spill;  // the box, and its odd rows' last words
  int first_pixel, first_channel;

  DEVICE u32 word_address(int quarter, int parity, int word) const {
    return start + Layout::swizzle((2 * quarter + parity) * 128 + word * WORD_BYTES);
  }

  // Sets a pixel's address in this channel, and says whether it exists.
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
      for (u32 octet = 0; octet < ROW_OCTETS; ++octet)
        copy_async<WORD_BYTES>(word_address(quarter, parity + lane / LANES, word) + OCTET_BYTES * octet,
                               from + u64(plane_bytes) * (8 * octet), int(8 * octet + parity) < rows);
    if (ODD_PLANES && lane < ROW_OCTETS) {
      const int odd_channel = channel + 1 + 8 * lane;
      const bool exists = find(first_pixel + LANES * WORD, odd_channel, from) & odd_channel < planes.channels;
      copy_async<4>(spill + (quarter * ROW_OCTETS + lane) * 4, from - 2, exists);
    }
  }

  // TF32 needs dy K-major, and a word is one element, so the copies can transpose it from channels last. A warp takes
  // eight pixels, the even ones first: A's fragments then take rows that meet every bank once (tiles.cuh).
  DEVICE void copy_transposed(int quarter) const {
    constexpr int CHANNEL_LANES = 16;  // more would collide in the banks, and fewer read more cache lines
    const int own_row = threadIdx.x % CHANNEL_LANES, rows = planes.channels - first_channel - own_row;
#pragma unroll
    for (int turn = 0; turn < CHANNEL_LANES / 4; ++turn) {
      const int k = turn * (32 / CHANNEL_LANES) + threadIdx.x % 32 / CHANNEL_LANES;
      const int pixel = first_pixel + 8 * quarter + k % 4 * 2 + k / 4;
      const Element* const from = planes.start + i64(pixel) * planes.channels + first_channel + own_row;
      const u32 to = start + Layout::swizzle(own_row * 128 + (8 * quarter + k) * 4);
      const int own_rows = pixel < planes.images * planes.plane ? rows : 0;
#pragma unroll
      for (int row = 0; row < Layout::BOX_ROWS; row += CHANNEL_LANES)
        copy_async<4>(to + row * 128, from + row, row < own_rows);
    }
  }

  // Shifts the odd rows back by a pixel. The padding pixel must be zero where pixels are summed, in WGRAD.
  DEVICE void realign(int quarter) const {
    const int lane = threadIdx.x % 32;
    int pixel = first_pixel + 2 * lane;
    const bool is_padded = WGRAD && take_digit(pixel, planes.padded_line) + 1 == planes.line;
    u32* const odd = shared_pointer<u32>(word_address(quarter, 1, lane));
    u16* const even = shared_pointer<u16>(word_address(quarter, 0, lane));
    const u32* const spilled = shared_pointer<u32>(spill) + quarter * ROW_OCTETS;
    const u32* const next = lane < 31 ? shared_pointer<u32>(word_address(quarter, 1, lane + 1)) : spilled;
    constexpr int BATCH = ROW_OCTETS % 8 ? ROW_OCTETS % 4 ? 2 : 4 : 8;
#pragma unroll
    for (int first = 0; first < ROW_OCTETS; first += BATCH) {
      u32 words[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 following = is_padded ? 0 : next[(first + i) * (lane < 31 ? OCTET_BYTES / 4 : 1)];
        words[i] = odd[(first + i) * (OCTET_BYTES / 4)] >> 16 | following << 16;
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        odd[(first + i) * (OCTET_BYTES / 4)] = words[i];
        if (is_padded) even[(first + i) * (OCTET_BYTES / 2) + 1] = 0;
      }
    }
  }
};
