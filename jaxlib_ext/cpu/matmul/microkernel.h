// The microkernel, and the tiles and panels that it works in, for any product.
#pragma once

#include "jaxlib_ext/cpu/matmul/pack.h"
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

// Far enough to hide the wait for the shared cache, and near enough to stay in the core's.
constexpr int64_t kStreamBytesAhead = 32 << 10;

// The next address of a streamed b to ask for, and how far that moves with each step of depth.
struct Ahead {
  uintptr_t address, step;
};

// What is left to do of a product. It is passed by reference: copies of it stall the processor.
template <class Product>
struct Remaining {
  int64_t depth;
  Scalars<typename Product::PackedA> a;
  Rows<const typename Product::PackedB> b;
  Rows<typename Product::Sum> c;
  Update update;
  Product product;
  Prefetcher* prefetcher = nullptr;
  const typename Product::Sum* column_scale = nullptr;
  Ahead ahead = {};
};

// The microkernel: Height x Width vectors of sums stay in registers for the whole depth.
template <int Height, int Width, bool kStreamed, class Product, class A, class B, class T>
JAX_EXT_INLINE void MultiplyTile(const Product& product, int64_t depth, Scalars<A> a,
                                 Rows<const B> b, Rows<T> c, Update update, const T* column_scale,
                                 Ahead& ahead) {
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
    if constexpr (kStreamed) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      ahead.address += ahead.step;
    }
    each_sum([&](Vector<T>& sum, int row, int column) {
      sum = Product::Step(a.data + row * a.row_stride, b.data + column, sum);
    });
  }
  product.Finish(each_sum);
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

template <int Height, int Width, bool kStreamed, class Product>
[[gnu::noinline]] void MultiplyTiles(Remaining<Product>& work, int64_t first_row, int64_t tiles) {
  auto [depth, a, b, c, update, product, prefetcher, column_scale, ahead] = work;
  a.data += first_row * a.row_stride, c.data += first_row * c.stride;
  for (; tiles > 0; --tiles, a.data += Height * a.row_stride, c.data += Height * c.stride) {
    // Two bytes for each cycle of arithmetic, which one core can get from memory.
    if (prefetcher) prefetcher->Advance(depth * Height * Width * kVectorBytes / 64);
    MultiplyTile<Height, Width, kStreamed>(product, depth, a, b, c, update, column_scale, ahead);
  }
  if constexpr (kStreamed) work.ahead.address = ahead.address;
}

// As many rows as leave registers for the operands.
constexpr int TallestTile(int width) {
  return width <= kPanelVectors ? kTileRows : width == 3 ? 4 : width == 4 ? 2 : 1;
}

template <int Width, bool kStreamed, class Product>
JAX_EXT_INLINE void MultiplyPanel(Remaining<Product>& work, int64_t rows) {
  constexpr int kTallest = TallestTile(Width);
  // A very short tile has too few sums to hide their latency, so the last two share their rows.
  int64_t full_tiles = rows / kTallest;
  if (full_tiles > 0 && rows % kTallest != 0) --full_tiles;
  for (int64_t first = 0; first < rows; full_tiles = 0) {
    const int64_t rest = rows - first;
    const int64_t height = full_tiles ? kTallest : rest > kTallest ? (rest + 1) / 2 : rest;
    const int64_t tiles = full_tiles ? full_tiles : rest == 2 * height ? 2 : 1;
    WithConstant<kTallest>(height, [&](auto constant) {
      MultiplyTiles<constant(), Width, kStreamed>(work, first, tiles);
    });
    first += tiles * height;
  }
}

}  // namespace jax_ext::JAX_EXT_ISA
