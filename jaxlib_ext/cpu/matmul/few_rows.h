// Products with a matrix that is read where the caller stored it, in any type. They are the faster
// ones when `a` has too few rows to repay packing b. The rows of b must be evenly spaced.
// They fetch from `ahead` as they go, or else the rows of b that follow.
#pragma once

#include "jaxlib_ext/cpu/matmul/pack.h"
#include "jaxlib_ext/cpu/matmul/prefetch.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
struct FewRows {
  // c[i * c_row_stride + j * c_column_stride] = a[i] . b[j]. The rows of `a` are padded with zeros.
  static void MultiplyTransposed(int64_t rows, Rows<const T> a, const StoredRows& b, T* c,
                                 int64_t c_row_stride, int64_t c_column_stride,
                                 Lookahead* ahead = nullptr);
  // c += a b.
  static void MultiplyAdd(int64_t rows, const Scalars<T>& a, const StoredRows& b, Rows<T> c,
                          Lookahead* ahead = nullptr);
};

}  // namespace jax_ext::JAX_EXT_ISA
