// A right-hand matrix that is used many times, stored as panels that each read straight through.
#pragma once

#include "jaxlib_ext/cpu/matmul/multiply.h"

namespace jax_ext::JAX_EXT_ISA {

// Deeper panels would leave the second-level cache, and their sums would be less accurate.
constexpr int64_t kMaxDepth = 768;
constexpr int64_t DepthBlock(int64_t depth) {
  return depth <= kMaxDepth ? depth : CeilDiv(depth, CeilDiv(depth, kMaxDepth));
}

// A view of depth * vectors * kLanes<T> packed elements.
template <class T, class Product = PlainProduct<T>>
struct Panels {
  using Packed = typename Product::PackedB;

  Packed* data;
  int64_t depth, vectors;
  int64_t panel_vectors = kPanelVectors;

  int64_t count() const { return CeilDiv(vectors, panel_vectors); }
  Range Columns(int64_t panel) const {
    const auto end_of = [&](int64_t index) {
      const int64_t before = index * panel_vectors, left = vectors - before;
      return (left <= panel_vectors ? vectors : before + NextPanelVectors(left, panel_vectors)) *
             kLanes<T>;
    };
    return {panel == 0 ? 0 : end_of(panel - 1), end_of(panel)};
  }
  Rows<Packed> Panel(Range columns) const { return {data + columns.begin * depth, columns.size()}; }

  // Fills the plain product's panels in `which` from a matrix with a row for each step of depth.
  void Fill(StoredRows from, Range which) const {
    // A few rows at a time: the processor prefetches only so many streams.
    constexpr int64_t kStreams = 16;
    for (int64_t first = 0; first < depth; first += kStreams) {
      const Range rows{first, Min(depth, first + kStreams)};
      for (int64_t panel = which.begin; panel < which.end; ++panel) {
        const Range columns = Columns(panel);
        const Rows<T> to = Panel(columns);
        Pack<T>::Copy(from.Block(rows, columns.Within({0, from.width})),
                      {to.data + first * to.stride, to.stride});
      }
    }
  }

  // c = a times this, or c += that.
  void MultiplyInto(int64_t rows, Scalars<typename Product::PackedA> a, Rows<T> c,
                    Update update) const {
    const int64_t block = DepthBlock(depth);
    for (int64_t panel = 0; panel * panel_vectors < vectors; ++panel) {
      const Range columns = Columns(panel);
      const Rows<Packed> b = Panel(columns);
      int64_t first = 0;
      do {
        MultiplyStreamed<T, Product>(
            rows, columns.size() / kLanes<T>, Min(block, depth - first),
            {a.data + first * a.column_stride, a.row_stride, a.column_stride},
            {b.data + first * b.stride, b.stride}, {c.data + columns.begin, c.stride},
            first == 0 ? update : Update::kAdd);
      } while ((first += block) < depth);
    }
  }
};

}  // namespace jax_ext::JAX_EXT_ISA
