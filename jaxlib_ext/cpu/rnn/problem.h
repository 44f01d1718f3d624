// One call to a stack of recurrent layers, after its buffers have been checked.
#pragma once

#include "jaxlib_ext/common/tensor.h"
#include "jaxlib_ext/cpu/rnn/cells/traits.h"

namespace jax_ext {

// Where one direction of one layer has its parameters in the flat weights, in elements.
struct WeightOffsets {
  int64_t input, hidden, projection, input_bias, hidden_bias;
};

// Shapes are given after the batch axes, which come from vmap. B: rows, T: steps, L: layers,
// D: directions, H: units, P: the width of a direction's output, which is H unless projected.
struct RnnProblem {
  Batch batch;
  int64_t rows, steps, layers, directions, inputs, units, outputs;
  int cell;
  CellTraits traits{};
  bool reverse;  // Whether the first direction runs from the end.
  bool has_biases;
  Type compute;

  Tensor x;         // (B, T, inputs)
  Tensor weights;   // Flat.
  Tensor h_0, c_0;  // Optional; (L D, B, P) and (L D, B, H).
  Tensor lengths;   // Optional; (B).
  Tensor resets;    // Optional; (B, T). True cuts the state between a step and the one before it.

  Tensor y, h_n, c_n;  // (B, T, D P), and like the initial states.
  Tensor saved;        // For training; (B, T, SavedWidth()).

  // The backward pass only. All are optional.
  Tensor d_y, d_h_n, d_c_n, d_x, d_h_0, d_c_0, d_weights;

  int64_t InputWidth(int64_t layer) const { return layer == 0 ? inputs : directions * outputs; }
  bool RunsBackward(int64_t direction) const { return reverse != (direction == 1); }

  WeightOffsets Offsets(int64_t layer, int64_t direction) const;
  int64_t WeightCount() const;

  // A step's saved values are a record for each layer and direction, then the outputs of all but
  // the last layer. A record is the cell's planes, any passed to a second stage, and the previous
  // output.
  int64_t PassedOffset() const { return traits.saved_planes * units; }
  int64_t PreviousOffset() const { return PassedOffset() + (traits.stages() - 1) * units; }
  int64_t RecordOffset(int64_t layer, int64_t direction) const {
    return (layer * directions + direction) * (PreviousOffset() + outputs);
  }
  int64_t OutputOffset(int64_t layer) const {
    return RecordOffset(layers, 0) + layer * directions * outputs;
  }
  int64_t SavedWidth() const { return OutputOffset(layers - 1); }
};

}  // namespace jax_ext
