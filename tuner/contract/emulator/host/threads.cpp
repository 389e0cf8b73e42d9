// Threads as fibers, one cluster at a time. A warp runs for as long as it can and so does each lane in it,
// which puts threads as far apart as their barriers allow.
#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>
#include <set>
#include <span>
#include <string>

#include "machine.h"

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Launch launch;
Block blocks[MAX_CLUSTER_BLOCKS];
Thread* self;

namespace {

constexpr int MAX_THREADS = 4096;
constexpr int64_t MAX_ACCESSES_IN_A_ROW = 50'000'000;
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
char stacks[MAX_THREADS][STACK_BYTES];
int fiber_count, warp_count;
Meeting cluster_meeting;
void* host_context[5];
std::minstd_rand chance;
std::string report;

[[noreturn, gnu::noinline]] void jump(void** context) { __builtin_longjmp(context, 1); }

// Names a thread and its calls inside the kernel, as offsets that build.py turns into lines.
std::string whereabouts(const Thread& thread, void* frame) {
  const Index& block = thread.warp->block->index;
  std::string text = "thread " + std::to_string(thread.index) + " of block (" + std::to_string(block.x) + ", " +
                     std::to_string(block.y) + ", " + std::to_string(block.z) + ")";
  Dl_info kernel, caller;
  dladdr(reinterpret_cast<void*>(launch.entry), &kernel);
  for (auto link = static_cast<char**>(frame); uintptr_t((char*)link - thread.stack) < STACK_BYTES;
       link = reinterpret_cast<char**>(link[0]))
    if (dladdr(link[1], &caller) && caller.dli_fbase == kernel.dli_fbase)
      text += "@" + std::to_string(link[1] - 1 - static_cast<char*>(kernel.dli_fbase));
  return text;
}

void report_deadlock() {
  std::set<std::string> seen;
  for (int i = 0; i < warp_count * 32; ++i) {
    const Thread& thread = threads[i];
    if (!(warps[i / 32].live >> i % 32 & 1)) continue;
    if (report.empty()) report = "deadlock";
    const std::string place = whereabouts(thread, thread.frame);
    if (seen.insert(place.substr(place.find("of block"))).second)
      report += std::string("\n") + thread.waits_for + " holds " + place;
  }
}

[[noreturn]] void resume(Warp* warp) {
  const int lane = launch.seed % 2 ? 31 - __builtin_clz(warp->ready) : __builtin_ctz(warp->ready);
  warp->ready &= ~(1u << lane);
  self = warp->lanes + lane;
  threadIdx = {unsigned(self->index), 0, 0};
  blockIdx = warp->block->index;
  accesses_left = MAX_ACCESSES_IN_A_ROW;
  jump(self->context);
}

// Bulk copies land only when no thread can go on without one.
[[noreturn]] void run_another(Warp* preferred) {
  if (preferred->ready) resume(preferred);
  do {
    for (int i = 0, first = chance() % warp_count; i < warp_count; ++i)
      if (Warp* warp = warps + (first + i) % warp_count; warp->ready) resume(warp);
  } while (land_bulk_copy());
  report_deadlock();
  jump(host_context);
}

[[gnu::noinline]] void switch_to(Warp* preferred) {
  self->frame = __builtin_frame_address(0);
  if (!__builtin_setjmp(self->context)) run_another(preferred);
}

// Orders all that these lanes of the warps have done before all that they will do.
void order_memory(std::span<Warp* const> met, unsigned mask) {
  const auto for_each_lane = [&](auto visit) {
    for (Warp* warp : met)
      for (unsigned rest = mask & warp->live; rest; rest &= rest - 1) visit(warp->lanes[__builtin_ctz(rest)]);
  };
  Arrivals arrived;
  for_each_lane([&](Thread& thread) { arrived.add(thread); });
  for_each_lane([seen = arrived.seen()](Thread& thread) { thread.seen = seen; });
}

// Each warp counts as 32 threads however many of its lanes have returned, as on the GPU.
void adjourn_if_complete(Meeting& meeting, int live_warps) {
  if (int(meeting.warps.size()) < (meeting.threads ? meeting.threads / 32 : live_warps)) return;
  if (!meeting.is_relaxed) order_memory(meeting.warps, ~0u);
  for (Warp* warp : meeting.warps) warp->ready = warp->live, warp->meeting = 0;
  meeting.warps.clear();
}

int live_warps_in_cluster() {
  return std::accumulate(blocks, blocks + launch.cluster_blocks, 0, [](int sum, Block& b) { return sum + b.live_warps; });
}

void attend(Meeting& meeting, const char* instruction, int threads, const int live_warps) {
  if (!meeting.warps.empty() && meeting.threads != threads) fault("warps disagree on a barrier's thread count");
  meeting.threads = threads;
  meeting.warps.push_back(self->warp);
  adjourn_if_complete(meeting, live_warps);
  suspend(instruction);
}

void leave() {
  Warp& warp = *self->warp;
  Block& block = *warp.block;
  warp.live &= ~(1u << self->lane);
  for (unsigned rest = warp.meeting; rest; rest &= rest - 1) {
    Thread& waiter = warp.lanes[__builtin_ctz(rest)];
    if (!(waiter.mask >> self->lane & 1) || waiter.mask & warp.live & ~warp.meeting) continue;
    waiter.leads = true;
    wake(&waiter);
    break;
  }
  if (warp.live) return;
  if (!warp.products.items.empty()) fault("a warp returned with a wgmma in flight");
  if (!--block.live_warps) {
    if (bulk_copies_in_flight(block)) fault("a block returned with a bulk copy in flight");
    if (block.registers > 0) fault("setmaxnreg takes %d more registers than the block has", block.registers * 32);
  }
  adjourn_if_complete(block.meetings[0], block.live_warps);
  adjourn_if_complete(cluster_meeting, live_warps_in_cluster());
}

void fiber() {
  if (!__builtin_setjmp(self->restart)) jump(host_context);
  launch.entry(launch.params);
  leave();
  run_another(self->warp);
}

[[gnu::noinline]] void add_fiber() {
  static ucontext_t context;
  self = threads + fiber_count;
  self->stack = stacks[fiber_count++];
  getcontext(&context);
  context.uc_stack = {.ss_sp = self->stack, .ss_size = STACK_BYTES};
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(host_context)) setcontext(&context);
}

