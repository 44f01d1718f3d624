// Operations across lanes. Most are built from one butterfly step.
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

// Cuts both vectors into blocks of `Block` lanes and alternates the even blocks of a and b, or
// with `Odd` their odd blocks.
template <int Block, int Odd, class V, int... Lane>
JAX_EXT_INLINE V Alternate(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b,
                                 (Lane + Odd * Block + (Lane & Block ? kCount - Block : 0))...);
#else
  return __builtin_shuffle(
      a, b, decltype(a < b){(Lane + Odd * Block + (Lane & Block ? kCount - Block : 0))...});
#endif
}

template <class V, int... Lane>
JAX_EXT_INLINE V SwapNeighbours(V a, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, a, (Lane ^ 1)...);
#else
  return __builtin_shuffle(a, decltype(a < a){(Lane ^ 1)...});
#endif
}

// Each even lane changes places with the next.
template <class T>
JAX_EXT_INLINE Vector<T> SwapNeighbours(Vector<T> a) {
  return SwapNeighbours(a, std::make_integer_sequence<int, kLanes<T>>{});
}

template <int Block, class T>
JAX_EXT_INLINE void Butterfly(Vector<T>& a, Vector<T>& b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
  const Vector<T> even = Alternate<Block, 0>(a, b, lanes);
  b = Alternate<Block, 1>(a, b, lanes);
  a = even;
}

// Transposes a square of kLanes<T> vectors in place.
template <class T, int Block = kLanes<T> / 2>
JAX_EXT_INLINE void Transpose(Vector<T>* rows) {
  JAX_EXT_UNROLL
  for (int row = 0; row < kLanes<T>; ++row) {
    if (!(row & Block)) Butterfly<Block, T>(rows[row], rows[row + Block]);
  }
  if constexpr (Block > 1) Transpose<T, Block / 2>(rows);
}

// Lane i of the result combines the lanes of rows[i]. Overwrites the kLanes<T> rows.
template <class T, int Block = kLanes<T> / 2, class Combine>
JAX_EXT_INLINE Vector<T> ReduceEach(Vector<T>* rows, const Combine& combine) {
  JAX_EXT_UNROLL
  for (int row = 0; row < Block; ++row) {
    Butterfly<Block, T>(rows[row], rows[row + Block]);
    rows[row] = combine(rows[row], rows[row + Block]);
  }
  if constexpr (Block > 1) return ReduceEach<T, Block / 2>(rows, combine);
  return rows[0];
}

template <class T>
JAX_EXT_INLINE Vector<T> SumEach(Vector<T>* rows) {
  return ReduceEach<T>(rows, [](Vector<T> a, Vector<T> b) { return a + b; });
}

template <class T, int Block = kLanes<T> / 2>
JAX_EXT_INLINE T SumLanes(Vector<T> value) {
  Vector<T> other = value;
  Butterfly<Block, T>(value, other);
  if constexpr (Block > 1) return SumLanes<T, Block / 2>(value + other);
  return value[0] + other[0];
}

}  // namespace jax_ext::JAX_EXT_ISA
