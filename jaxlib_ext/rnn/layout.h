// A stack of recurrent layers, and where its parameters lie in the flat weights.
#pragma once

#include <cstdint>
#include <string_view>

#include "jaxlib_ext/rnn/cells/traits.h"

namespace jax_ext {

// These keep the weights' count, and every product of sizes, far from overflow.
constexpr int64_t kMaxRnnWidth = 1 << 22, kMaxRnnLayers = 1 << 12;

// Where one direction of one layer has its parameters, in elements.
struct WeightOffsets {
  int64_t input, hidden, projection, input_bias, hidden_bias;
};

struct RnnLayout {
  int cell;  // Its index in cells/all.h.
  CellTraits traits;
  int64_t layers, directions, inputs, units;
  int64_t outputs;  // Of one direction: the units, unless they are projected.
  bool has_biases;

  int64_t InputWidth(int64_t layer) const { return layer == 0 ? inputs : OutputWidth(); }
  int64_t OutputWidth() const { return directions * outputs; }
  int64_t StateCount() const { return layers * directions; }

  WeightOffsets Offsets(int64_t layer, int64_t direction) const;
  int64_t WeightCount() const;
};

// Throws std::invalid_argument for a name that is not a cell's.
int CellNamed(std::string_view name);
CellTraits TraitsOf(int cell);

}  // namespace jax_ext
