// Both main loops' epilogue. Accumulators are scattered over threads, so a warpgroup stages them in shared
// memory, in chunks of 64 rows by up to 64 columns, and stores vectors from there. A chunk's lines run
// the way that the result does.
//
// A residual is copied into the chunks while the main loop runs, and the results then take its place.
// With two TILE_PHASES, the even pixels wait in chunks of their own, and a store takes from both phases.
#pragma once
#include "dispatch.cuh"
#include "output.cuh"

using Stored = Either<STORES_SUMS, Sum, Result>;
using Staged = Either<STORES_SUMS, Sum, Unrounded>;  // in registers, on its way to a chunk

constexpr int CHUNK_COLUMNS = TILE_N <= 32 ? TILE_N : 64;
constexpr int COLUMN_CHUNKS = (TILE_N + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS, CHUNKS = ROW_BLOCKS * COLUMN_CHUNKS;
constexpr int CHUNK_INNER = COLUMN_MAJOR ? 64 : CHUNK_COLUMNS, CHUNK_LINES = COLUMN_MAJOR ? CHUNK_COLUMNS : 64;
// The padding spreads a warp's writes over the banks.
constexpr int PITCH_BYTES = CHUNK_INNER * sizeof(Stored) + (sizeof(Stored) == 4 && !COLUMN_MAJOR ? 32 : 16);
constexpr int CHUNK_BYTES = CHUNK_LINES * PITCH_BYTES;
constexpr int STAGED_CHUNKS = STAGING_BYTES / CHUNK_BYTES - (TILE_PHASES - 1) * CHUNKS;
// At most 16 bytes, and a chunk has a vector for each of 128 threads.
constexpr int WIDEST_STORE = (sizeof(Stored) == 1 && TILE_N == 16 ? 8 : 16) / sizeof(Stored);
// stmatrix moves 16-bit values, so bytes go in pairs. That shuffles the 16 bytes of each line of a 16 x 16 block,
// which is cheap to undo where they are one store. A residual would arrive unshuffled.
constexpr bool SHUFFLES_BYTES = sizeof(Stored) == 1 && STORE_VECTOR == 16 && !RESIDUAL;
template <int VECTOR> using Moved = Either<SHUFFLES_BYTES, Vector<u32, 4>, Vector<Stored, VECTOR>>;
constexpr int TABLE_ENTRIES = WARPGROUP_ROWS + COLUMN_CHUNKS * CHUNK_COLUMNS;
constexpr int BIAS_ENTRIES = SWAPPED ? WARPGROUP_ROWS : TILE_N;
static_assert(TABLE_BYTES == TABLE_ENTRIES * 8 + (EPILOGUE_SCALES ? 8 : BIAS * 4) * BIAS_ENTRIES, "as the host plans");
static_assert(STAGING_BYTES % CHUNK_BYTES == 0 && CHUNKS % STAGED_CHUNKS == 0, "likewise");
static_assert(!RESIDUAL || STAGED_CHUNKS == CHUNKS, "a residual waits there whole");

struct TileEpilogue {
  const Output& output;
  i64* table;  // the rows' offsets, then the columns', then the biases or the channels' terms
  char* staging;
  int barrier;  // of this warpgroup
  int first_row;
  Result own_biases[(BIAS_ENTRIES + 127) / 128];  // loaded before the main loop and used after it, to hide the wait
  int terms_index = -1;  // the first of B whose terms are in the table

  DEVICE void synchronise() const { sync_threads(barrier, 128); }
  DEVICE Sum* biases() const { return reinterpret_cast<Sum*>(table + TABLE_ENTRIES); }
  DEVICE ChannelTerms* terms() const { return reinterpret_cast<ChannelTerms*>(table + TABLE_ENTRIES); }

  DEVICE char* chunk_of(u32 number, bool is_even_phase) const {
    return staging + (TILE_PHASES > 1 && is_even_phase ? STAGED_CHUNKS + number : number % STAGED_CHUNKS) * CHUNK_BYTES;
  }

  // Calls `load(staged, offset)` on this thread's vectors of a chunk, a batch at a time, and then
  // `store(staged, offset, loaded)` on that batch. So a batch's loads are in flight together.
  template <int VECTOR, int MAX_IN_BATCH, class Load, class Store>
  DEVICE void move_chunk(u32 number, Load load, Store store) const {
    using StoredVector = Moved<VECTOR>;
    // A thread keeps its place in a line and goes from line to line, or with STORES_ACROSS_LINES the other way round.
    constexpr int LANES = STORES_ACROSS_LINES ? 128 / CHUNK_LINES : TILE_PHASES * CHUNK_INNER / VECTOR;
    constexpr int TURNS = TILE_PHASES * CHUNK_LINES * CHUNK_INNER / VECTOR / 128;
    constexpr int STEP = STORES_ACROSS_LINES ? LANES * VECTOR : 128 / LANES;
    constexpr int STEP_BYTES = STEP * (STORES_ACROSS_LINES ? sizeof(Stored) : PITCH_BYTES);
    constexpr int BATCH = TURNS < MAX_IN_BATCH ? TURNS : MAX_IN_BATCH;
    const int row = number / COLUMN_CHUNKS * 64, column = WARPGROUP_ROWS + number % COLUMN_CHUNKS * CHUNK_COLUMNS;
    const int inner = threadIdx.x % LANES * VECTOR / TILE_PHASES, line = threadIdx.x % 128 / LANES;
    const bool is_odd = threadIdx.x * VECTOR % TILE_PHASES;
    const int inner_entry = (COLUMN_MAJOR ? row : column) + inner, line_entry = (COLUMN_MAJOR ? column : row) + line;
    i64 kept_offset = table[STORES_ACROSS_LINES ? line_entry : inner_entry];
    if (TILE_PHASES > 1) kept_offset = in_phase(kept_offset, is_odd);
    char* const own = chunk_of(number, !is_odd) + line * PITCH_BYTES + inner * sizeof(Stored);
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += BATCH) {
      const i64* const entries = table + (STORES_ACROSS_LINES ? inner_entry : line_entry) + turn * STEP;
      const auto staged = [&](int i) { return reinterpret_cast<StoredVector*>(own + (turn + i) * STEP_BYTES); };
      i64 offsets[BATCH];
      StoredVector loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) loaded[i] = load(staged(i), offsets[i] = entries[i * STEP] + kept_offset);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) store(staged(i), offsets[i], loaded[i]);
    }
  }

  template <class Body>
  DEVICE void with_store_vector(Body body) const {
    if constexpr (STORE_VECTOR > 0) body(Constant<STORE_VECTOR>());
    else with_width<WIDEST_STORE>(output.store_vector, body);
  }

  template <int VECTOR>
  DEVICE void fetch_residual(u32 number) const {
    using StoredVector = Moved<VECTOR>;
    constexpr bool IS_ASYNC = sizeof(StoredVector) >= 4;  // the least that cp.async copies
    const auto load = [&](StoredVector* staged, i64 offset) {
      const auto* from = reinterpret_cast<const StoredVector*>(output.epilogue.residual + unmarked(offset));
      if constexpr (IS_ASYNC) copy_async<sizeof(StoredVector)>(shared_address(staged), from, is_stored(offset));
      return !IS_ASYNC && is_stored(offset) ? *from : StoredVector{};
    };
    // Plain loads are waited for, batch by batch, so they go in larger ones.
    move_chunk<VECTOR, IS_ASYNC ? 8 : 32>(number, load, [](StoredVector* staged, i64, const StoredVector& loaded) {
      if (!IS_ASYNC) *staged = loaded;
    });
  }

  // A shuffled line holds columns 0 1 8 9 2 3 10 11 and so on, or if COLUMN_MAJOR rows 0 8 1 9 2 10 3 11.
  static DEVICE Vector<u32, 4> unshuffled(const Vector<u32, 4> line) {
    constexpr u32 LOW = COLUMN_MAJOR ? 0x6420 : 0x5410, HIGH = COLUMN_MAJOR ? 0x7531 : 0x7632;
    Vector<u32, 4> ordered;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ordered.values[i] = __byte_perm(line.values[i % 2 * 2], line.values[i % 2 * 2 + 1], i < 2 ? LOW : HIGH);
      pin(ordered.values[i]);  // or the load would follow this into the branch around its store, and be waited for
    }
    return ordered;
  }

  template <int VECTOR>
  static DEVICE Vector<Stored, VECTOR> interleaved(const void* even, int to_odd_bytes) {
    Vector<Stored, VECTOR> pixels;
#pragma unroll
    for (int phase = 0; phase < 2; ++phase) {
      const char* const from = static_cast<const char*>(even) + phase * to_odd_bytes;
      const auto half = load_vector<Stored, VECTOR / 2>(reinterpret_cast<const Stored*>(from));
#pragma unroll
      for (int i = 0; i < VECTOR / 2; ++i) pixels.values[2 * i + phase] = half.values[i];
    }
    return pixels;
  }

  template <int VECTOR>
  DEVICE void store_chunk(u32 number) const {
    using StoredVector = Moved<VECTOR>;
    Stored* const result = reinterpret_cast<Stored*>(output.result);
    const auto store = [&](StoredVector*, i64 offset, const StoredVector& loaded) {
      if (is_stored(offset)) *reinterpret_cast<StoredVector*>(result + unmarked(offset)) = loaded;
    };
    const int to_odd_bytes = chunk_of(number, false) - chunk_of(number, true);
    const auto load = [&](StoredVector* staged, i64) {
      if constexpr (SHUFFLES_BYTES) return unshuffled(*staged);
      else if constexpr (TILE_PHASES > 1 && VECTOR > 1) return interleaved<VECTOR>(staged, to_odd_bytes);
      else return *staged;
    };
    move_chunk<VECTOR, (VECTOR > 2 ? 4 : 8)>(number, load, store);  // wide vectors fill the registers sooner
  }

  // Comes before the main loop, which then hides its loads.
  // `stored_warps` has a bit for each of the warpgroup's warps whose rows this block stores.
  DEVICE void prepare(const Tile& tile, u32 stored_warps = 0xf) {
#pragma unroll
    for (int i = 0; BIAS && 128 * i < BIAS_ENTRIES; ++i) {
      const int index = tile.b_start + (SWAPPED ? first_row : 0) + 128 * i + int(threadIdx.x % 128);
      own_biases[i] = output.epilogue.bias[result_channel(output, tile, index)];
    }
    synchronise();
#pragma unroll
    for (int first = 0; first < TABLE_ENTRIES; first += 128) {
      const int entry = first + threadIdx.x % 128;
      const bool is_row = entry < WARPGROUP_ROWS;
      const int index = is_row ? first_row + entry : entry - WARPGROUP_ROWS;
      const bool is_unused = is_row ? CLUSTER_SPLIT && !(stored_warps >> entry / 16 % 4 & 1) : index >= TILE_N;
      if (entry < TABLE_ENTRIES)
        table[entry] = is_unused           ? OUTSIDE
                       : is_row != SWAPPED ? a_offset(output, tile, tile.a_start + index)
                                           : b_offset(output, tile, tile.b_start + index);
    }
    if constexpr (RESIDUAL) {
      synchronise();
      with_store_vector([&](auto vector) {
        constexpr int VECTOR = TILE_PHASES > 1 ? 1 : decltype(vector)::VALUE;  // neighbours go to different chunks
#pragma unroll 1
        for (u32 number = 0; number < CHUNKS; ++number) fetch_residual<VECTOR>(number);
      });
      commit_copies();
    }
  }

  // A norm has too many values to carry through the main loop as a bias is. They are asked for before `prepare`,
  // and become the table's terms after it, while the first operands are on their way.
  struct RequestedTerms {
    bool are_new = false;  // a block's next tile often has the same channels
    ChannelValues values[(BIAS_ENTRIES + 127) / 128];
  };

  DEVICE RequestedTerms request_terms(const Tile& tile) {
    RequestedTerms requested;
    const int start = tile.b_start + (SWAPPED ? first_row : 0);
    const int index = tile.gemm * output.b_channels + min(start, output.b_channels - 1);
    if (EPILOGUE_SCALES && index != terms_index) {
      requested.are_new = true, terms_index = index;
#pragma unroll
      for (int i = 0; 128 * i < BIAS_ENTRIES; ++i) {
        const int entry = min(128 * i + int(threadIdx.x % 128), BIAS_ENTRIES - 1);
        requested.values[i].load(output.epilogue.channels, result_channel(output, tile, start + entry));
      }
    }
    return requested;
  }

  DEVICE void keep_terms(const RequestedTerms& requested) const {
    if (!requested.are_new) return;
#pragma unroll
    for (int i = 0; 128 * i < BIAS_ENTRIES; ++i)
      if (128 * i + threadIdx.x % 128 < BIAS_ENTRIES)
        terms()[128 * i + threadIdx.x % 128] = requested.values[i].terms(output.epilogue.channels);
  }

  // A thread's eight elements of its warp's 16 x 16 block: four pairs along a row.
  static DEVICE int row_of(int element) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + (element & 2) * 4; }
  static DEVICE int column_of(int element) { return (element & 4) * 2 + threadIdx.x % 4 * 2 + element % 2; }

  // The address that this lane gives to ldmatrix or stmatrix, for the block at `column` of a chunk.
  static DEVICE u32 matrices_address(const char* chunk, int column) {
    const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + (lane & 8);
    column += lane / 16 * 8;
    const int line = (COLUMN_MAJOR ? column : row) + lane % 8, inner = COLUMN_MAJOR ? row : column;
    return shared_address(chunk) + line * PITCH_BYTES + inner * 2;
  }

  static DEVICE Stored* place_of(char* chunk, int column, int element) {
    constexpr int BYTES = sizeof(Stored);
    const int row = row_of(element);
    column += column_of(element);
    return reinterpret_cast<Stored*>(
        chunk + (COLUMN_MAJOR ? column * PITCH_BYTES + row * BYTES : row * PITCH_BYTES + column * BYTES));
  }

  template <class T>
  static DEVICE void add_block(char* chunk, int column, Staged (&values)[8]) {
    u32 pairs[4];
    if constexpr (sizeof(T) == 2) load_matrices<COLUMN_MAJOR>(pairs, matrices_address(chunk, column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (sizeof(T) == 2) values[i] += widen(T{u16(pairs[i / 2] >> i % 2 * 16)});
      else values[i] += widen(*place_of(chunk, column, i));
    }
  }

  template <class T>
  static DEVICE void write_block(char* chunk, int column, const Staged (&values)[8]) {
    if constexpr (sizeof(T) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      store_matrices<COLUMN_MAJOR>(matrices_address(chunk, column), pairs);
    } else if constexpr (sizeof(T) == 1 && SHUFFLES_BYTES) {
      // The distances among a thread's elements: within a pair of bytes, a word, and to its other word.
      constexpr int BYTE = COLUMN_MAJOR ? 2 : 1, HALF = COLUMN_MAJOR ? 1 : 4, WORD = COLUMN_MAJOR ? 4 : 2;
      u32 words[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Staged* const own = values + i * WORD;
        words[i] = round_word<T>(own[0], own[BYTE], own[HALF], own[HALF + BYTE]);
      }
      const int row = threadIdx.x % 128 / 32 * 16;
      const int line = (COLUMN_MAJOR ? column : row) + threadIdx.x % 16, inner = COLUMN_MAJOR ? row : column;
      store_matrices<COLUMN_MAJOR>(shared_address(chunk) + line * PITCH_BYTES + inner, words);
    } else if constexpr (sizeof(T) == 1 && COLUMN_MAJOR) {  // a pair is rounded by one instruction
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const u32 pair = round_bytes<T>(values[i], values[i + 1]);
        *place_of(chunk, column, i) = from_bits<T>(pair), *place_of(chunk, column, i + 1) = from_bits<T>(pair >> 8);
      }
    } else {
      constexpr int RUN = COLUMN_MAJOR ? 1 : 2;
#pragma unroll
      for (int i = 0; i < 8; i += RUN) store_narrowed<RUN>(place_of(chunk, column, i), values + i);
    }
  }

  // Those of a thread's two rows, or of its two pairs of columns.
  struct BlockTerms {
    Vector<ChannelTerms, 2> pairs[2];

    DEVICE const ChannelTerms& of(int element) const {
      return SWAPPED ? pairs[0].values[element / 2 % 2] : pairs[element / 4].values[element % 2];
    }
  };

  DEVICE BlockTerms block_terms(int row_tile, int column) const {
    if constexpr (SWAPPED) return {{{terms()[64 * row_tile + row_of(0)], terms()[64 * row_tile + row_of(2)]}}};
    const ChannelTerms* const first = terms() + column + column_of(0);
    return {{load_vector<ChannelTerms, 2>(first), load_vector<ChannelTerms, 2>(first + 8)}};
  }

  DEVICE void stage_chunk(int number, const Accumulators& sums, bool is_even_phase = false) const {
    const int row_tile = number / COLUMN_CHUNKS, first_column = number % COLUMN_CHUNKS * CHUNK_COLUMNS;
    char* const chunk = chunk_of(number, is_even_phase);
    BlockTerms scaling;
    if (EPILOGUE_SCALES) scaling = block_terms(row_tile, first_column);
#pragma unroll
    for (int column = 0; column < CHUNK_COLUMNS && first_column + column < TILE_N; column += 16) {
      Staged values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = sums[row_tile][(first_column + column) / 2 + i];
        if (BIAS) values[i] += biases()[SWAPPED ? 64 * row_tile + row_of(i) : first_column + column + column_of(i)];
        if (EPILOGUE_SCALES) values[i] = scaling.of(i).applied_to(values[i]);
      }
      // The next block's are loaded here, since the compiler moves no load above this block's stores.
      if (EPILOGUE_SCALES && !SWAPPED && column + 16 < CHUNK_COLUMNS && first_column + column + 16 < TILE_N)
        scaling = block_terms(row_tile, first_column + column + 16);
      if (EPILOGUE_LATE_RESIDUAL) activate<8>(ACTIVATION, output.epilogue.negative_slope, values);
      if (RESIDUAL) add_block<Stored>(chunk, column, values);
      if (!EPILOGUE_LATE_RESIDUAL) activate<8>(ACTIVATION, output.epilogue.negative_slope, values);
      write_block<Stored>(chunk, column, values);
    }
  }

  // Registers need constant indices, so this spells out every chunk, and stages those from `first` on. A loop
  // would not do: the compiler may put `first` in place of its counter, and the sums then go to local memory.
  template <int NUMBER = 0>
  DEVICE void stage_chunks(u32 first, const Accumulators& sums) const {
    if (NUMBER / STAGED_CHUNKS * STAGED_CHUNKS == first) stage_chunk(NUMBER, sums);
    if constexpr (NUMBER + 1 < CHUNKS) stage_chunks<NUMBER + 1>(first, sums);
  }

  // What `prepare` asked for is in shared memory after the next barrier.
  DEVICE void finish_loads() const {
#pragma unroll
    for (int i = 0; BIAS && 128 * i < BIAS_ENTRIES; ++i)
      if (128 * i + threadIdx.x % 128 < BIAS_ENTRIES) biases()[128 * i + threadIdx.x % 128] = widen(own_biases[i]);
    if (RESIDUAL) await_copies<0>();
  }

  // Leaves the sums zero, for the odd phase.
  DEVICE void keep_even_phase(Accumulators& sums) const {
    finish_loads();
    if (BIAS || EPILOGUE_SCALES || RESIDUAL) synchronise();
#pragma unroll
    for (int number = 0; number < CHUNKS; ++number) stage_chunk(number, sums, true);
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS * TILE_N / 2; ++i) sums[i % ROW_BLOCKS][i / ROW_BLOCKS] = 0;
  }

  // The loop stays rolled to keep the code small.
  DEVICE void store(const Accumulators& sums) const {
    if (TILE_PHASES == 1) finish_loads();
#pragma unroll 1
    for (u32 first = 0; first < CHUNKS; first += STAGED_CHUNKS) {
      if (first || BIAS || EPILOGUE_SCALES || RESIDUAL) synchronise();
      stage_chunks(first, sums);
      synchronise();
      with_store_vector([&](auto vector) {
        constexpr int VECTOR = decltype(vector)::VALUE;
#pragma unroll(STAGED_CHUNKS > 1 && (STORE_VECTOR || VECTOR == WIDEST_STORE) ? 2 : 1)
        for (u32 number = 0; number < STAGED_CHUNKS; ++number) store_chunk<VECTOR>(first + number);
      });
    }
  }
};
