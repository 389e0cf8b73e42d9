// What the host versions of the PTX headers call. The bodies are compiled once, and optimised.
#pragma once

namespace emulator {

struct Index { unsigned x, y, z; };
enum Operand { FP16, BF16, TF32, INT8, FP8 };

// threads.cpp
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
void sync_warp(unsigned mask);
void sync_block(int barrier, int threads);  // no count means every thread that has not returned
void sync_cluster(bool orders_memory);
bool elect_one();
unsigned long long shuffle(unsigned mask, unsigned long long value, int source_lane);
unsigned ballot(unsigned mask, bool vote);
void set_registers(int count, bool grow);

// memory.cpp
char* shared_memory();
unsigned shared_address(const void* pointer);
unsigned in_block(unsigned address, unsigned rank);
void await_predecessor();

// copies.cpp
void copy_async(unsigned to, const void* from, int bytes, bool is_valid);
void commit_copies();
void await_copies(int pending_groups);
void init_barrier(unsigned barrier, int arrivals);
void await_barrier(unsigned barrier, unsigned parity);
void arrive(unsigned barrier, unsigned expected_bytes);
void arrive_in_block(unsigned barrier, unsigned rank);
void send(unsigned to, const void* vector, unsigned barrier);
// Coordinates and offsets run from the contiguous axis outwards. Only im2col copies have offsets.
void bulk_load(unsigned to, const void* map, unsigned barrier, bool multicast, int axes, const int* coordinates,
               const int* offsets);

// products.cpp
float half_to_float(unsigned short bits);
extern "C" unsigned round_to_16_bits(Operand type, float value);
void move_matrices(unsigned* words, int count, unsigned row_address, bool transpose, bool store);
void mma(Operand type, void* sum, const unsigned* a, unsigned b0, unsigned b1);
struct Product {
  Operand type;
  int columns;
  bool transpose_a, transpose_b, keep;
  unsigned long long a, b;
};
void wgmma(const Product& product, void* sum, const unsigned* a_fragment);
void commit_products();
void await_products(int pending_groups);

}  // namespace emulator