void start_block(int rank, int64_t number, const Seen& nothing) {
  Block& block = blocks[rank];
  block.index = {unsigned(number % gridDim.x), unsigned(number / gridDim.x % gridDim.y),
                 unsigned(number / gridDim.x / gridDim.y)};
  block.rank = rank, block.registers = 0, block.live_warps = (launch.threads + 31) / 32;
  block.barriers.clear();
  for (Meeting& meeting : block.meetings) meeting = {};
  memset(block.shared, POISON, launch.shared_bytes);
  for (int first = 0; first < launch.threads; first += 32, ++warp_count) {
    Warp& warp = warps[warp_count];
    warp.block = &block, warp.lanes = threads + 32 * warp_count, warp.registers = launch.registers;
    warp.live = warp.ready = ~0u >> std::max<int>(0, first + 32 - launch.threads), warp.meeting = 0;
    warp.products.clear();
    for (int lane = 0; lane < 32; ++lane) {
      Thread& thread = warp.lanes[lane];
      thread.warp = &warp, thread.index = first + lane, thread.lane = lane, thread.awaited_predecessor = false;
      thread.copies.clear();
      thread.epoch = 1, thread.seen = nothing;
      memcpy(thread.context, thread.restart, sizeof thread.context);
    }
  }
}

void start_cluster(int64_t number) {
  warp_count = 0;
  cluster_meeting = {};
  forget_bulk_copies();
  const Seen nothing = forget_accesses();
  for (int rank = 0; rank < launch.cluster_blocks; ++rank)
    start_block(rank, number * launch.cluster_blocks + rank, nothing);
}

[[gnu::noinline]] void run_cluster(int64_t number) {
  start_cluster(number);
  if (!__builtin_setjmp(host_context)) run_another(warps + chance() % warp_count);
}

}  // namespace

void fault(const char* format, ...) {
  char text[400];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  report = text + ("\nin " + whereabouts(*self, __builtin_frame_address(0)));
  jump(host_context);
}

void suspend(const char* waits_for) {
  self->waits_for = waits_for;
  switch_to(self->warp);
}

void wake(Thread* thread) { thread->warp->ready |= 1u << thread->lane; }

void give_way_to(Warp* warp) {
  wake(self);
  switch_to(warp);
}

