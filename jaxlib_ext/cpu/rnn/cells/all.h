// The list of cells.
#pragma once

#include "jaxlib_ext/cpu/rnn/cells/elman.h"
#include "jaxlib_ext/cpu/rnn/cells/gru.h"
#include "jaxlib_ext/cpu/rnn/cells/lstm.h"

namespace jax_ext {

// Calls function(name, cell) for each cell. Exported programs hold the names.
template <class Function>
void EachCell(const Function& function) {
  function("lstm", Lstm{});
  function("lstm_projected", ProjectedLstm{});
  function("gru", Gru{});
  function("gru_reset_before", GruResetBefore{});
  function("elman_tanh", Elman<false>{});
  function("elman_relu", Elman<true>{});
}

// Calls function(cell) with the cell at an index in that list.
template <class Function>
void WithCell(int index, const Function& function) {
  EachCell([&](const char*, auto cell) {
    if (index-- == 0) function(cell);
  });
}

}  // namespace jax_ext
