#include "jaxlib_ext/cpu/matmul/multiply.h"

#include "jaxlib_ext/cpu/matmul/pairs.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// Far enough to hide the wait for the shared cache, and near enough to stay in the core's.
constexpr int64_t kStreamBytesAhead = 32 << 10;

enum class Kind { kPlain, kStreamed, kPairs };

// The next address of a streamed b to ask for, and how far that moves with each step of depth.
struct Ahead {
  uintptr_t address, step;
};

// What is left to do of a product. It is passed by reference: copies of it stall the processor.
template <class T>
struct Product {
  int64_t depth;
  Scalars<T> a;
  Rows<const T> b;
  Rows<T> c;
  Update update;
  Prefetcher* prefetcher;
  const T* column_scale;  // For kPairs, one for all columns.
  Ahead ahead;
};

// The microkernel: Height x Width vectors of sums stay in registers for the whole depth.
template <int Height, int Width, Kind kKind, class T>
JAX_EXT_INLINE void MultiplyTile(int64_t depth, Scalars<T> a, Rows<const T> b, Rows<T> c,
                                 Update update, const T* column_scale, Ahead& ahead) {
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
    if constexpr (kKind == Kind::kStreamed) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      ahead.address += ahead.step;
    }
    each_sum([&](Vector<T>& sum, int row, int column) {
      if constexpr (kKind == Kind::kPairs) {
        sum = AddPairProducts(a.data + row * a.row_stride, Load(b.data + column), sum);
      } else {
        sum = MultiplyAdd(Splat(a.data[row * a.row_stride]), Load(b.data + column), sum);
      }
    });
  }
  if constexpr (kKind == Kind::kPairs) {
    const T factor = *column_scale;
    if (factor != 1) each_sum([&](Vector<T>& sum, int, int) { sum *= factor; });
  } else if (update == Update::kAdd && column_scale) {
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

template <int Height, int Width, Kind kKind, class T>
[[gnu::noinline]] void MultiplyTiles(Product<T>& product, int64_t first_row, int64_t tiles) {
  auto [depth, a, b, c, update, prefetcher, column_scale, ahead] = product;
  a.data += first_row * a.row_stride, c.data += first_row * c.stride;
  for (; tiles > 0; --tiles, a.data += Height * a.row_stride, c.data += Height * c.stride) {
    // Two bytes for each cycle of arithmetic, which one core can get from memory.
    if (prefetcher) prefetcher->Advance(depth * Height * Width * kVectorBytes / 64);
    MultiplyTile<Height, Width, kKind>(depth, a, b, c, update, column_scale, ahead);
  }
  if constexpr (kKind == Kind::kStreamed) product.ahead.address = ahead.address;
}

// As many rows as leave registers for the operands.
constexpr int TallestTile(int width) {
  return width <= kPanelVectors ? kTileRows : width == 3 ? 4 : width == 4 ? 2 : 1;
}

template <int Width, Kind kKind, class T>
JAX_EXT_INLINE void MultiplyPanel(Product<T>& product, int64_t rows) {
  constexpr int kTallest = TallestTile(Width);
  // A very short tile has too few sums to hide their latency, so the last two share their rows.
  int64_t full_tiles = rows / kTallest;
  if (full_tiles > 0 && rows % kTallest != 0) --full_tiles;
  for (int64_t first = 0; first < rows; full_tiles = 0) {
    const int64_t rest = rows - first;
    const int64_t height = full_tiles ? kTallest : rest > kTallest ? (rest + 1) / 2 : rest;
    const int64_t tiles = full_tiles ? full_tiles : rest == 2 * height ? 2 : 1;
    WithConstant<kTallest>(height, [&](auto constant) {
      MultiplyTiles<constant(), Width, kKind>(product, first, tiles);
    });
    first += tiles * height;
  }
}

}  // namespace

template <class T>
void Multiply(int64_t rows, int64_t vectors, int64_t depth, const Scalars<T>& a, Rows<const T> b,
              Rows<T> c, Update update, Prefetcher* prefetcher, const T* column_scale) {
  Product<T> product{
      depth, {a.data, a.row_stride, a.column_stride}, b, c, update, prefetcher, column_scale, {}};
  while (vectors > 0) {
    const int64_t width = NextPanelVectors(vectors, PanelVectorsFor(rows));
    WithConstant<PanelVectorsFor(1)>(
        width, [&](auto constant) { MultiplyPanel<constant(), Kind::kPlain>(product, rows); });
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
    // The tiles share the asking, so that the next panel arrives evenly while this one is used.
    const int64_t step_bytes = vectors * kVectorBytes;
    const uintptr_t share = CeilDiv(step_bytes, Max(1, CeilDiv(rows, TallestTile(vectors))));
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(b.data) + Max(kStreamBytesAhead, depth * step_bytes);
    Product<T> product{
        depth,        {a.data, a.row_stride, a.column_stride}, b, c, update, nullptr, nullptr,
        {next, share}};
    if (vectors == kPanelVectors)
      return MultiplyPanel<kPanelVectors, Kind::kStreamed>(product, rows);
    if (vectors == 3 && rows > 3) return MultiplyPanel<3, Kind::kStreamed>(product, rows);
  }
  Multiply(rows, vectors, depth, a, b, c, update);
}

#if defined(JAX_EXT_ISA_AVX512)
void MultiplyPairs(int64_t rows, int64_t vectors, int64_t depth, const Scalars<float>& a,
                   Rows<const float> b, Rows<float> c, float factor, Prefetcher* prefetcher) {
  Product<float> product{depth, a, b, c, Update::kOverwrite, prefetcher, &factor, {}};
  WithConstant<kPanelVectors>(
      vectors, [&](auto constant) { MultiplyPanel<constant(), Kind::kPairs>(product, rows); });
}
#endif

#define JAX_EXT_INSTANTIATE(T)                                                                 \
  template void Multiply(int64_t, int64_t, int64_t, const Scalars<T>&, Rows<const T>, Rows<T>, \
                         Update, Prefetcher*, const T*);                                       \
  template void MultiplyStreamed(int64_t, int64_t, int64_t, const Scalars<T>&, Rows<const T>,  \
                                 Rows<T>, Update);
JAX_EXT_INSTANTIATE(float)
JAX_EXT_INSTANTIATE(double)

}  // namespace jax_ext::JAX_EXT_ISA
