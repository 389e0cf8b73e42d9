// The host's version of the header of this name.
#pragma once
#include "types.cuh"

using emulator::arrive_in_block, emulator::await_barrier, emulator::elect_one, emulator::in_block,
    emulator::init_barrier;

DEVICE void publish_barriers() {}
DEVICE void publish_shared() {}
DEVICE void rely_on_predecessor_having_waited() { emulator::await_predecessor(); }
DEVICE void arrive(u32 barrier) { emulator::arrive(barrier, 0); }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) { emulator::arrive(barrier, bytes); }
DEVICE void arrive_once_copied(u32 barrier) { emulator::commit_copies(), emulator::await_copies(0), arrive(barrier); }
DEVICE void prefetch_tensor_map(const TensorMap*) {}
DEVICE void sync_cluster() { emulator::sync_cluster(false); }
DEVICE void sync_cluster_and_memory() { emulator::sync_cluster(true); }
DEVICE void await_barrier_of_cluster(u32 barrier, u32 parity) { await_barrier(barrier, parity); }

template <class T>
DEVICE void send(u32 to, const Vector<T, 4>& vector, u32 barrier) { emulator::send(to, &vector, barrier); }

enum { TO_BLOCK, TO_BOTH_BLOCKS, TO_L2 };

template <int TARGET>
DEVICE void bulk_load_box(u32 to, const TensorMap* map, u32 barrier, int inner, int middle, int outer) {
  const int coordinates[] = {inner, middle, outer};
  if (TARGET != TO_L2) emulator::bulk_load(to, map, barrier, TARGET == TO_BOTH_BLOCKS, 3, coordinates, nullptr);
}

template <int TARGET>
DEVICE void bulk_load_pixels(u32 to, const TensorMap* map, u32 barrier, int rank, int channel, int image,
                             const int (&start)[3], const int (&offset)[3]) {
  int coordinates[5] = {channel, start[2], start[1], start[0]};
  const int offsets[] = {offset[2], offset[1], offset[0]};
  coordinates[rank + 1] = image;
  if (TARGET != TO_L2) emulator::bulk_load(to, map, barrier, TARGET == TO_BOTH_BLOCKS, rank + 2, coordinates, offsets);
}

template <int COUNT>
DEVICE void shrink_registers() { emulator::set_registers(COUNT, false); }
template <int COUNT>
DEVICE void grow_registers() { emulator::set_registers(COUNT, true); }