bool meet(const char* instruction, unsigned mask, void* arguments) {
  Warp& warp = *self->warp;
  if (!(mask >> self->lane & 1)) fault("%s by a lane outside its mask %#x", instruction, mask);
  self->mask = mask, self->arguments = arguments, self->waits_for = instruction;
  warp.meeting |= 1u << self->lane;
  self->leads = !(mask & warp.live & ~warp.meeting);
  if (!self->leads) suspend(instruction);
  if (!self->leads) return false;
  for (unsigned rest = mask & warp.live; rest; rest &= rest - 1)
    if (const Thread& other = warp.lanes[__builtin_ctz(rest)]; other.waits_for != instruction || other.mask != mask)
      fault("a warp has diverged: %s meets %s in lane %d", instruction, other.waits_for, other.lane);
  return true;
}

bool meet_whole_warp(const char* instruction, void* arguments) {
  if (!meet(instruction, ~0u, arguments)) return false;
  if (~self->warp->live) fault("%s needs all 32 lanes, and some have returned", instruction);
  return true;
}

void dismiss() {
  Warp& warp = *self->warp;
  warp.meeting &= ~self->mask;
  warp.ready |= self->mask & warp.live & ~(1u << self->lane);
}

void sync_warp(unsigned mask) {
  if (!meet("__syncwarp", mask)) return;
  order_memory({&self->warp, 1}, mask);
  dismiss();
}

// The lanes meet, but unlike in __syncwarp their accesses to memory stay unordered.
bool elect_one() {
  if (meet("elect.sync", ~0u)) dismiss();
  return self->lane == 0;
}

void sync_block(int barrier, int threads) {
  if (barrier < 0 || barrier > 15 || threads % 32) fault("there is no barrier %d of %d threads", barrier, threads);
  Block& block = *self->warp->block;
  if (meet("bar.sync", ~0u)) attend(block.meetings[barrier], "bar.sync", threads, block.live_warps);
}

void sync_cluster(bool orders_memory) {
  cluster_meeting.is_relaxed = !orders_memory;
  if (meet("barrier.cluster", ~0u)) attend(cluster_meeting, "barrier.cluster", 0, live_warps_in_cluster());
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane) {
  struct Shuffle { unsigned long long given, taken; int source; } mine{value, 0, source_lane};
  if (meet("shfl.sync", mask, &mine)) {
    const unsigned present = mask & self->warp->live;
    for (unsigned rest = present; rest; rest &= rest - 1) {
      Shuffle& lane = arguments_of<Shuffle>(__builtin_ctz(rest));
      lane.taken = present >> lane.source & 1 ? arguments_of<Shuffle>(lane.source).given : ~0ull;
    }
    dismiss();
  }
  return mine.taken;
}

unsigned ballot(unsigned mask, bool vote) {
  unsigned votes = unsigned(vote) << self->lane;
  if (meet("vote.sync", mask, &votes)) {
    const unsigned present = mask & self->warp->live;
    for (unsigned rest = present; rest; rest &= rest - 1) votes |= arguments_of<unsigned>(__builtin_ctz(rest));
    for (unsigned rest = present; rest; rest &= rest - 1) arguments_of<unsigned>(__builtin_ctz(rest)) = votes;
    dismiss();
  }
  return votes;
}

void set_registers(int count, bool grow) {
  if (!meet_whole_warp("setmaxnreg")) return;
  Warp& warp = *self->warp;
  if (launch.threads < (self->index / 128 + 1) * 128) fault("setmaxnreg needs a whole warpgroup");
  if (count % 8 || count < 24 || count > 256 || (grow ? count < warp.registers : count > warp.registers))
    fault("setmaxnreg cannot %s from %d to %d registers", grow ? "grow" : "shrink", warp.registers, count);
  warp.block->registers += count - warp.registers;
  warp.registers = count;
  dismiss();
}

// Runs the clusters in an order that the seed decides. Gives the first fault, or an empty text.
extern "C" const char* run_launch(const Launch* next) {
  launch = *next;
  gridDim = {unsigned(launch.grid[0]), unsigned(launch.grid[1]), unsigned(launch.grid[2])};
  blockDim = {unsigned(launch.threads), 1, 1};
  while (fiber_count < (launch.threads + 31) / 32 * 32 * launch.cluster_blocks) add_fiber();
  chance.seed(launch.seed + 1);
  std::vector<int64_t> order(launch.grid[0] * launch.grid[1] * launch.grid[2] / launch.cluster_blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  report.clear();
  for (size_t i = 0; i < order.size() && report.empty(); ++i) run_cluster(order[i]);
  return report.c_str();
}

}  // namespace emulator
