// One part's rows of a weight matrix, ready to multiply inputs or states in the forward pass.
#pragma once

#include "jaxlib_ext/cpu/rnn/loop.h"
#include "jaxlib_ext/cpu/runtime/cache.h"

namespace jax_ext::JAX_EXT_ISA {

// A product's columns are the part's units for each gate in turn. Only the last is padded, so
// the spare lanes of a gate's last vector hold anything.
template <class T>
class GateWeights {
 public:
  GateWeights(StoredRows matrix, int gates, Range units, const PanelStore<T>& store,
              const PanelFormat<T>& format, const Task& task, bool in_place)
      : matrix_(matrix),
        gates_(gates),
        units_(units),
        gate_rows_(matrix.count / gates),
        panels_(store.For(task, format, matrix.width, gates * units.size())),
        in_place_(in_place) {}

  // Packs one of `shares` shares.
  void Prepare(int64_t shares, int64_t share) const {
    if (in_place_) return;
    const Range which = Share(panels_.count(), shares, share);
    for (int64_t panel = which.begin; panel < which.end; ++panel) {
      const Range columns = panels_.Columns(panel);
      char* starts[PanelFormat<T>::kWidest];
      int64_t gate = columns.begin / units_.size(), unit = columns.begin % units_.size();
      for (int64_t column = 0; column < columns.size(); ++column) {
        starts[column] = gate < gates_ ? matrix_[FirstRow(gate) + unit] : nullptr;
        if (++unit == units_.size()) {
          unit = 0;
          ++gate;
        }
      }
      panels_.FillTransposed(ListedRows(matrix_.type, columns.size(), matrix_.width, starts),
                             columns);
    }
  }

  // The rows of `a` are padded with zeros. `scratch` is for Panels::Left.
  void Apply(int64_t rows, Rows<const T> a, T* products, T* scratch) const {
    const int64_t units = units_.size();
    const int64_t stride = Padded<T>(gates_ * units);
    if (!in_place_) {
      return panels_.MultiplyInto(rows, panels_.Left(rows, a, scratch), {{products, stride}});
    }
    for (int gate = 0; gate < gates_ && units > 0; ++gate) {
      const StoredRows own =
          matrix_.Block({FirstRow(gate), FirstRow(gate) + units}, {0, matrix_.width});
      // The microkernel reads up to a vector's worth of rows at once, and fetches the next ones.
      Prefetcher following;
      if (matrix_.count * matrix_.stride_bytes > CoreCacheBytes() / 4) {
        own.Block({Min(kLanes<T>, units), units}, {0, own.width}).ListIn(following);
      }
      Multiply<T>(rows, {a.data, a.stride}, TransposedInPlace<T>(own),
                  {{products + gate * units, stride}}, Prefetch::AsFastAsRead(following));
    }
  }

 private:
  int64_t FirstRow(int64_t gate) const { return gate * gate_rows_ + units_.begin; }

  StoredRows matrix_;
  int gates_;
  Range units_;
  int64_t gate_rows_;
  Panels<T> panels_;
  bool in_place_;
};

}  // namespace jax_ext::JAX_EXT_ISA
