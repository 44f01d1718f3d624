// Products of small matrices that are already in cache.
#pragma once

#include "jaxlib_ext/common/tensor.h"
#include "jaxlib_ext/cpu/matmul/prefetch.h"

namespace jax_ext::JAX_EXT_ISA {

// A panel is a matrix as wide as the vectors of sums that one row keeps in registers.
constexpr int kPanelVectors = kRegisters / 8;
template <class T>
constexpr int kPanelWidth = kPanelVectors * kLanes<T>;
// The rows that are multiplied at once. Multiples of this are the fastest.
constexpr int kTileRows = 6;

// Short tiles need a wider panel, for there to be enough sums to hide their latency. Seven or eight
// rows make two such tiles.
constexpr int PanelVectorsFor(int64_t rows) {
  const bool short_tiles = rows == 3 || rows == 7 || rows == 8;
  return Max(kPanelVectors, rows <= 1 ? 8 : rows == 2 ? 4 : short_tiles ? 3 : 0);
}

// The last two panels share their width, because a single vector alone would run at half speed.
constexpr int64_t NextPanelVectors(int64_t left, int64_t widest) {
  return left <= widest ? left : Min(widest, (left + 1) / 2);
}

// A matrix that is read one element at a time, so that either axis may be the contiguous one.
template <class T>
struct Scalars {
  const T* data;
  int64_t row_stride, column_stride;
};

// A matrix whose rows are padded to whole vectors.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

enum class Update { kOverwrite, kAdd };

// c = a b, or c += a b. `a` is rows x depth, and b and c are `vectors` vectors wide. With
// `column_scale`, kAdd first multiplies each column of c by its entry. Each element is one chain of
// multiply-adds in order of depth, so its bits do not depend on the other sizes.
template <class T>
void Multiply(int64_t rows, int64_t vectors, int64_t depth, const Scalars<T>& a, Rows<const T> b,
              Rows<T> c, Update update, Prefetcher* prefetcher = nullptr,
              const T* column_scale = nullptr);

// The same for one panel of b that is not in the core's cache, and is followed by the next ones.
template <class T>
void MultiplyStreamed(int64_t rows, int64_t vectors, int64_t depth, const Scalars<T>& a,
                      Rows<const T> b, Rows<T> c, Update update);

}  // namespace jax_ext::JAX_EXT_ISA
