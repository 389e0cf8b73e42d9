// Hopper's barriers, clusters and bulk tensor copies. Barriers and tiles are shared-memory addresses.
#pragma once
#include "types.cuh"

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes new barriers visible to the copy engine and the cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Makes this thread's writes to shared memory visible to wgmma.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stands for await_predecessor() before reading what the kernel before this one does not write, if that
// is one of ours: it only lets this one start once its own predecessor has finished.
DEVICE void rely_on_predecessor_having_waited() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Waits until the phase with this parity is complete.
DEVICE void await_barrier(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives when this thread's cp.async copies so far have landed.
DEVICE void arrive_once_copied(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier with this address in the cluster's block `rank`.
DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(rank) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// A barrier among all threads of the cluster. It does not wait for their stores.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// The same, and it orders their accesses to memory.
DEVICE void sync_cluster_and_memory() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// What this address of shared memory is in the cluster's block `rank`.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Stores 16 bytes in a block of the cluster, and counts them on a barrier there. Both addresses are `in_block`'s.
template <class T>
DEVICE void send(u32 to, const Vector<T, 4>& vector, u32 barrier) {
  const u32* const words = reinterpret_cast<const u32*>(vector.values);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// As await_barrier, for what other blocks `send`.
DEVICE void await_barrier_of_cluster(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

// True in one lane of the warp. The compiler then knows that a copy's operands are uniform.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

DEVICE void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Where a copy lands. TO_BOTH_BLOCKS of a cluster of two, it counts on the barrier of each. TO_L2 is a prefetch, with no
// use for `to` and `barrier`. It may come before await_predecessor(), as L2 cannot go stale.
enum { TO_BLOCK, TO_BOTH_BLOCKS, TO_L2 };

#define BULK_COPY(axes, mode, coordinates, offsets, ...)                                                           \
  if constexpr (TARGET == TO_L2)                                                                                   \
    BULK_ASM("prefetch.tensor." axes ".L2.global" mode " [%1, " coordinates "]" offsets, __VA_ARGS__);             \
  else if constexpr (TARGET == TO_BOTH_BLOCKS)                                                                     \
    BULK_ASM(BULK_LOAD(axes, mode) ".multicast::cluster [%0], [%1, " coordinates "], [%2]" offsets ", %3", __VA_ARGS__); \
  else                                                                                                             \
    BULK_ASM(BULK_LOAD(axes, mode) " [%0], [%1, " coordinates "], [%2]" offsets, __VA_ARGS__)
#define BULK_LOAD(axes, mode) "tensor." axes ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"
#define BULK_ASM(text, ...) \
  asm volatile("cp.async.bulk." text ";" ::"r"(to), "l"(map), "r"(barrier), "h"(u16(3)), __VA_ARGS__ : "memory")

// One box of a tiled map with three axes.
template <int TARGET>
DEVICE void bulk_load_box(u32 to, const TensorMap* map, u32 barrier, int inner, int middle, int outer) {
  BULK_COPY("3d", "", "{%4, %5, %6}", "", "r"(inner), "r"(middle), "r"(outer));
}

// A run of pixels of an im2col map with `rank` spatial axes. `start` and `offset` are (depth, height,
// width), of which the last `rank` count.
template <int TARGET>
DEVICE void bulk_load_pixels(u32 to, const TensorMap* map, u32 barrier, int rank, int channel, int image,
                             const int (&start)[3], const int (&offset)[3]) {
  if (rank == 2) {
    BULK_COPY("4d", ".im2col", "{%4, %5, %6, %7}", ", {%8, %9}", "r"(channel),
              "r"(start[2]), "r"(start[1]), "r"(image), "h"(u16(offset[2])), "h"(u16(offset[1])));
  } else if (rank == 3) {
    BULK_COPY("5d", ".im2col", "{%4, %5, %6, %7, %8}", ", {%9, %10, %11}", "r"(channel),
              "r"(start[2]), "r"(start[1]), "r"(start[0]), "r"(image), "h"(u16(offset[2])),
              "h"(u16(offset[1])), "h"(u16(offset[0])));
  } else {
    BULK_COPY("3d", ".im2col", "{%4, %5, %6}", ", {%7}", "r"(channel), "r"(start[2]), "r"(image), "h"(u16(offset[2])));
  }
}
#undef BULK_COPY
#undef BULK_LOAD
#undef BULK_ASM

// A whole warpgroup gives registers up, or takes them.
template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
