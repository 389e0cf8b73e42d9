// The warps that fill the Hopper kernel's pipeline: by TMA, or in words where TMA cannot.
#pragma once
#include "pipeline.cuh"

constexpr bool COPIES_WORDS = A_IN_WORDS || B_IN_WORDS;
// Up to two warps load each operand, as one thread is too slow to issue many boxes.
constexpr int A_WARPS = A_IN_WORDS || SLABS ? 0 : ABox::COUNT > 1 ? 2 : 1;
constexpr int B_WARPS = B_IN_WORDS || GATHERS_B ? 0 : BBox::COUNT > 1 && !TRANSPOSED_PIXELS ? 2 : 1;
constexpr int PUBLISHING_WARPS = 2 * (A_IN_WORDS + B_IN_WORDS);
// As a rule one lane arrives at a barrier for its warp. Lanes that touch a stage between two cp.async copies
// each arrive for themselves: one arrival after __syncwarp() would do, but racecheck could not confirm it.
constexpr int PUBLISHING_LANES = ODD_PLANES ? 32 : 1;
constexpr bool LANES_RELEASE = COPIES_WORDS && A_IN_REGISTERS;
constexpr int FULL_ARRIVALS = A_WARPS + B_WARPS + PUBLISHING_WARPS * PUBLISHING_LANES;

// An operand that the packing pass does not write can be loaded while that pass still runs.
DEVICE void await_operand(bool is_ready) {
  if (is_ready) rely_on_predecessor_having_waited();
  else await_predecessor();
}

template <class Body>
DEVICE void for_each_step(const Params& p, Pipeline& pipeline, const Tile& tile, Body body) {
#pragma unroll 1
  for (int part = 0; part < TILE_PHASES; ++part) {
    const Tile phase = part ? find_tile(p.schedule, p.phases, tile.number, part) : tile;
    Step step = Step::first(p.schedule, phase);
#pragma unroll 1
    for (int left = phase.steps; left > 0; --left, step.advance(p.schedule, phase), pipeline.advance()) body(step);
  }
}

template <int TARGET>
struct TmaCopier {
  const TensorMap* parts;
  u32 barrier;

  DEVICE bool is_im2col(const Im2col& im2col) const { return im2col.rank; }

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    bulk_load_box<TARGET>(to, parts + part, barrier, inner, middle, outer);
  }

  template <class Layout>
  DEVICE void im2col_box(u32 to, const Im2col& im2col, int channel, const Pixel& pixel, const int (&offset)[3]) const {
    bulk_load_pixels<TARGET>(to, parts, barrier, im2col.rank, channel, pixel.image, pixel.start, offset);
  }
};

// One thread of each of WARPS warps loads its share of an operand's boxes. With MULTICAST, a cluster's blocks take the
// stages in turn.
template <class Box, int WARPS, bool MULTICAST>
DEVICE void load_boxes(const Params& p, const TensorMap* parts, Pipeline pipeline, Tile tile, int first_box) {
  constexpr int MAX_BOXES = WARPS > 1 ? (Box::COUNT + 1) / 2 : Box::COUNT;
  int number = blockIdx.x;
  do {
    Box boxes[MAX_BOXES];
    int count = 0;
#pragma unroll
    for (int i = 0; i < MAX_BOXES; ++i) {
      const int box = WARPS > 1 ? 2 * i + first_box : i;
      boxes[i] = Box::of(p.operands, p.schedule, tile, box);
      boxes[i].is_needed &= box < Box::COUNT && (WGRAD || is_same<Box, ABox> || number < p.b_loading_tiles);
      count += boxes[i].is_needed;
    }
    for_each_step(p, pipeline, tile, [&](const Step& step) {
      await_barrier(pipeline.empty(), pipeline.parity ^ 1);
      arrive_expecting(pipeline.full(), count * Box::BYTES);
      if (MULTICAST && pipeline.stage % 2 != blockIdx.x % 2) return;
      const TmaCopier<MULTICAST ? TO_BOTH_BLOCKS : TO_BLOCK> copier = {parts, pipeline.full()};
#pragma unroll
      for (int i = 0; i < MAX_BOXES; ++i)
        if (boxes[i].is_needed) boxes[i].load(copier, pipeline.tiles(), p.operands, step);
    });
  } while (next_tile(p, number, tile));
}

// Calls `visit` on those boxes of a stage that are planes in words.
template <class Visit>
DEVICE void visit_word_boxes(const Params& p, u32 stage, const Tile& tile, const Step& step, Visit visit) {
  using AWords = WordBox<ATile>;
  const u32 spill = stage + TILES_BYTES;
  if constexpr (A_IN_WORDS && !WINDOW_WORD_BYTES) {
    const int channel = tile.gemm * p.operands.a_gemm_channels + (WGRAD ? tile.a_start : step.k);
#pragma unroll
    for (int box = 0; box < ATile::BOXES; ++box)
      visit(AWords{p.a_planes, stage + box * ATile::BOX_BYTES, spill + box * AWords::SPILL_BYTES,
                   WGRAD ? step.k : tile.a_start + box * A_ATOM_WIDTH, channel});
  }
  if constexpr (B_IN_WORDS)
    visit(WordBox<BTile>{p.b_planes, stage + b_tile_start(0, 0), spill + AWords::SPILL_BYTES, step.k,
                         tile.gemm * p.operands.b_gemm_channels + tile.b_start});
}

