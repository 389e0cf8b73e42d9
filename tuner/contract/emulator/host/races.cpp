// Finds races in shared memory, whichever order the threads ran in: two threads touch a byte, one of them
// writes it, and no chain of barriers leads from the first access to the second.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

constexpr unsigned PIECE_BYTES = 16;

struct Access {
  uint32_t epoch;
  uint16_t thread, bytes;  // a bit for each byte of the piece
};

// A piece's accesses that no write has covered since.
struct History {
  std::vector<Access> writes, reads;
};

History histories[MAX_CLUSTER_BLOCKS][MAX_SHARED_BYTES / PIECE_BYTES];

size_t cluster_threads() { return launch.threads * launch.cluster_blocks; }

int number_in_cluster(const Thread& thread) { return thread.warp->block->rank * launch.threads + thread.index; }

void join(Epochs& into, const Epochs& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

void check_order(const std::vector<Access>& accesses, const char* kind, const Thread& thread, const Access& next,
                 unsigned piece, const char* instruction) {
  for (const Access& earlier : accesses)
    if (earlier.bytes & next.bytes && earlier.thread != next.thread && (*thread.seen)[earlier.thread] < earlier.epoch)
      fault("a race on shared byte %u: no barrier orders this %s after thread %ld's %s",
            piece * PIECE_BYTES + __builtin_ctz(earlier.bytes & next.bytes), instruction,
            earlier.thread % launch.threads, kind);
}

void cover(std::vector<Access>& accesses, uint16_t bytes) {
  for (Access& earlier : accesses) earlier.bytes &= ~bytes;
  std::erase_if(accesses, [](const Access& earlier) { return !earlier.bytes; });
}

void add(std::vector<Access>& accesses, const Access& next) {
  if (!accesses.empty() && accesses.back().thread == next.thread && accesses.back().epoch == next.epoch)
    accesses.back().bytes |= next.bytes;
  else
    accesses.push_back(next);
}

}  // namespace

Seen forget_accesses() {
  for (int rank = 0; rank < launch.cluster_blocks; ++rank)
    for (int piece = 0; piece * PIECE_BYTES < launch.shared_bytes; ++piece)
      histories[rank][piece].writes.clear(), histories[rank][piece].reads.clear();
  return std::make_shared<Epochs>(cluster_threads());
}

void note_access(const Thread& thread, const Block& block, unsigned offset, int bytes, bool write,
                 const char* instruction) {
  for (const unsigned end = offset + bytes; offset < end; offset += PIECE_BYTES - offset % PIECE_BYTES) {
    const unsigned piece = offset / PIECE_BYTES, mask = (1u << std::min(end - offset, PIECE_BYTES)) - 1;
    const Access next{thread.epoch, uint16_t(number_in_cluster(thread)), uint16_t(mask << offset % PIECE_BYTES)};
    History& history = histories[block.rank][piece];
    check_order(history.writes, "write", thread, next, piece, instruction);
    if (write) {
      check_order(history.reads, "read", thread, next, piece, instruction);
      cover(history.writes, next.bytes), cover(history.reads, next.bytes);
    }
    add(write ? history.writes : history.reads, next);
  }
}

void Arrivals::add(Thread& thread) {
  epochs.resize(cluster_threads());
  if (thread.seen != last_joined) join(epochs, *(last_joined = thread.seen));
  epochs[number_in_cluster(thread)] = thread.epoch++;
}

Seen Arrivals::seen() const { return std::make_shared<Epochs>(epochs); }

// A warp's lanes come one after the other, and mostly have seen the same.
void learn(Thread& thread, const Seen& news) {
  static Seen last_seen, last_news, both;
  if (thread.seen != last_seen || news != last_news) {
    Epochs epochs = *(last_seen = thread.seen);
    join(epochs, *(last_news = news));
    both = std::make_shared<Epochs>(std::move(epochs));
  }
  thread.seen = both;
}

}  // namespace emulator
