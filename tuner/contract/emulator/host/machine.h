// The state of the one cluster that is running, shared by the emulator's own files.
#pragma once
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "primitives.h"

namespace emulator {

constexpr int POISON = 0xff;  // NaN in every floating-point type
constexpr int STACK_BYTES = 128 * 1024 + 832;  // uneven, so that the stacks' tops spread over the cache
constexpr int MAX_SHARED_BYTES = 256 * 1024;
constexpr int MAX_CLUSTER_BLOCKS = 8, RANK_SHIFT = 24;  // of a block's rank in a shared address

// launch.py fills these two in.
struct Region {
  const char* name;
  char* start;
  int64_t bytes;
  char* written;  // a flag for each byte, or null where the region is read-only
};

struct Launch {
  void (*entry)(const void* params);
  const char* params;
  const Region* regions;
  int64_t params_bytes, region_count, grid[3], threads, cluster_blocks, shared_bytes, registers, seed;
};

// What is started now and takes effect at a wait, in the groups that commits make.
template <class Item>
struct Groups {
  std::vector<Item> items;
  std::vector<size_t> ends;

  void clear() { items.clear(), ends.clear(); }
  void commit() { ends.push_back(items.size()); }
  template <class Finish>
  void await(size_t pending_groups, Finish finish) {
    if (ends.size() <= pending_groups) return;
    const size_t count = ends[ends.size() - pending_groups - 1];
    for (size_t i = 0; i < count; ++i) finish(items[i]);
    items.erase(items.begin(), items.begin() + count);
    ends.erase(ends.begin(), ends.end() - pending_groups);
    for (size_t& end : ends) end -= count;
  }
};

struct Copy {
  char* to;
  const void* from;
  int bytes, valid_bytes;
};

struct WarpProduct : Product {
  void* sums[32];
  bool a_in_registers;
  unsigned fragments[32][4];
};

struct Warp;
struct Thread;

// A thread's epoch ends when it arrives at a barrier. What a thread has seen is, for each thread of the
// cluster, the last epoch that barriers order before its own.
using Epochs = std::vector<uint32_t>;
using Seen = std::shared_ptr<const Epochs>;

// What the threads that have arrived at a barrier pass on to those that leave it.
struct Arrivals {
  Epochs epochs;
  Seen last_joined;

  void add(Thread& thread);
  Seen seen() const;
};

struct Thread {
  void *context[5], *restart[5];
  char* stack;
  Warp* warp;
  int index, lane;
  bool awaited_predecessor, leads;
  const char* waits_for;
  void* frame;      // where it waits
  unsigned mask;    // the lanes that it meets
  void* arguments;  // what it brings to that meeting
  Groups<Copy> copies;
  uint32_t epoch;
  Seen seen;
};

struct Barrier {
  int arrivals, pending, bytes;
  unsigned parity;
  std::vector<Thread*> waiters;
  Arrivals arrived;
  Seen completed;  // at the end of the last phase
};

struct Meeting {
  int threads;
  std::vector<Warp*> warps;
  bool is_relaxed;  // it does not order memory
};

struct Block {
  Index index;
  int rank, live_warps, registers;
  Meeting meetings[16];
  std::map<unsigned, Barrier> barriers;
  alignas(1024) char shared[MAX_SHARED_BYTES];
};

struct Warp {
  Block* block;
  Thread* lanes;
  unsigned live, ready, meeting;
  int registers;
  Groups<WarpProduct> products;
};

extern Launch launch;
extern Block blocks[MAX_CLUSTER_BLOCKS];
extern Thread* self;
extern int64_t accesses_left;

// threads.cpp
void suspend(const char* waits_for);
void wake(Thread* thread);
void give_way_to(Warp* warp);
// The lanes of `mask` meet. One of them gets true: it acts for all, and then calls `dismiss`.
bool meet(const char* instruction, unsigned mask, void* arguments = nullptr);
bool meet_whole_warp(const char* instruction, void* arguments = nullptr);
void dismiss();

template <class Arguments>
Arguments& arguments_of(int lane) { return *static_cast<Arguments*>(self->warp->lanes[lane].arguments); }

// memory.cpp
char* shared_bytes_at(Block& block, unsigned offset, int bytes, int alignment, const char* instruction);
unsigned shared_offset(unsigned address);
void check_global(const void* pointer, int64_t bytes, bool write);

// races.cpp
Seen forget_accesses();  // gives what a new thread has seen
void note_access(const Thread& thread, const Block& block, unsigned offset, int bytes, bool write,
                 const char* instruction);
void learn(Thread& thread, const Seen& news);

// The copy engine and wgmma both exchange 16-byte pieces by the bits of the address above 128.
inline unsigned swizzled(unsigned offset, int row_bytes) { return offset ^ (offset >> 3 & (row_bytes - 16)); }

// copies.cpp
bool land_bulk_copy();
bool bulk_copies_in_flight(const Block& block);
void forget_bulk_copies();

}  // namespace emulator
