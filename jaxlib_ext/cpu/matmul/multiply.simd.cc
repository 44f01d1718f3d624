#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Far enough to hide the wait for the shared cache, and near enough to stay in the core's.
constexpr uintptr_t kStreamBytesAhead = 32 << 10;

// What is left to do of a product. It is passed by reference: copies of it stall the processor.
template <class T>
struct Product {
  int64_t depth;
  Scalars<T> a;
  Rows<const T> b;
  Rows<T> c;
  Update update;
  Prefetcher* prefetcher;
  const T* column_scale;
};

// The microkernel: Height x Width vectors of sums stay in registers for the whole depth.
template <int Height, int Width, bool Streamed, class T>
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
    if constexpr (Streamed) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(b.data) + kStreamBytesAhead;
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    }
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

template <int Height, int Width, bool Streamed, class T>
[[gnu::noinline]] void MultiplyTiles(const Product<T>& product, int64_t first_row, int64_t tiles) {
  auto [depth, a, b, c, update, prefetcher, column_scale] = product;
  a.data += first_row * a.row_stride, c.data += first_row * c.stride;
  for (; tiles > 0; --tiles, a.data += Height * a.row_stride, c.data += Height * c.stride) {
    // Two bytes for each cycle of arithmetic, which one core can get from memory.
    if (prefetcher) prefetcher->Advance(depth * Height * Width * kVectorBytes / 64);
    MultiplyTile<Height, Width, Streamed>(depth, a, b, c, update, column_scale);
  }
}

constexpr int TallestTile(int width) {
  int rows = kTileRows;
  while (PanelVectorsFor(rows) < width) --rows;
  return rows;
}

template <int Width, bool Streamed, class T>
JAX_EXT_INLINE void MultiplyPanel(const Product<T>& product, int64_t rows) {
  // A very short tile has too few sums to hide their latency, so the last two share their rows.
  int64_t full_tiles = rows / kTileRows;
  if (full_tiles > 0 && rows % kTileRows != 0) --full_tiles;
  for (int64_t first = 0; first < rows; full_tiles = 0) {
    const int64_t rest = rows - first;
    const int64_t height = full_tiles ? kTileRows : rest > kTileRows ? (rest + 1) / 2 : rest;
    const int64_t tiles = full_tiles ? full_tiles : rest == 2 * height ? 2 : 1;
    WithConstant<TallestTile(Width)>(height, [&](auto constant) {
      MultiplyTiles<constant(), Width, Streamed>(product, first, tiles);
    });
    first += tiles * height;
  }
}

}  // namespace

template <class T>
void Multiply(int64_t rows, int64_t vectors, int64_t depth, const Scalars<T>& a, Rows<const T> b,
              Rows<T> c, Update update, Prefetcher* prefetcher, const T* column_scale) {
  Product<T> product{depth,       {a.data, a.row_stride, a.column_stride}, b, c, update, prefetcher,
                     column_scale};
  while (vectors > 0) {
    const int64_t width = NextPanelVectors(vectors, PanelVectorsFor(rows));
    WithConstant<PanelVectorsFor(1)>(
        width, [&](auto constant) { MultiplyPanel<constant(), false>(product, rows); });
    vectors -= width;
    product.b.data += width * kLanes<T>;
    product.c.data += width * kLanes<T>;
    if (column_scale) product.column_scale += width * kLanes<T>;
  }
}

template <class T>
void MultiplyStreamed(int64_t rows, int64_t vectors, int64_t depth, const Scalars<T>& a,
                      Rows<const T> b, Rows<T> c, Update update) {
  // A hint for each of several cache lines in a step costs more than it saves.
  if constexpr (kPanelVectors * kVectorBytes <= 64) {
    if (vectors == kPanelVectors) {
      return MultiplyPanel<kPanelVectors, true, T>(
          {depth, {a.data, a.row_stride, a.column_stride}, b, c, update, nullptr, nullptr}, rows);
    }
  }
  Multiply(rows, vectors, depth, a, b, c, update);
}

#define JAX_EXT_INSTANTIATE(T)                                                                 \
  template void Multiply(int64_t, int64_t, int64_t, const Scalars<T>&, Rows<const T>, Rows<T>, \
                         Update, Prefetcher*, const T*);                                       \
  template void MultiplyStreamed(int64_t, int64_t, int64_t, const Scalars<T>&, Rows<const T>,  \
                                 Rows<T>, Update);
JAX_EXT_INSTANTIATE(float)
JAX_EXT_INSTANTIATE(double)

}  // namespace jax_ext::JAX_EXT_ISA
