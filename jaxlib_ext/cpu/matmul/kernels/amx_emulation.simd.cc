#include "jaxlib_ext/cpu/matmul/kernels/amx_instructions.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

using Lanes = Bits<float>;

void FaultUnless(bool condition) {
  if (!condition) __builtin_trap();
}

// The instruction treats subnormal inputs and sums as zero, whatever the processor's mode is.
JAX_EXT_INLINE Vector<float> Flushed(Lanes bits) {
  return Vector<float>((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}
JAX_EXT_INLINE Vector<float> Flushed(Vector<float> value) { return Flushed(Lanes(value)); }

}  // namespace

void EmulatedAmx::Configure(const TileConfiguration& configuration) {
  FaultUnless(configuration.palette == 1 && configuration.start_row == 0);
  for (uint8_t byte : configuration.reserved) FaultUnless(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = configuration.rows[tile], bytes = configuration.row_bytes[tile];
    FaultUnless(rows <= (tile < kTileRegisters ? kTileSide : 0) && bytes <= 4 * kTileSide);
    FaultUnless((rows == 0) == (bytes == 0));
  }
  configuration_ = configuration;
  std::memset(words_, 0, sizeof words_);
}

int EmulatedAmx::RowsOf(int tile) const {
  FaultUnless(configuration_.rows[tile] > 0 && configuration_.row_bytes[tile] % 4 == 0);
  return configuration_.rows[tile];
}

void EmulatedAmx::Zero(int tile) { std::memset(words_[tile], 0, RowsOf(tile) * 4 * kTileSide); }

void EmulatedAmx::LoadTile(int tile, const char* from, int64_t stride) {
  for (int row = 0, rows = RowsOf(tile); row < rows; ++row) {
    std::memcpy(words_[tile][row], from + row * stride, configuration_.row_bytes[tile]);
  }
}

void EmulatedAmx::StoreTile(int tile, char* to, int64_t stride) const {
  for (int row = 0, rows = RowsOf(tile); row < rows; ++row) {
    std::memcpy(to + row * stride, words_[tile][row], configuration_.row_bytes[tile]);
  }
}

// Replaces each vector of c with add(that vector, its row of a, its vectors of b, their count).
template <class Function>
JAX_EXT_INLINE void EmulatedAmx::EachVectorOfSums(int c, int a, int b, const Function& add) {
  const uint16_t* bytes = configuration_.row_bytes;
  const int rows = RowsOf(c), depth = RowsOf(b);
  FaultUnless(c != a && c != b && a != b);
  FaultUnless(RowsOf(a) == rows && bytes[a] == 4 * depth && bytes[b] == bytes[c]);
  for (int column = 0; 4 * column < bytes[c]; column += kLanes<float>) {
    Lanes steps[kTileSide];
    for (int step = 0; step < depth; ++step) steps[step] = Load(words_[b][step] + column);
    for (int row = 0; row < rows; ++row) {
      uint32_t* sums = words_[c][row] + column;
      Store(sums, add(Load(sums), words_[a][row], steps, depth));
    }
  }
}

// The pairs' first and second products are summed apart, each step rounding to the nearest.
void EmulatedAmx::AddPairs(int c, int a, int b) {
  EachVectorOfSums(c, a, b, [](Lanes sum, const uint32_t* row, const Lanes* steps, int depth) {
    Vector<float> even = {}, odd = {};
    for (int step = 0; step < depth; ++step) {
      const Lanes left = Splat(row[step]), right = steps[step];
      even = Flushed(MultiplyAdd(Flushed(left << 16), Flushed(right << 16), even));
      odd = Flushed(MultiplyAdd(Flushed(left >> 16 << 16), Flushed(right >> 16 << 16), odd));
    }
    return Lanes(Flushed(Flushed(sum) + Flushed(even + odd)));
  });
}

void EmulatedAmx::AddBytes(int c, int a, int b) {
  EachVectorOfSums(c, a, b, [](Lanes sum, const uint32_t* row, const Lanes* steps, int depth) {
    for (int step = 0; step < depth; ++step) {
      for (int shift = 0; shift < 32; shift += 8) {
        const uint32_t extended = static_cast<int8_t>(row[step] >> shift);
        sum += extended * (steps[step] >> shift & 0xff);
      }
    }
    return sum;
  });
}

}  // namespace jax_ext::JAX_EXT_ISA
