#include "jaxlib_ext/cpu/matmul/multiply.h"

#include "jaxlib_ext/cpu/simd/shuffle.h"
#include "jaxlib_ext/cpu/simd/storage.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// The microkernel: Height x Width vectors of sums stay in registers for the whole depth.
template <int Height, int Width, class T>
JAX_EXT_INLINE void MultiplyTile(int64_t depth, Scalars<T> a, Rows<const T> b, Rows<T> c,
                                 Update update, const T* column_scale) {
  Vector<T> sums[Height][Width];
  const auto each_sum = [&](auto function) __attribute__((always_inline)) {
    JAX_EXT_UNROLL
    for (int row = 0; row < Height; ++row) {
      JAX_EXT_UNROLL
      for (int column = 0; column < Width; ++column) {
        function(sums[row][column], row, column * kLanes<T>);
      }
    }
  };
  each_sum([](Vector<T>& sum, int, int) { sum = Vector<T>{}; });
  for (; depth > 0; --depth, a.data += a.column_stride, b.data += b.stride) {
    each_sum([&](Vector<T>& sum, int row, int column) {
      sum = MultiplyAdd(Splat(a.data[row * a.row_stride]), Load(b.data + column), sum);
    });
  }
  if (update == Update::kAdd && column_scale) {
    each_sum([&](Vector<T>& sum, int row, int column) {
      sum = MultiplyAdd(Load(c.data + row * c.stride + column), Load(column_scale + column), sum);
    });
  } else if (update == Update::kAdd) {
    each_sum([&](Vector<T>& sum, int row, int column) {
      sum += Load(c.data + row * c.stride + column);
    });
  }
  each_sum(
      [&](Vector<T>& sum, int row, int column) { Store(c.data + row * c.stride + column, sum); });
}

template <int Height, int Width, class T>
[[gnu::noinline]] void MultiplyTiles(int64_t tiles, int64_t depth, Scalars<T> a, Rows<const T> b,
                                     Rows<T> c, Update update, Prefetcher* prefetcher,
                                     const T* column_scale) {
  for (; tiles > 0; --tiles, a.data += Height * a.row_stride, c.data += Height * c.stride) {
    // Two bytes for each cycle of arithmetic, which one core can get from memory.
    if (prefetcher) prefetcher->Advance(depth * Height * Width);
    MultiplyTile<Height, Width>(depth, a, b, c, update, column_scale);
  }
}

template <int Width, class T>
void MultiplyPanel(int64_t rows, int64_t depth, Scalars<T> a, Rows<const T> b, Rows<T> c,
                   Update update, Prefetcher* prefetcher, const T* column_scale) {
  const auto run = [&](int64_t tiles, int64_t height) {
    if (tiles == 0) return;
    WithConstant<kTileRows>(height, [&](auto constant) {
      MultiplyTiles<constant(), Width>(tiles, depth, a, b, c, update, prefetcher, column_scale);
    });
    a.data += tiles * height * a.row_stride;
    c.data += tiles * height * c.stride;
  };
  // A very short tile has too few sums to hide their latency, so the last two share their rows.
  const int64_t full_tiles =
      rows % kTileRows == 0 ? rows / kTileRows : Max(rows / kTileRows - 1, 0);
  const int64_t rest = rows - full_tiles * kTileRows;
  run(full_tiles, kTileRows);
  if (rest > kTileRows) {
    run(1, rest - rest / 2);
    run(1, rest / 2);
  } else if (rest > 0) {
    run(1, rest);
  }
}

// Height rows of `a` against as many rows of b as make one vector of results.
template <int Height, class T>
void MultiplyTransposedRows(int64_t b_rows, int64_t width, Rows<const T> a, Rows<const T> b, T* c,
                            int64_t c_row_stride, int64_t c_column_stride) {
  constexpr int kOthers = kLanes<T> / Height;
  for (int64_t first = 0; first < b_rows; first += kOthers) {
    const T* others[kOthers];
    JAX_EXT_UNROLL
    for (int j = 0; j < kOthers; ++j) others[j] = b.data + Min(first + j, b_rows - 1) * b.stride;
    Vector<T> sums[kLanes<T>];
    JAX_EXT_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) sums[i] = Vector<T>{};
    EachVector<T>(width, [&](int64_t at, int64_t end) __attribute__((always_inline)) {
      JAX_EXT_UNROLL
      for (int j = 0; j < kOthers; ++j) {
        const Vector<T> other = Read(Native<T>{}, others[j], at, end);
        JAX_EXT_UNROLL
        for (int i = 0; i < Height; ++i) {
          Vector<T>& sum = sums[j * Height + i];
          sum = MultiplyAdd(Load(a.data + i * a.stride + at), other, sum);
        }
      }
    });
    T totals[kLanes<T>];
    Store(totals, SumEach<T>(sums));
    for (int64_t j = 0; j < Min(kOthers, b_rows - first); ++j) {
      JAX_EXT_UNROLL
      for (int i = 0; i < Height; ++i) {
        c[i * c_row_stride + (first + j) * c_column_stride] = totals[j * Height + i];
      }
    }
  }
}

}  // namespace

template <class T>
void Multiply(int64_t rows, int64_t vectors, int64_t depth, Scalars<T> a, Rows<const T> b,
              Rows<T> c, Update update, Prefetcher* prefetcher, const T* column_scale) {
  while (vectors > 0) {
    // Panels of nearly equal width: a single vector alone would run at half speed.
    const int64_t width = CeilDiv(vectors, CeilDiv(vectors, kPanelVectors));
    WithConstant<kPanelVectors>(width, [&](auto constant) {
      MultiplyPanel<constant()>(rows, depth, a, b, c, update, prefetcher, column_scale);
    });
    vectors -= width;
    b.data += width * kLanes<T>;
    c.data += width * kLanes<T>;
    if (column_scale) column_scale += width * kLanes<T>;
  }
}

template <class T>
void MultiplyTransposed(int64_t a_rows, int64_t b_rows, int64_t width, Rows<const T> a,
                        Rows<const T> b, T* c, int64_t c_row_stride, int64_t c_column_stride) {
  constexpr int kMaxHeightLog = kLanes<T> >= 4 ? 2 : 1;
  while (a_rows > 0) {
    WithConstant<kMaxHeightLog + 1>(a_rows >= 4 ? 3 : Min(a_rows, 2), [&](auto constant) {
      constexpr int kHeight = 1 << (constant() - 1);
      MultiplyTransposedRows<kHeight>(b_rows, width, a, b, c, c_row_stride, c_column_stride);
      a_rows -= kHeight;
      a.data += kHeight * a.stride;
      c += kHeight * c_row_stride;
    });
  }
}

#define JAX_EXT_INSTANTIATE(T)                                                                  \
  template void Multiply(int64_t, int64_t, int64_t, Scalars<T>, Rows<const T>, Rows<T>, Update, \
                         Prefetcher*, const T*);                                                \
  template void MultiplyTransposed(int64_t, int64_t, int64_t, Rows<const T>, Rows<const T>, T*, \
                                   int64_t, int64_t);
JAX_EXT_INSTANTIATE(float)
JAX_EXT_INSTANTIATE(double)

}  // namespace jax_ext::JAX_EXT_ISA
