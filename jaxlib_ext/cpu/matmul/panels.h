// A right-hand matrix that is used many times, stored as panels that each read straight through.
#pragma once

#include "jaxlib_ext/cpu/matmul/pack.h"

namespace jax_ext::JAX_EXT_ISA {

// A view of depth * vectors * kLanes<T> elements.
template <class T>
struct Panels {
  T* data;
  int64_t depth, vectors;

  int64_t count() const { return CeilDiv(vectors, kPanelVectors); }
  Range Columns(int64_t panel) const {
    return Share(vectors * kLanes<T>, count(), panel, kLanes<T>);
  }
  Rows<T> Panel(Range columns) const { return {data + columns.begin * depth, columns.size()}; }

  // Fills the panels in `which` from a matrix with a row for each step of depth.
  void Fill(StoredRows from, Range which) const {
    for (int64_t panel = which.begin; panel < which.end; ++panel) {
      const Range columns = Columns(panel);
      Pack<T>::Copy(from.Block({0, depth}, columns.Within({0, from.width})), Panel(columns));
    }
  }

  // c = a times this, or c += that.
  void MultiplyInto(int64_t rows, Scalars<T> a, Rows<T> c, Update update) const {
    // Deeper panels would leave the second-level cache, and their sums would be less accurate.
    constexpr int64_t kMaxDepth = 768;
    const int64_t blocks = Max(1, CeilDiv(depth, kMaxDepth));
    for (int64_t panel = 0; panel < count(); ++panel) {
      const Range columns = Columns(panel);
      const Rows<T> b = Panel(columns);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range steps = Share(depth, blocks, block);
        Multiply<T>(rows, columns.size() / kLanes<T>, steps.size(),
                    {a.data + steps.begin * a.column_stride, a.row_stride, a.column_stride},
                    {b.data + steps.begin * b.stride, b.stride}, {c.data + columns.begin, c.stride},
                    block == 0 ? update : Update::kAdd);
      }
    }
  }
};

}  // namespace jax_ext::JAX_EXT_ISA