DEVICE void copy_words(const Params& p, Pipeline pipeline, Tile tile, int quarter) {
  await_operand(A_IN_WORDS ? p.a_is_ready : p.b_is_ready);
  Either<(WINDOW_WORD_BYTES > 0), WindowCopier<ATile, WINDOW_WORD_BYTES>, NoWindows> windows = {p.windows, quarter};
  int number = blockIdx.x;
  do {
    windows.start_tile(tile);
    for_each_step(p, pipeline, tile, [&](const Step& step) {
      await_barrier(pipeline.empty(), pipeline.parity ^ 1);
      windows.copy(pipeline.tiles(), step);
      visit_word_boxes(p, pipeline.tiles(), tile, step, [&](const auto& box) {
        if constexpr (B_WORDS_TRANSPOSE) box.copy_transposed(quarter);
        else box.copy(quarter);
      });
      arrive_once_copied(pipeline.landed());
    });
  } while (next_tile(p, number, tile));
  commit_copies();
  await_copies<0>();
}

// wgmma only sees the words after a proxy fence. In a copying warp that fence would also wait for the later
// stages' copies, so other warps do it.
DEVICE void publish_words(const Params& p, Pipeline pipeline, Tile tile, int first_quarter) {
  int number = blockIdx.x;
  do {
    for_each_step(p, pipeline, tile, [&](const Step& step) {
      await_barrier(pipeline.landed(), pipeline.parity);
#pragma unroll 1
      for (int quarter = first_quarter; ODD_PLANES && quarter < 4; quarter += PUBLISHING_WARPS)
        visit_word_boxes(p, pipeline.tiles(), tile, step, [&](const auto& box) { box.realign(quarter); });
      publish_shared();
      if (PUBLISHING_LANES > 1 || elect_one()) arrive(pipeline.full());
    });
  } while (next_tile(p, number, tile));
}

DEVICE void load_slabs(const Params& p, Tile tile) {
  SlabRing ring = SlabRing::of(p.slabs);
  int number = blockIdx.x;
  do {
    const ABox box = ABox::of(p.operands, p.schedule, tile, 0);
    ring.for_each_slab(p.schedule, tile, [&](const Step& step) {
      await_barrier(ring.empty(), ring.parity ^ 1);
      arrive_expecting(ring.full(), p.slabs.rows * ATile::ROW_BYTES);
      box.load(TmaCopier<TO_BLOCK>{&p.a, ring.full()}, ring.slab(), p.operands, step);
    });
  } while (next_tile(p, number, tile));
}

template <int PIXELS>
DEVICE void transpose_slabs(const Params& p, Tile tile, int warp) {
  await_operand(p.a_is_ready);
  SlabRing ring = SlabRing::of(p.slabs);
  Transposer<PIXELS> transposer = {p.slabs, p.operands, warp};
  int number = blockIdx.x;
  do ring.for_each_slab(p.schedule, tile, [&](const Step& step) { transposer.fill(ring, tile, step); });
  while (next_tile(p, number, tile));
}

// Warps 0 and 1 see to A, and warps 2 and 3 to B, unless transposing takes three. Any further ones copy words.
DEVICE void produce(const Params& p, const Pipeline& pipeline, const Tile& tile, int warp) {
  if (COPIES_WORDS && warp >= 4) return copy_words(p, pipeline, tile, warp - 4);
  if constexpr (TRANSPOSED_PIXELS > 0)
    if (warp < TRANSPOSING_WARPS) return transpose_slabs<TRANSPOSED_PIXELS>(p, tile, warp);
  await_operand(warp < 2 ? p.a_is_ready : p.b_is_ready);
  if (warp < 2 ? A_IN_WORDS : B_IN_WORDS) return publish_words(p, pipeline, tile, warp & PUBLISHING_WARPS - 1);
  if (elect_one()) {
    if (SLABS && !TRANSPOSED_PIXELS && warp == 0) {
      load_slabs(p, tile);
    } else if (warp < A_WARPS) {
      if (p.schedule.multicast == MULTICAST_A) load_boxes<ABox, A_WARPS, true>(p, &p.a, pipeline, tile, warp);
      else load_boxes<ABox, A_WARPS, false>(p, &p.a, pipeline, tile, warp);
    } else if (B_WARPS && (TRANSPOSED_PIXELS || warp >= 2 && warp < 2 + B_WARPS)) {
      if (p.schedule.multicast == MULTICAST_B) load_boxes<BBox, B_WARPS, true>(p, p.b, pipeline, tile, warp - 2);
      else load_boxes<BBox, B_WARPS, false>(p, p.b, pipeline, tile, warp - 2);
    }
  }
  __syncwarp();
}
