// cp.async, mbarriers and TMA. A copy poisons its target when it starts and lands as late as it may, so
// both a missing wait and a buffer that is reused too early spoil the result.
#include <algorithm>
#include <span>

#include "machine.h"

namespace emulator {
namespace {

// tensor_maps.py writes this, and puts its address at the start of the kernel's TensorMap.
struct Map {
  const char* start;
  int64_t axes, im2col, element_bytes, rounds_to_tf32;
  int64_t sizes[5], strides_bytes[5], box[5], lower[5], upper[5], steps[5];
};

struct BulkCopy {
  Block* block;
  Barrier* barrier;
  unsigned offset;
  int row_bytes;
  std::vector<char> rows;
};

std::deque<BulkCopy> in_flight;

Barrier& barrier_in(Block& block, unsigned address) {
  if (!block.live_warps) fault("block %d of the cluster is addressed after it has returned", block.rank);
  const auto found = block.barriers.find(shared_offset(address));
  if (found == block.barriers.end())
    fault("no mbarrier is initialised at offset %d in block %d of the cluster", shared_offset(address), block.rank);
  return found->second;
}

// Gives a warp that the end of the phase woke, if any.
Warp* end_phase_if_complete(Barrier& barrier) {
  if (barrier.pending || barrier.bytes) return nullptr;
  barrier.pending = barrier.arrivals, barrier.parity ^= 1;
  barrier.completed = barrier.arrived.seen();
  Warp* woken = nullptr;
  for (Thread* thread : barrier.waiters) wake(thread), woken = thread->warp;
  barrier.waiters.clear();
  return woken;
}

// Whoever waited runs first, so that a producer refills a stage the moment it is released.
void arrive_at(Barrier& barrier, unsigned expected_bytes) {
  if (!barrier.pending--) fault("more arrivals at an mbarrier than the %d of its phase", barrier.arrivals);
  barrier.arrived.add(*self);
  barrier.bytes += expected_bytes;
  if (barrier.bytes >= 1 << 20) fault("an mbarrier cannot expect %d bytes", barrier.bytes);
  if (Warp* woken = end_phase_if_complete(barrier)) give_way_to(woken);
}

// Reads box[0] elements from `at`. What lies outside the tensor stays zero.
void read_row(const Map& map, const int64_t* at, char* row) {
  const char* from = map.start;
  for (int axis = 1; axis < map.axes; ++axis) {
    if (at[axis] < 0 || at[axis] >= map.sizes[axis]) return;
    from += at[axis] * map.strides_bytes[axis];
  }
  const int64_t first = std::max<int64_t>(at[0], 0), end = std::min(at[0] + map.box[0], map.sizes[0]);
  if (first >= end) return;
  from += first * map.element_bytes;
  check_global(from, (end - first) * map.element_bytes, false);
  memcpy(row + (first - at[0]) * map.element_bytes, from, (end - first) * map.element_bytes);
  for (uint32_t& bits : std::span(reinterpret_cast<uint32_t*>(row), map.rounds_to_tf32 * map.box[0]))
    bits = ((bits & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0u << 13;
}

void read_box(const Map& map, const int* start, BulkCopy& copy) {
  for (size_t row = 0; row < copy.rows.size() / copy.row_bytes; ++row) {
    int64_t at[5] = {start[0]}, rest = row;
    for (int axis = 1; axis < map.axes; rest /= map.box[axis++]) at[axis] = start[axis] + rest % map.box[axis];
    read_row(map, at, &copy.rows[row * copy.row_bytes]);
  }
}

// The filter's base walks the box between the corners, and each pixel is read at an offset from it.
void read_pixels(const Map& map, const int* start, const int* offsets, BulkCopy& copy) {
  const int image_axis = map.axes - 1, offset_limit = 1 << 16 / (map.axes - 2);
  int64_t base[5], shift[5] = {};
  std::copy_n(start, map.axes, base);
  for (int axis = 1; axis < image_axis; ++axis) {
    shift[axis] = offsets[axis - 1];
    if (shift[axis] < 0 || shift[axis] >= offset_limit)
      fault("im2col offset %ld on axis %d is outside 0 to %d", shift[axis], axis, offset_limit - 1);
    if (base[axis] < map.lower[axis] || base[axis] >= map.sizes[axis] + map.upper[axis])
      fault("im2col start %ld on axis %d is outside the map's corners", base[axis], axis);
  }
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    int64_t at[5];
    for (int axis = 0; axis < map.axes; ++axis) at[axis] = base[axis] + shift[axis];
    read_row(map, at, &copy.rows[pixel * copy.row_bytes]);
    int axis = 1;
    for (; axis < image_axis && (base[axis] += map.steps[axis]) >= map.sizes[axis] + map.upper[axis]; ++axis)
      base[axis] = map.lower[axis];
    if (axis == image_axis) ++base[axis];
  }
}

}  // namespace

void copy_async(unsigned to, const void* from, int bytes, bool is_valid) {
  char* target = shared_bytes_at(*self->warp->block, shared_offset(to), bytes, bytes, "cp.async");
  const int valid_bytes = is_valid ? bytes : 0;
  if (uintptr_t(from) % bytes) fault("misaligned cp.async: %p is no multiple of %d", from, bytes);
  if (valid_bytes) check_global(from, valid_bytes, false);
  note_access(*self, *self->warp->block, shared_offset(to), bytes, true, "cp.async");
  memset(target, POISON, bytes);
  self->copies.items.push_back({target, from, bytes, valid_bytes});
}

void commit_copies() { self->copies.commit(); }

void await_copies(int pending_groups) {
  self->copies.await(pending_groups, [](const Copy& copy) {
    note_access(*self, *self->warp->block, copy.to - shared_memory(), copy.bytes, true, "cp.async");
    memset(copy.to, 0, copy.bytes);
    if (copy.valid_bytes) memcpy(copy.to, copy.from, copy.valid_bytes);
  });
}

void init_barrier(unsigned barrier, int arrivals) {
  Block& block = *self->warp->block;
  shared_bytes_at(block, shared_offset(barrier), 8, 8, "mbarrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fault("an mbarrier cannot count %d arrivals", arrivals);
  block.barriers[shared_offset(barrier)] = {arrivals, arrivals, 0, 0};
  memset(block.shared + shared_offset(barrier), POISON, 8);
}

void await_barrier(unsigned address, unsigned parity) {
  Barrier& barrier = barrier_in(*self->warp->block, address);
  if (parity > 1) fault("an mbarrier's parity is 0 or 1, not %u", parity);
  if (barrier.parity == parity) {
    barrier.waiters.push_back(self);
    suspend("mbarrier.try_wait");
  }
  if (barrier.completed) learn(*self, barrier.completed);
}

void arrive(unsigned barrier, unsigned expected_bytes) {
  arrive_at(barrier_in(*self->warp->block, barrier), expected_bytes);
}

void arrive_in_block(unsigned barrier, unsigned rank) {
  if (rank >= launch.cluster_blocks) fault("the cluster has no block %u", rank);
  arrive_at(barrier_in(blocks[rank], barrier), 0);
}

// It travels as a bulk copy of one row.
void send(unsigned to, const void* vector, unsigned barrier) {
  const unsigned rank = to >> RANK_SHIFT, to_own_block = self->warp->block->rank - rank << RANK_SHIFT;
  if (rank >= launch.cluster_blocks || barrier >> RANK_SHIFT != rank) fault("st.async needs a barrier in its target block");
  const char* const bytes = static_cast<const char*>(vector);
  Block& block = blocks[rank];
  BulkCopy copy{&block, &barrier_in(block, barrier + to_own_block), shared_offset(to + to_own_block), 16, {bytes, bytes + 16}};
  memset(shared_bytes_at(block, copy.offset, 16, 16, "st.async"), POISON, 16);
  note_access(*self, block, copy.offset, 16, true, "st.async");
  copy.barrier->arrived.add(*self);
  in_flight.push_back(copy);
}

void bulk_load(unsigned to, const void* descriptor, unsigned barrier, bool multicast, int axes,
               const int* coordinates, const int* offsets) {
  const Map* const map = *static_cast<const Map* const*>(descriptor);
  if (!map || map->axes != axes || map->im2col != (offsets != nullptr))
    fault("this bulk copy needs %s map of %d axes", offsets ? "an im2col" : "a tiled", axes);
  if (coordinates[0] * map->element_bytes % 16)
    fault("misaligned bulk copy: element %d of the first axis is no multiple of 16 bytes", coordinates[0]);
  if (multicast && launch.cluster_blocks != 2) fault("multicast needs a cluster of two blocks");
  BulkCopy copy{nullptr, nullptr, shared_offset(to), int(map->box[0] * map->element_bytes), {}};
  int bytes = copy.row_bytes;
  for (int axis = 1; axis < (offsets ? 2 : axes); ++axis) bytes *= map->box[axis];
  copy.rows.resize(bytes);
  offsets ? read_pixels(*map, coordinates, offsets, copy) : read_box(*map, coordinates, copy);
  for (Block& block : std::span(blocks, launch.cluster_blocks)) {
    if (!multicast && &block != self->warp->block) continue;
    copy.block = &block, copy.barrier = &barrier_in(block, barrier);
    shared_bytes_at(block, copy.offset, bytes, 128, "bulk copy");
    const auto overwritten = block.barriers.lower_bound(copy.offset);
    if (overwritten != block.barriers.end() && overwritten->first < copy.offset + bytes)
      fault("a bulk copy overwrites the mbarrier at offset %u", overwritten->first);
    for (int at = 0; at < bytes; at += 16) {
      const unsigned piece = swizzled(copy.offset + at, copy.row_bytes);
      note_access(*self, block, piece, 16, true, "bulk copy");
      memset(block.shared + piece, POISON, 16);
    }
    copy.barrier->arrived.add(*self);
    in_flight.push_back(copy);
  }
}

bool land_bulk_copy() {
  if (in_flight.empty()) return false;
  auto copy = std::find_if(in_flight.begin(), in_flight.end(), [](auto& c) { return c.barrier->waiters.size(); });
  if (copy == in_flight.end()) copy = in_flight.begin();
  for (size_t at = 0; at < copy->rows.size(); at += 16)
    memcpy(copy->block->shared + swizzled(copy->offset + at, copy->row_bytes), &copy->rows[at], 16);
  copy->barrier->bytes -= copy->rows.size();
  end_phase_if_complete(*copy->barrier);
  in_flight.erase(copy);
  return true;
}

bool bulk_copies_in_flight(const Block& block) {
  return std::any_of(in_flight.begin(), in_flight.end(), [&](auto& copy) { return copy.block == &block; });
}

void forget_bulk_copies() { in_flight.clear(); }

}  // namespace emulator
