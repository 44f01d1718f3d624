// One call to a stack of recurrent layers, after its buffers have been checked.
#pragma once

#include "jaxlib_ext/ffi/prepared.h"
#include "jaxlib_ext/rnn/buffers.h"

namespace jax_ext {

// The parameters of one direction of one layer.
enum Part { kInput, kHidden, kProjection, kInputBias, kHiddenBias, kParts };

// One of them, as elements of a buffer from `offset` on. The buffer is absent if it is.
struct StoredPart {
  Tensor tensor;
  int64_t offset = 0;
};

struct RnnProblem : RnnBuffers {
  Batch batch;
  Type compute;
  bool reverse;  // Whether the first direction runs from the end.

  Tensor resets;  // Optional; (B, T). True cuts the state between a step and the one before it.
  Tensor saved;   // For training; (B, T, SavedWidth()).
  // kParts for each layer and direction. All have the same batch axes, as do all the gradients.
  const StoredPart *parts, *d_parts;
  // Whether the matrices are prepared. Their scales and zero points are listed as the parts are.
  bool prepared;
  PreparedFormat format;
  const StoredPart *scales, *zero_points;
  // The narrowest type that products may round their operands to: `compute`, or bfloat16.
  Type precision;

  // Of one set of weights, roughly.
  double WeightBytes() const {
    const double each =
        prepared ? 1.0 * format.ColumnBytes(outputs) / outputs : SizeOf(parts[kHidden].tensor.type);
    return each * WeightCount();
  }
  bool RunsBackward(int64_t direction) const { return reverse != (direction == 1); }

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
