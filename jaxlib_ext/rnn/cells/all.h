// The list of cells.
#pragma once

#include "jaxlib_ext/rnn/cells/elman.h"
#include "jaxlib_ext/rnn/cells/gru.h"
#include "jaxlib_ext/rnn/cells/lstm.h"

namespace jax_ext {

// Calls function(name, cell) for each cell. Exported programs hold the names, and their GPU
// descriptors hold the indices, so a new cell goes last.
template <class Function>
void EachCell(const Function& function) {
  function("elman_relu", Elman<true>{});
  function("elman_tanh", Elman<false>{});
  function("lstm", Lstm{});
  function("gru", Gru{});
  function("lstm_projected", ProjectedLstm{});
  function("gru_reset_before", GruResetBefore{});
}

// Calls function(cell) with the cell at an index in that list.
template <class Function>
void WithCell(int index, const Function& function) {
  EachCell([&](const char*, auto cell) {
    if (index-- == 0) function(cell);
  });
}

}  // namespace jax_ext
