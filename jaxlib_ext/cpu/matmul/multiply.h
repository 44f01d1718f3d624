// Products of small matrices that are already in cache.
#pragma once

#include "jaxlib_ext/cpu/matmul/microkernel.h"

namespace jax_ext::JAX_EXT_ISA {

// A product says how c = a b is formed: which stored types it reads, the types that a and b are
// packed to, the type of the sums, and one step of depth. This one reads any floating type, and
// widens it to T as it packs. pairs.h has another.
template <class T>
struct PlainProduct {
  using PackedA = T;
  using PackedB = T;
  using Sum = T;
  static constexpr int kPackedDepth = 1;  // The stored elements in a packed one.

  // Both take a stored row for each row of a, or for each column of b.
  static void PackA(StoredRows from, Rows<T> to) { Pack<T>::Copy(from, to); }
  static void PackB(StoredRows from, Rows<T> to, T scale) { Pack<T>::Transposed(from, to, scale); }

  // Adds one element of a, times kLanes<Sum> elements of b.
  static JAX_EXT_INLINE Vector<T> Step(const T* a, const T* b, Vector<T> sum) {
    return MultiplyAdd(Splat(*a), Load(b), sum);
  }
  // May change a tile's finished sums, which each_sum(function(sum, row, column)) visits.
  template <class EachSum>
  JAX_EXT_INLINE void Finish(const EachSum&) const {}
};

// c = a b, or c += a b. `a` is rows x depth, in packed elements, and b and c are `vectors` vectors
// of sums wide. With `column_scale`, kAdd first multiplies each column of c by its entry. Each
// element is one chain of steps in order of depth, so its bits do not depend on the other sizes.
template <class T, class Product = PlainProduct<T>>
void Multiply(int64_t rows, int64_t vectors, int64_t depth,
              const Scalars<typename Product::PackedA>& a, Rows<const typename Product::PackedB> b,
              Rows<T> c, Update update, Prefetcher* prefetcher = nullptr,
              const T* column_scale = nullptr, Product product = {}) {
  Remaining<Product> work{depth, {a.data, a.row_stride, a.column_stride}, b, c, update, product};
  work.prefetcher = prefetcher, work.column_scale = column_scale;
  while (vectors > 0) {
    const int64_t width = NextPanelVectors(vectors, PanelVectorsFor(rows));
    WithConstant<PanelVectorsFor(1)>(
        width, [&](auto constant) { MultiplyPanel<constant(), false>(work, rows); });
    vectors -= width;
    work.b.data += width * kLanes<T>;
    work.c.data += width * kLanes<T>;
    if (column_scale) work.column_scale += width * kLanes<T>;
  }
}

// The same for one panel of b that is not in the core's cache, and is followed by the next ones.
template <class T, class Product = PlainProduct<T>>
void MultiplyStreamed(int64_t rows, int64_t vectors, int64_t depth,
                      const Scalars<typename Product::PackedA>& a,
                      Rows<const typename Product::PackedB> b, Rows<T> c, Update update,
                      Product product = {}) {
  constexpr int64_t kBytesOfB = kLanes<T> * sizeof(*b.data);  // For each vector of sums.
  // A hint for each of several cache lines in a step costs more than it saves.
  if constexpr (kPanelVectors * kBytesOfB <= 64) {
    // The tiles share the asking, so that the next panel arrives evenly while this one is used.
    const int64_t step_bytes = vectors * kBytesOfB;
    const uintptr_t share = CeilDiv(step_bytes, Max(1, CeilDiv(rows, TallestTile(vectors))));
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(b.data) + Max(kStreamBytesAhead, depth * step_bytes);
    Remaining<Product> work{depth, {a.data, a.row_stride, a.column_stride}, b, c, update, product};
    work.ahead = {next, share};
    if (vectors == kPanelVectors) return MultiplyPanel<kPanelVectors, true>(work, rows);
    if (vectors == 3 && rows > 3) return MultiplyPanel<3, true>(work, rows);
  }
  Multiply<T, Product>(rows, vectors, depth, a, b, c, update, nullptr, nullptr, product);
}

// The plain products are compiled once.
extern template decltype(Multiply<float>) Multiply<float>;
extern template decltype(Multiply<double>) Multiply<double>;
extern template decltype(MultiplyStreamed<float>) MultiplyStreamed<float>;
extern template decltype(MultiplyStreamed<double>) MultiplyStreamed<double>;

}  // namespace jax_ext::JAX_EXT_ISA
