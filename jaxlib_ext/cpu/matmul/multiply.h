// Products of small matrices that are already in cache.
#pragma once

#include "jaxlib_ext/cpu/matmul/prefetch.h"

namespace jax_ext::JAX_EXT_ISA {

// A panel is a matrix as wide as the vectors of sums that one row keeps in registers.
constexpr int kPanelVectors = kRegisters / 8;
template <class T>
constexpr int kPanelWidth = kPanelVectors * kLanes<T>;
// The rows that are multiplied at once. Multiples of this are the fastest.
constexpr int kTileRows = 6;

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
void Multiply(int64_t rows, int64_t vectors, int64_t depth, Scalars<T> a, Rows<const T> b,
              Rows<T> c, Update update, Prefetcher* prefetcher = nullptr,
              const T* column_scale = nullptr);

// c[i * c_row_stride + j * c_column_stride] = a[i] . b[j], for rows of `width` elements. Only
// those of `a` need padding, with zeros. This is the faster product when `a` has too few rows to
// repay a transpose.
template <class T>
void MultiplyTransposed(int64_t a_rows, int64_t b_rows, int64_t width, Rows<const T> a,
                        Rows<const T> b, T* c, int64_t c_row_stride, int64_t c_column_stride);

}  // namespace jax_ext::JAX_EXT_ISA
