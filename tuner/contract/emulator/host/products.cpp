// Number formats, ldmatrix and the tensor cores. A wgmma reads shared memory only when it is waited for.
#include <algorithm>
#include <bit>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

// The 32 bytes of depth that one instruction takes from a row of a, or from a column of b.
union Depth {
  uint32_t words[8];
  uint16_t halves[16];
  int8_t bytes[32];
};

inline float widen_half(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fff) << 13;
  const uint32_t scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
  return std::bit_cast<float>(scaled | (magnitude >= 0x0f800000 ? 0x7f800000 : 0) | (bits & 0x8000) << 16);
}

template <Operand TYPE>
inline float element(const Depth& depth, int k) {
  if constexpr (TYPE == FP16) return widen_half(depth.halves[k]);
  if constexpr (TYPE == BF16) return std::bit_cast<float>(uint32_t(depth.halves[k]) << 16);
  if constexpr (TYPE == TF32) return std::bit_cast<float>(depth.words[k] & 0xffffe000);
  return depth.bytes[k];  // 32 products of these sum exactly in a float
}

// One warp's 16 rows times `columns` columns, added to the sums that its lanes hold.
template <Operand TYPE>
void multiply_as(const Depth* a, const Depth* b, int columns, void* const* sums) {
  constexpr int K = TYPE == TF32 ? 8 : TYPE == INT8 ? 32 : 16;
  using Column = float __attribute__((vector_size(64)));
  using Sum = std::conditional_t<TYPE == INT8, int, float>;
  float rows[16][K], right[8][K];
  Column left[K];
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < K; ++k) rows[row][k] = element<TYPE>(a[row], k);
  for (int k = 0; k < K; ++k)
    for (int row = 0; row < 16; ++row) left[k][row] = rows[row][k];
  for (int first = 0; first < columns; first += 8) {
    for (int n = 0; n < 8; ++n)
      for (int k = 0; k < K; ++k) right[n][k] = element<TYPE>(b[first + n], k);
    Column product[8] = {};
    for (int k = 0; k < K; ++k)
      for (int n = 0; n < 8; ++n) product[n] += left[k] * right[n][k];
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        static_cast<Sum*>(sums[lane])[first / 2 + i] += Sum(product[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8]);
  }
}

// fp8 products and the old sum are aligned to the largest exponent among them, where each keeps 13 bits of
// fraction, as does their sum. A product's exponent is its factors' added, without normalising.
void multiply_fp8(const Depth* a, const Depth* b, int columns, void* const* sums) {
  struct Line { float values[32], powers[32]; };
  const auto decoded = [](const Depth& depth) {
    Line line;
    for (int k = 0; k < 32; ++k) {
      const uint32_t bits = uint8_t(depth.bytes[k]), exponent = std::max(bits >> 3 & 15, 1u);
      line.values[k] = (bits & 127) == 127 ? NAN : 256 * widen_half((bits & 128) << 8 | (bits & 127) << 7);
      line.powers[k] = bits & 127 ? std::bit_cast<float>((120 + exponent) << 23) : 0;
    }
    return line;
  };
  const auto masked = [](float value, uint32_t mask) { return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & mask); };
  Line rows[16];
  for (int row = 0; row < 16; ++row) rows[row] = decoded(a[row]);
  for (int column = 0; column < columns; ++column) {
    const Line right = decoded(b[column]);
    for (int row = 0; row < 16; ++row) {
      float& sum = static_cast<float*>(sums[row % 8 * 4 + column % 8 / 2])[column / 8 * 4 + row / 8 * 2 + column % 2];
      float largest = std::max(masked(sum, 0x7f800000), 0x1p-20f);
      for (int k = 0; k < 32; ++k) largest = std::max(largest, rows[row].powers[k] * right.powers[k]);
      const float per_step = 0x1p13f / largest;
      float steps = __builtin_truncf(sum * per_step);
      for (int k = 0; k < 32; ++k) steps += __builtin_truncf(rows[row].values[k] * right.values[k] * per_step);
      sum = masked(steps / per_step, ~0u << 10);
    }
  }
}

constexpr decltype(&multiply_as<FP16>) multiply[] = {multiply_as<FP16>, multiply_as<BF16>, multiply_as<TF32>,
                                                     multiply_as<INT8>, multiply_fp8};

void place_fragment(Depth* a, int lane, const unsigned* words) {
  for (int i = 0; i < 4; ++i) a[lane / 4 + i % 2 * 8].words[i / 2 * 4 + lane % 4] = words[i];
}

