// What the microkernels for prepared weights share. A group of columns is one panel. A tile reads
// up to four side by side, to have enough sums in flight.
#pragma once

#include "jaxlib_ext/cpu/matmul/kernels/outer_product.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext::JAX_EXT_ISA {

constexpr int kVectorsInPanel = kPreparedWidth / kLanes<float>;
constexpr int kMostSums = kRegisters * 3 / 4;
constexpr int kMostPanels = 4;

// For a microkernel that has registers for `most_sums` vectors of sums.
constexpr TileSizes PanelTileSizes(int most_sums = kMostSums) {
  const int tallest = Min(kTallestTile, most_sums / kVectorsInPanel);
  const int fastest = Min(tallest, most_sums == kMostSums ? kTileRows : 4);
  TileSizes sizes{kPreparedWidth, tallest, fastest, {}};
  for (int height = 1; height <= tallest; ++height) {
    sizes.widest[height - 1] = Min(most_sums / (height * kVectorsInPanel), kMostPanels);
  }
  return sizes;
}

// The panel that one of a tile's vectors lies in, at the step that the first is at.
JAX_EXT_INLINE const char* PanelOf(const Tiles<float>& tiles, const char* step, int vector) {
  return step + vector / kVectorsInPanel * (kPreparedWidth * tiles.column_bytes);
}

// The rows of c are not padded, so a tile with unwanted columns goes through a buffer.
void MultiplyAndTrim(Tiles<float> tiles, void multiply(const Tiles<float>&));

template <class Table>
void MultiplyPanels(const Tiles<float>& tiles) {
  if (tiles.wanted.size() < tiles.width) return MultiplyAndTrim(tiles, MultiplyPanels<Table>);
  Table::Multiply(tiles);
}

extern const Microkernel<float> kFloatPrepared;

// Points the tiles at a block of float32 panels, as kFloatPrepared reads them.
JAX_EXT_INLINE void PointAtWidened(Tiles<float>& tiles, const float* scratch) {
  tiles.b = reinterpret_cast<const char*>(scratch);
  tiles.column_bytes = tiles.depth * sizeof(float);
  tiles.step_bytes = kPreparedWidth * sizeof(float);
}

}  // namespace jax_ext::JAX_EXT_ISA
