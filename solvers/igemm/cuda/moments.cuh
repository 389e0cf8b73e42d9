// Each channel's mean and squared distances from it, for a norm that reads this result: see moments.py.
//
// They are taken from the staged chunks, so they are of the rounded values that the norm will see. A transposing
// ldmatrix gives each quad of lanes two channels, whichever way the tile lies, so warps never have to meet.
#pragma once
#include "tile_epilogue.cuh"

template <class T>
struct Moments {
  static constexpr int CHANNEL_CHUNKS = SWAPPED ? ROW_BLOCKS : COLUMN_CHUNKS;
  u32 pivots[CHANNEL_CHUNKS] = {};    // a value of each of the two channels. Sums are of the distances from them
  float totals[CHANNEL_CHUNKS] = {};  // a quad's lanes hold one channel's sum and squares, and then the other's
  u32 has_pivots = 0;                 // a bit for each
  int count = 0;

  static DEVICE float half_of(u32 pair, int half) {
    if constexpr (is_same<T, BFloat16>) return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
    else return widen(T{u16(pair >> 16 * half)});
  }

  static DEVICE int first_channel() { return TileEpilogue::row_of(0); }  // in a chunk. The second is 8 further

  // 32 pixels. `stored` has a bit for each, and only counts if MASKED.
  template <bool MASKED>
  static DEVICE void add_pixels(u32 address, u32 stored, u32 pivot_pair, float (&sums)[2], float (&squares)[2]) {
    u32 pairs[2][4];
    load_matrices<true>(pairs[0], address), load_matrices<true>(pairs[1], address + 16);
    stored >>= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i)
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float distance = half_of(pairs[c][i / 2], i % 2) - half_of(pivot_pair, c);
        if (MASKED && !(stored >> (i / 2 * 8 + i % 2) & 1)) distance = 0;
        sums[c] += distance, squares[c] = fmaf(distance, distance, squares[c]);
      }
  }

  // A chunk's 64 lines are pixels.
  DEVICE void add(const TileEpilogue& epilogue, u32 number) {
    const int row_tile = number / COLUMN_CHUNKS, column_chunk = number % COLUMN_CHUNKS, lane = threadIdx.x % 32;
    const int channel_chunk = SWAPPED ? row_tile : column_chunk;
    const i64* const offsets = epilogue.table + (SWAPPED ? WARPGROUP_ROWS + 64 * column_chunk : 64 * row_tile);
    const char* const chunk = epilogue.staging + number % STAGED_CHUNKS * CHUNK_BYTES;
    const u32 low = __ballot_sync(~0u, is_stored(offsets[lane])), high = __ballot_sync(~0u, is_stored(offsets[32 + lane]));
    if (!(low | high) || (!SWAPPED && TILE_N % 64 && 64 * column_chunk + first_channel() >= TILE_N)) return;
    if (channel_chunk == 0) count += __popc(low) + __popc(high);
    u32 pivot_pair = pivots[0];
#pragma unroll
    for (int i = 1; i < CHANNEL_CHUNKS; ++i) pivot_pair = i == channel_chunk ? pivots[i] : pivot_pair;
    if (!(has_pivots >> channel_chunk & 1)) {
      const int line = low ? 31 - __clz(low) : 63 - __clz(high);
      const u16* const values = reinterpret_cast<const u16*>(chunk + line * PITCH_BYTES) + first_channel();
      pivot_pair = values[0] | u32(values[8]) << 16, has_pivots |= 1 << channel_chunk;
    }
    float sums[2] = {}, squares[2] = {};
    const u32 address = shared_address(chunk) + lane * PITCH_BYTES + threadIdx.x % 128 / 32 * 32;
    if ((low & high) == ~0u) {
      add_pixels<false>(address, low, pivot_pair, sums, squares);
      add_pixels<false>(address + 32 * PITCH_BYTES, high, pivot_pair, sums, squares);
    } else {
      add_pixels<true>(address, low, pivot_pair, sums, squares);
      add_pixels<true>(address + 32 * PITCH_BYTES, high, pivot_pair, sums, squares);
    }
    // Each exchange halves what a lane holds.
    const auto halved = [&](int bit, float first, float second) {
      return (lane & bit ? second : first) + __shfl_xor_sync(~0u, lane & bit ? first : second, bit);
    };
    const float sum = halved(2, sums[0], sums[1]), square = halved(2, squares[0], squares[1]);
    const float total = halved(1, sum, square);
#pragma unroll
    for (int i = 0; i < CHANNEL_CHUNKS; ++i)
      if (i == channel_chunk) pivots[i] = pivot_pair, totals[i] += total;
  }

  // Writes the sums, unless the warpgroup's next tile adds to them.
  DEVICE void end_tile(const TileEpilogue& epilogue, const Tile& tile) {
    const MomentPartials& to = epilogue.output.moments;
    int image = tile.a_start / ATile::EXTENT, in_image = take_digit(image, to.image_tiles);
    if (in_image + to.stride_tiles.value < to.image_tiles.value || image >= to.images) return;
    int split = take_digit(in_image, to.stride_tiles);
    if (!SWAPPED) split = split * TILE_WARPGROUPS + epilogue.first_row / WARPGROUP_ROWS;
    const int start = tile.b_start + (SWAPPED ? epilogue.first_row : 0), channels = epilogue.output.b_channels;
    const int second = threadIdx.x / 2 % 2, end = min(start + BIAS_ENTRIES, channels);
    if (image == 0 && start == 0 && threadIdx.x % 128 == 0) to.counts[split] = count;
#pragma unroll
    for (int i = 0; i < CHANNEL_CHUNKS; ++i) {
      const float squares = __shfl_xor_sync(~0u, totals[i], 1), shift = __fdividef(totals[i], max(count, 1));
      const int channel = start + 64 * i + first_channel() + 8 * second;
      if (threadIdx.x % 2 == 0 && channel < end)
        reinterpret_cast<Vector<float, 2>*>(to.sums)[(i64(image) * channels + channel) * to.splits + split] = {
            half_of(pivots[i], second) + shift, at_least(fmaf(-shift, totals[i], squares), 0.0f)};
    }
    *this = {};
  }
};
