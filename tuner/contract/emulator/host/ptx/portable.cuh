// The host's version of the header of this name.
#pragma once
#include "e4m3.cuh"

template <class T>
constexpr emulator::Operand EMULATED_OPERAND = is_same<T, Half>       ? emulator::FP16
                                               : is_same<T, BFloat16> ? emulator::BF16
                                               : is_same<T, float>    ? emulator::TF32
                                               : is_same<T, Float8>   ? emulator::FP8
                                                                      : emulator::INT8;

using emulator::await_predecessor, emulator::commit_copies, emulator::shared_address, emulator::shared_memory;

DEVICE float to_float(Half value) { return emulator::half_to_float(value.bits); }

template <class T>
DEVICE u32 round_pair(float low, float high) {
  constexpr auto type = EMULATED_OPERAND<T>;
  return emulator::round_to_16_bits(type, low) | emulator::round_to_16_bits(type, high) << 16;
}

DEVICE float to_float(Float8 value) { return decode_e4m3(value.bits); }

template <class T>
DEVICE u16 round_bytes(float low, float high) {
  const auto byte = [](float value) -> u32 {
    if constexpr (is_same<T, Float8>) return encode_e4m3(value);
    else return value != value ? 0 : int(__builtin_rintf(fminf(fmaxf(value, -128), 127))) & 255;
  };
  return byte(low) | byte(high) << 8;
}

template <class T>
DEVICE u32 round_word(float first, float second, float third, float fourth) {
  return round_bytes<T>(first, second) | u32(round_bytes<T>(third, fourth)) << 16;
}

DEVICE float at_least(float value, float least) { return value < least ? least : value; }
DEVICE float at_most(float value, float most) { return value > most ? most : value; }
DEVICE float sigmoid(float value) { return 1 / (1 + __builtin_expf(-value)); }

DEVICE void pin(float&) {}
DEVICE void pin(int&) {}
DEVICE void pin(u32&) {}

DEVICE void sync_threads(int barrier, int threads) { emulator::sync_block(barrier, threads); }

DEVICE void prefetch(const void*) {}
DEVICE u32 load_in_run(const u32* from) { return *from; }

// Leaves NaN, so that a later read shows.
DEVICE void discard_line(void* line) {
  if (u64(line) % 128) emulator::fault("a discarded line is misaligned");
  for (int i = 0; i < 32; ++i) static_cast<u32*>(line)[i] = ~0u;
}

template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, bool is_valid = true) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  emulator::copy_async(to, from, BYTES, is_valid);
}

template <int PENDING_GROUPS>
DEVICE void await_copies() { emulator::await_copies(PENDING_GROUPS); }

template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&to)[4], u32 row_address) {
  emulator::move_matrices(to, 4, row_address, TRANSPOSE, false);
}

template <bool TRANSPOSE, int COUNT>
DEVICE void store_matrices(u32 row_address, const u32 (&from)[COUNT]) {
  emulator::move_matrices(const_cast<u32*>(from), COUNT, row_address, TRANSPOSE, true);
}

template <class T, class Sum>
DEVICE void mma(Sum* sum, const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma(EMULATED_OPERAND<T>, sum, a, b0, b1);
}
