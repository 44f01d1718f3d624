// One part's rows of a weight matrix, ready to multiply inputs or states in the forward pass.
#pragma once

#include "jaxlib_ext/cpu/matmul/few_rows.h"
#include "jaxlib_ext/cpu/rnn/loop.h"

namespace jax_ext::JAX_EXT_ISA {

// A product's columns are the part's units for each gate in turn, each padded to whole vectors.
template <class T>
class GateWeights {
 public:
  GateWeights(StoredRows matrix, int gates, Range units, const PanelStore<T>& store,
              const Task& task, bool in_place)
      : matrix_(matrix),
        gates_(gates),
        units_(units),
        stride_(Padded<T>(units.size())),
        panels_(store.For(task, matrix.width, gates * stride_ / kLanes<T>)),
        in_place_(in_place) {}

  // Packs one of `shares` shares.
  void Prepare(int64_t shares, int64_t share) const {
    if (in_place_) return;
    const Range which = Share(panels_.count(), shares, share);
    for (int64_t panel = which.begin; panel < which.end; ++panel) {
      const Range columns = panels_.Columns(panel);
      char* starts[PanelVectorsFor(1) * kLanes<T>];
      for (int64_t first = columns.begin; first < columns.end; first += kLanes<T>) {
        const int64_t gate = first / stride_, unit = first % stride_;
        const StoredRows own = Gate(gate);
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          starts[first - columns.begin + lane] =
              unit + lane < units_.size() ? own[unit + lane] : nullptr;
        }
      }
      Pack<T>::Transposed(ListedRows(matrix_.type, columns.size(), matrix_.width, starts),
                          panels_.Panel(columns));
    }
  }

  // The rows of `a` are padded with zeros.
  void Apply(int64_t rows, Rows<const T> a, T* products) const {
    const Rows<T> c{products, gates_ * stride_};
    if (!in_place_) return panels_.MultiplyInto(rows, {a.data, a.stride, 1}, c, Update::kOverwrite);
    if (units_.size() < stride_) Fill(products, rows * c.stride, T{0});
    for (int gate = 0; gate < gates_ && !units_.empty(); ++gate) {
      FewRows<T>::MultiplyTransposed(rows, a, Gate(gate), products + gate * stride_, c.stride, 1);
    }
  }

 private:
  StoredRows Gate(int64_t gate) const {
    const int64_t first = gate * (matrix_.count / gates_);
    return matrix_.Block({first + units_.begin, first + units_.end}, {0, matrix_.width});
  }

  StoredRows matrix_;
  int gates_;
  Range units_;
  int64_t stride_;
  Panels<T> panels_;
  bool in_place_;
};

}  // namespace jax_ext::JAX_EXT_ISA
