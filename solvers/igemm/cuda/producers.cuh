// The warps that fill the Hopper kernel's ring: by TMA, or in words where TMA cannot.
#pragma once
#include "ring.cuh"

constexpr bool COPIES_WORDS = IMAGE_IN_WORDS || MATRIX_IN_WORDS;
// Up to two warps load each operand, as one thread is too slow to issue many boxes.
constexpr int IMAGE_WARPS = IMAGE_IN_WORDS ? 0 : ImageBox::COUNT > 1 ? 2 : 1;
constexpr int MATRIX_WARPS = MATRIX_IN_WORDS ? 0 : MatrixBox::COUNT > 1 ? 2 : 1;
constexpr int HANDING_WARPS = 2 * (IMAGE_IN_WORDS + MATRIX_IN_WORDS);
// Lanes that touch a stage between two cp.async copies each arrive for themselves. One arrival after
// __syncwarp() would do, but racecheck could not confirm it.
constexpr int HANDING_LANES = ODD_PLANES ? 32 : 1;
constexpr bool LANES_RELEASE = COPIES_WORDS && is_same<Element, float>;
constexpr int FILLING_ARRIVALS = IMAGE_WARPS + MATRIX_WARPS + HANDING_WARPS * HANDING_LANES;

DEVICE void await_operand(bool is_ready) {
  if (is_ready) rely_on_predecessor_having_waited();
  else await_predecessor();
}

template <class Body>
DEVICE void for_each_step(const Params& p, Ring& ring, const Tile& tile, Body body) {
  Step step = Step::first(p.schedule, tile);
#pragma unroll 1
  for (int left = tile.steps; left > 0; --left, step.advance(p.schedule, tile), ring.advance()) body(step);
}

template <bool MULTICAST>
struct BulkCopier {
  const TensorMap* parts;
  u32 barrier;

  DEVICE bool takes_windows(const Walk& walk) const { return walk.rank; }

  template <class Layout>
  DEVICE void box(u32 to, int part, int inner, int middle, int outer) const {
    bulk_load_box<MULTICAST>(to, parts + part, barrier, inner, middle, outer);
  }

  template <class Layout>
  DEVICE void window(u32 to, const Walk& walk, int channel, const Pixel& pixel, const int (&offset)[3]) const {
    bulk_load_pixels<MULTICAST>(to, parts, barrier, walk.rank, channel, pixel.image, pixel.start, offset);
  }
};

// One thread loads every second box of an operand. A cluster's blocks take turns at a shared one.
template <class Box, bool MULTICAST>
DEVICE void load_boxes(const Params& p, const TensorMap* parts, Ring ring, Tile tile, int first_box) {
  constexpr int MOST_BOXES = (Box::COUNT + 1) / 2;
  int number = blockIdx.x;
  do {
    Box boxes[MOST_BOXES];
    int count = 0;
#pragma unroll
    for (int i = 0; i < MOST_BOXES; ++i) {
      const int box = Box::COUNT > 1 ? 2 * i + first_box : 0;
      boxes[i] = Box::of(p.operands, p.schedule, tile, box);
      boxes[i].is_needed &= box < Box::COUNT;
      count += boxes[i].is_needed;
    }
    for_each_step(p, ring, tile, [&](const Step& step) {
      await_barrier(ring.emptied(), ring.parity ^ 1);
      arrive_expecting(ring.filled(), count * Box::BYTES);
      if (MULTICAST && ring.stage % 2 != blockIdx.x % 2) return;
      const BulkCopier<MULTICAST> copier = {parts, ring.filled()};
#pragma unroll
      for (int i = 0; i < MOST_BOXES; ++i)
        if (boxes[i].is_needed) boxes[i].load(copier, ring.tiles(), p.operands, step);
    });
  } while (next_tile(p, number, tile));
}

// Calls `visit` on those boxes of a stage that come in words.
template <class Visit>
DEVICE void visit_word_boxes(const Params& p, u32 stage, const Tile& tile, const Step& step, Visit visit) {
  using ImageWords = WordBox<ImageTile>;
  const u32 spill = stage + TILES_BYTES;
  if constexpr (IMAGE_IN_WORDS) {
    const int channel = tile.bundle * p.operands.image_bundle_channels + (REDUCE ? tile.image : step.depth);
#pragma unroll
    for (int box = 0; box < ImageTile::BOXES; ++box)
      visit(ImageWords{p.image_planes, stage + box * ImageTile::BOX_BYTES, spill + box * ImageWords::SPILL_BYTES,
                       REDUCE ? step.depth : tile.image + box * IMAGE_SLAB, channel});
  }
  if constexpr (MATRIX_IN_WORDS)
    visit(WordBox<MatrixTile>{p.matrix_planes, stage + matrix_start(0, 0), spill + ImageWords::SPILL_BYTES, step.depth,
                              tile.bundle * p.operands.matrix_bundle_channels + tile.matrix});
}

DEVICE void copy_words(const Params& p, Ring ring, Tile tile, int quarter) {
  await_operand(IMAGE_IN_WORDS ? p.image_is_ready : p.matrix_is_ready);
  int number = blockIdx.x;
  do {
    for_each_step(p, ring, tile, [&](const Step& step) {
      await_barrier(ring.emptied(), ring.parity ^ 1);
      visit_word_boxes(p, ring.tiles(), tile, step, [&](const auto& box) { box.copy(quarter); });
      arrive_once_copied(ring.landed());
    });
  } while (next_tile(p, number, tile));
  commit_copies();
  await_copies<0>();
}

// Other warps than those that copy hand the words over, as the fence would wait for the later copies too.
DEVICE void hand_words_over(const Params& p, Ring ring, Tile tile, int first_quarter) {
  int number = blockIdx.x;
  do {
    for_each_step(p, ring, tile, [&](const Step& step) {
      await_barrier(ring.landed(), ring.parity);
#pragma unroll 1
      for (int quarter = first_quarter; ODD_PLANES && quarter < 4; quarter += HANDING_WARPS)
        visit_word_boxes(p, ring.tiles(), tile, step, [&](const auto& box) { box.straighten(quarter); });
      publish_shared();
      if (HANDING_LANES > 1 || elect_one()) arrive(ring.filled());
    });
  } while (next_tile(p, number, tile));
}

// Warps 0 and 1 see to the image, and warps 2 and 3 to the matrix. Any further ones copy words.
DEVICE void produce(const Params& p, const Ring& ring, const Tile& tile, int warp) {
  if (COPIES_WORDS && warp >= 4) return copy_words(p, ring, tile, warp - 4);
  await_operand(warp < 2 ? p.image_is_ready : p.matrix_is_ready);
  if (warp < 2 ? IMAGE_IN_WORDS : MATRIX_IN_WORDS) return hand_words_over(p, ring, tile, warp & HANDING_WARPS - 1);
  if (elect_one()) {
    if (warp < IMAGE_WARPS) {
      if (p.schedule.sharing == SHARE_IMAGE) load_boxes<ImageBox, true>(p, &p.image, ring, tile, warp);
      else load_boxes<ImageBox, false>(p, &p.image, ring, tile, warp);
    } else if (warp >= 2 && warp < 2 + MATRIX_WARPS) {
      if (p.schedule.sharing == SHARE_MATRIX) load_boxes<MatrixBox, true>(p, p.matrix, ring, tile, warp - 2);
      else load_boxes<MatrixBox, false>(p, p.matrix, ring, tile, warp - 2);
    }
  }
  __syncwarp();
}
