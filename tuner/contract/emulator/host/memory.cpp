// Checks each memory access. Kernels are built with the compiler's sanitizers, whose hooks are defined here.
#include <dlfcn.h>

#include <cstdlib>

#include "machine.h"

namespace emulator {

int64_t accesses_left;

namespace {

// As on Hopper, a block's shared addresses start above a reserved part and carry its rank in the cluster.
unsigned first_shared_address() { return self->warp->block->rank << RANK_SHIFT | 1024; }

bool within(const void* pointer, int64_t bytes, const char* start, int64_t size) {
  const int64_t offset = static_cast<const char*>(pointer) - start;
  return offset >= 0 && offset <= size - bytes;
}

bool is_constant_of_kernel(const void* pointer) {
  Dl_info kernel, owner;
  dladdr(reinterpret_cast<void*>(launch.entry), &kernel);
  return dladdr(pointer, &owner) && owner.dli_fbase == kernel.dli_fbase;
}

[[gnu::noinline]] void check_outside_stack(const char* pointer, int64_t bytes, bool write) {
  if (--accesses_left < 0) fault("an endless loop");
  Block& block = *self->warp->block;
  if (within(pointer, 0, block.shared - 1024, MAX_SHARED_BYTES)) {
    const char* const instruction = write ? "write" : "read";
    shared_bytes_at(block, pointer - block.shared, bytes, 1, instruction);
    note_access(*self, block, pointer - block.shared, bytes, write, instruction);
  } else if (write || !within(pointer, bytes, launch.params, launch.params_bytes)) {
    check_global(pointer, bytes, write);
  }
}

inline void check(const char* pointer, int64_t bytes, bool write) {
  if (uintptr_t(pointer - self->stack) >= STACK_BYTES) check_outside_stack(pointer, bytes, write);
}

}  // namespace

char* shared_memory() { return self->warp->block->shared; }

unsigned shared_address(const void* pointer) {
  return first_shared_address() + (static_cast<const char*>(pointer) - shared_memory());
}

unsigned shared_offset(unsigned address) { return address - first_shared_address(); }

unsigned in_block(unsigned address, unsigned rank) {
  if (rank >= launch.cluster_blocks) fault("the cluster has no block %u", rank);
  return address + (rank - self->warp->block->rank << RANK_SHIFT);
}

char* shared_bytes_at(Block& block, unsigned offset, int bytes, int alignment, const char* instruction) {
  if (int64_t(offset) + bytes > launch.shared_bytes)
    fault("out-of-bounds shared %s: %d bytes at offset %d of %ld", instruction, bytes, offset, launch.shared_bytes);
  if (offset & (alignment - 1))
    fault("misaligned shared %s: offset %u is no multiple of %d", instruction, offset, alignment);
  return block.shared + offset;
}

void await_predecessor() { self->awaited_predecessor = true; }

void check_global(const void* pointer, int64_t bytes, bool write) {
  const auto offset_in = [&](const Region* region) { return static_cast<const char*>(pointer) - region->start; };
  const Region *const begin = launch.regions, *const end = begin + launch.region_count;
  for (const Region* region = begin; region < end; ++region) {
    if (!within(pointer, bytes, region->start, region->bytes)) continue;
    if (!self->awaited_predecessor) fault("%s is touched before await_predecessor()", region->name);
    if (write && !region->written) fault("a write to the input %s, at byte %ld", region->name, offset_in(region));
    if (write) memset(region->written + offset_in(region), 1, bytes);
    return;
  }
  if (!write && is_constant_of_kernel(pointer)) return;
  const auto distance = [&](const Region* region) { return labs(offset_in(region) - region->bytes / 2); };
  const Region* nearest = begin;
  for (const Region* region = begin; region < end; ++region)
    if (distance(region) < distance(nearest)) nearest = region;
  fault("out-of-bounds global %s: %ld bytes at %p, which is byte %ld of the %ld in %s", write ? "write" : "read",
        bytes, pointer, offset_in(nearest), nearest->bytes, nearest->name);
}

extern "C" {

#define HOOKS(bytes)                                                                    \
  void __asan_load##bytes##_noabort(const char* pointer) { check(pointer, bytes, false); } \
  void __asan_store##bytes##_noabort(const char* pointer) { check(pointer, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(const char* pointer, int64_t bytes) { check(pointer, bytes, false); }
void __asan_storeN_noabort(const char* pointer, int64_t bytes) { check(pointer, bytes, true); }
void __asan_handle_no_return() {}

struct TypeMismatch {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log_alignment;
};

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* access, const void* pointer) {
  fault("misaligned access: %p is no multiple of %d", pointer, 1 << access->log_alignment);
}
void __ubsan_handle_out_of_bounds_abort(const void*, long index) { fault("out-of-bounds array index %d", int(index)); }
void __ubsan_handle_divrem_overflow_abort(const void*, long, long) { fault("division by zero"); }

}  // extern "C"
}  // namespace emulator
