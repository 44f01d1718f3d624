#include "jaxlib_ext/rnn/layout.h"

#include <stdexcept>
#include <string>

#include "jaxlib_ext/rnn/cells/all.h"

namespace jax_ext {

WeightOffsets RnnLayout::Offsets(int64_t layer, int64_t direction) const {
  const int64_t gate_rows = traits.gates * units;
  const int64_t projection = traits.second_stage == SecondStage::kProjection ? outputs * units : 0;
  const auto matrices = [&](int64_t of) {
    return gate_rows * (InputWidth(of) + outputs) + projection;
  };
  const auto matrices_before = [&](int64_t end) {
    return end == 0 ? 0 : directions * (matrices(0) + (end - 1) * matrices(1));
  };
  WeightOffsets offsets;
  offsets.input = matrices_before(layer) + direction * matrices(layer);
  offsets.hidden = offsets.input + gate_rows * InputWidth(layer);
  offsets.projection = offsets.hidden + gate_rows * outputs;
  offsets.input_bias = matrices_before(layers) + (layer * directions + direction) * 2 * gate_rows;
  offsets.hidden_bias = offsets.input_bias + gate_rows;
  return offsets;
}

int64_t RnnLayout::WeightCount() const { return Offsets(has_biases ? layers : 0, 0).input_bias; }

int CellNamed(std::string_view name) {
  int index = 0, found = -1;
  EachCell([&](const char* each, auto) {
    if (name == each) found = index;
    ++index;
  });
  if (found >= 0) return found;
  throw std::invalid_argument("cell: expected the name of a cell that this jaxlib_ext has, got " +
                              std::string(name));
}

CellTraits TraitsOf(int cell) {
  CellTraits traits{};
  WithCell(cell, [&](auto found) { traits = found.kTraits; });
  return traits;
}

}  // namespace jax_ext