// Reads rows `first` to `first + count` of the matrix that a descriptor describes.
void read_matrix(uint64_t descriptor, bool mn_major, int first, int count, Depth* to) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
  if (descriptor & ~0xc0003fff3fff3fff || !(descriptor >> 62))
    fault("wgmma descriptor %#lx has stray bits, a base offset or no swizzle", descriptor);
  const unsigned start = field(0) - shared_address(shared_memory()) % (1 << 18);
  const unsigned leading_bytes = field(16), stride_bytes = field(32), row_bytes = 256 >> (descriptor >> 62);
  const auto piece = [&](unsigned offset) {
    Warp& warp = *self->warp;
    offset = swizzled(start + offset, row_bytes);
    const char* const bytes = shared_bytes_at(*warp.block, offset, 16, 16, "wgmma operand");
    note_access(warp.lanes[0], *warp.block, offset, 16, false, "wgmma operand");
    return bytes;
  };
  if (!mn_major) {
    for (int row = first; row < first + count; ++row)
      for (int byte = 0; byte < 32; byte += 16)
        memcpy(to[row - first].bytes + byte, piece(row / 8 * stride_bytes + row % 8 * row_bytes + byte), 16);
    return;
  }
  for (int row = first; row < first + count; row += 8)
    for (int k = 0; k < 16; ++k) {
      const unsigned along_mn = 2 * row / row_bytes * leading_bytes + 2 * row % row_bytes;
      const char* halves = piece(along_mn + k / 8 * stride_bytes + k % 8 * row_bytes);
      for (int i = 0; i < 8; ++i) memcpy(&to[row - first + i].halves[k], halves + 2 * i, 2);
    }
}

void finish(const WarpProduct& product) {
  Depth a[16], b[256];
  if (product.a_in_registers)
    for (int lane = 0; lane < 32; ++lane) place_fragment(a, lane, product.fragments[lane]);
  else
    read_matrix(product.a, product.transpose_a, self->index / 32 % 4 * 16, 16, a);
  read_matrix(product.b, product.transpose_b, 0, product.columns, b);
  if (!product.keep)
    for (void* sum : product.sums) memset(sum, 0, product.columns * 2);
  multiply[product.type](a, b, product.columns, product.sums);
}

}  // namespace

float half_to_float(unsigned short bits) { return widen_half(bits); }

unsigned round_to_16_bits(Operand type, float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (std::isnan(value)) return 0x7fff;
  if (type == BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (std::abs(value) >= 65520) return sign | 0x7c00;
  if (std::abs(value) < 0x1p-14f) return sign | std::lrint(std::abs(value) * 0x1p24f);
  return sign | (magnitude - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

void move_matrices(unsigned* words, int count, unsigned row_address, bool transpose, bool store) {
  const char* const instruction = store ? "stmatrix" : "ldmatrix";
  struct Move { char *registers, *row; } mine{
      reinterpret_cast<char*>(words),
      shared_bytes_at(*self->warp->block, shared_offset(row_address), 16, 16, instruction)};
  if (self->index % 32 < 8 * count)
    note_access(*self, *self->warp->block, shared_offset(row_address), 16, store, instruction);
  if (!meet_whole_warp(instruction, &mine)) return;
  Move lanes[32];
  for (int lane = 0; lane < 32; ++lane) lanes[lane] = arguments_of<Move>(lane);
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2 * count; ++half) {
      const int major = lane / 4, minor = lane % 4 * 2 + half % 2;
      char* held = lanes[lane].registers + 2 * half;
      char* stored = lanes[half / 2 * 8 + (transpose ? minor : major)].row + 2 * (transpose ? major : minor);
      memcpy(store ? stored : held, store ? held : stored, 2);
    }
  dismiss();
}

void mma(Operand type, void* sum, const unsigned* a_fragment, unsigned b0, unsigned b1) {
  struct Fragments { void* sum; const unsigned* a; unsigned b0, b1; } mine{sum, a_fragment, b0, b1};
  if (!meet_whole_warp("mma.sync", &mine)) return;
  Depth a[16], b[8];
  void* sums[32];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& theirs = arguments_of<Fragments>(lane);
    place_fragment(a, lane, theirs.a);
    b[lane / 4].words[lane % 4] = theirs.b0, b[lane / 4].words[4 + lane % 4] = theirs.b1;
    sums[lane] = theirs.sum;
  }
  multiply[type](a, b, 8, sums);
  dismiss();
}

void wgmma(const Product& product, void* sum, const unsigned* a_fragment) {
  struct Share { const Product& product; void* sum; const unsigned* a; } mine{product, sum, a_fragment};
  if (!meet_whole_warp("wgmma", &mine)) return;
  if (launch.threads < (self->index / 128 + 1) * 128) fault("wgmma needs a whole warpgroup");
  WarpProduct& started = self->warp->products.items.emplace_back(product);
  started.a_in_registers = a_fragment;
  for (int lane = 0; lane < 32; ++lane) {
    const Share& theirs = arguments_of<Share>(lane);
    if (theirs.product.a != product.a || theirs.product.b != product.b) fault("lanes disagree on a wgmma descriptor");
    started.sums[lane] = theirs.sum;
    if (a_fragment) memcpy(started.fragments[lane], theirs.a, 16);
  }
  dismiss();
}

void commit_products() {
  if (!meet_whole_warp("wgmma.commit_group")) return;
  self->warp->products.commit();
  dismiss();
}

void await_products(int pending_groups) {
  if (!meet_whole_warp("wgmma.wait_group")) return;
  Warp& warp = *self->warp;
  warp.products.await(pending_groups, finish);
  // The operands count as lane 0's reads, and every lane now knows that they are over.
  Arrivals reader;
  reader.add(warp.lanes[0]);
  const Seen over = reader.seen();
  for (int lane = 0; lane < 32; ++lane) learn(warp.lanes[lane], over);
  dismiss();
}

}  // namespace emulator
