// What the microkernels for AMX share. They work in blocks of 32 by 32 sums: two tiles of a by two
// of b. All tiles are whole, so the edges of an operand go through a buffer that zeros pad.
#pragma once

#include "jaxlib_ext/cpu/matmul/kernels/amx_instructions.h"
#include "jaxlib_ext/cpu/matmul/microkernel.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr int64_t kAmxBlock = 2 * kTileSide;
constexpr int64_t kAmxWidth = 2 * kAmxBlock;  // The most columns in a call.

// To the driver, each row is a tile. So one call gets all the rows, and cuts its own blocks.
constexpr TileSizes AmxTileSizes(int64_t group) { return {group, 1, 1, {kAmxWidth / group}}; }

// Whole tiles of words: a as [row][word], or b as [word][column]. Strides are in words.
struct AmxOperand {
  const float* data;
  int64_t stride;
  int64_t tile_stride;  // To the next 16 rows of a, or columns of b.
  // A matrix may be the sum of several pieces, each some 256 times smaller than the last.
  int pieces = 1;
  int64_t piece_stride = 0;
};

// Each reads its operand in place if that is whole tiles, and otherwise pads it in the buffer.
AmxOperand WholeTilesOfA(Rows<const float> a, int64_t rows, int64_t words, float* buffer);
AmxOperand WholeTilesOfB(const AmxOperand& b, int64_t columns, int64_t words, float* buffer);

struct AmxBlock {
  Range rows, columns;  // Among those of the Tiles.
  alignas(64) float sums[kAmxBlock][kAmxBlock];

  // Applies the scales and the addend, and writes the wanted columns of c.
  void Finish(const Tiles<float>& tiles) const;
  // Asks the prefetcher for this block's share of what the driver planned for `depth` steps.
  void Prefetch(const Tiles<float>& tiles, int64_t depth) const;
};

// Holds the tile registers. XLA's own kernels use them on the same threads, so no configuration
// can be assumed, and none is left behind.
class Amx {
 public:
  Amx();
  ~Amx();
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;

  // Both overwrite the block's sums, with floats and with 32-bit integers. The operands start at
  // the block's first row and column.
  void SumPairs(const AmxOperand& a, const AmxOperand& b, int64_t words, AmxBlock& block);
  void SumBytes(const AmxOperand& a, const AmxOperand& b, int64_t words, AmxBlock& block);

 private:
  template <class Function>
  void WithInstructions(const Function& function);

  [[maybe_unused]] const bool is_emulated_;
  EmulatedAmx emulation_;
};

}  // namespace jax_ext::JAX_EXT_ISA
