#include "jaxlib_ext/cpu/rnn/problem.h"

namespace jax_ext {

WeightOffsets RnnProblem::Offsets(int64_t layer, int64_t direction) const {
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

int64_t RnnProblem::WeightCount() const { return Offsets(has_biases ? layers : 0, 0).input_bias; }

}  // namespace jax_ext
