// What the microkernels that keep their sums in vectors share: the sums of one tile, and the table
// of the code for each size of tile.
#pragma once

#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {

// Calls function(row, vector) for each vector of a tile.
template <int Height, int Vectors, class Function>
JAX_EXT_INLINE void EachPlace(const Function& function) {
  JAX_EXT_UNROLL
  for (int row = 0; row < Height; ++row) {
    JAX_EXT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) function(row, vector);
  }
}

template <class T, int Height, int Vectors>
struct TileSums {
  JAX_EXT_INLINE void Clear() {
    ForEach([](Vector<T>& sum, int, int) { sum = Vector<T>{}; });
  }

  // Applies the scales and the addend, and writes c.
  JAX_EXT_INLINE void Finish(const Tiles<T>& tiles, int64_t first_row) {
    if (const T* scales = tiles.scales) {
      ForEach([=](Vector<T>& sum, int, int column) { sum *= Load(scales + column); });
    }
    if (tiles.addend.data) {
      const int64_t stride = tiles.addend.stride;
      const T* addend = tiles.addend.data + first_row * stride;
      if (const T* scales = tiles.addend_scales) {
        ForEach([=](Vector<T>& sum, int row, int column) {
          sum = MultiplyAdd(Load(addend + row * stride + column), Load(scales + column), sum);
        });
      } else {
        ForEach([=](Vector<T>& sum, int row, int column) {
          sum += Load(addend + row * stride + column);
        });
      }
    }
    const int64_t stride = tiles.c.row_stride;
    T* c = tiles.c.data + first_row * stride;
    ForEach([=](Vector<T>& sum, int row, int column) { Store(c + row * stride + column, sum); });
  }

  // Calls function(sum, row, column).
  template <class Function>
  JAX_EXT_INLINE void ForEach(const Function& function) {
    EachPlace<Height, Vectors>([&](int row, int vector) __attribute__((always_inline)) {
      function(at[row][vector], row, vector * kLanes<T>);
    });
  }

  Vector<T> at[Height][Vectors];
};

// Tile<Op, height, groups>::Run, for each size in Op::kSizes.
template <template <class, int, int> class Tile, class Op>
class TileTable {
  using T = typename Op::Sum;

 public:
  // Writes all the columns of the tiles, whether they are wanted or not.
  static JAX_EXT_INLINE void Multiply(const Tiles<T>& tiles) {
    static constexpr TileTable kTable(std::make_integer_sequence<int, Op::kSizes.tallest>{});
    kTable.functions_[tiles.height - 1][tiles.width / Op::kSizes.group - 1](tiles);
  }

 private:
  template <int... Row>
  constexpr explicit TileTable(std::integer_sequence<int, Row...>) {
    (FillRow<Row>(std::make_integer_sequence<int, Op::kSizes.widest[Row]>{}), ...);
  }
  template <int Row, int... Column>
  constexpr void FillRow(std::integer_sequence<int, Column...>) {
    ((functions_[Row][Column] = Tile<Op, Row + 1, Column + 1>::Run), ...);
  }

  void (*functions_[Op::kSizes.tallest][Op::kSizes.widest[0]])(const Tiles<T>&) = {};
};

}  // namespace jax_ext::JAX_EXT_ISA
