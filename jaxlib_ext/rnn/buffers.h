// The buffers that a recurrent call has on every device, and their checks.
#pragma once

#include <initializer_list>

#include "jaxlib_ext/ffi/tensor.h"
#include "jaxlib_ext/rnn/layout.h"

namespace jax_ext {

class Call;

// Shapes are given after any batch axes, which come from vmap. B: rows, T: steps, L: layers,
// D: directions, H: units, P: outputs.
struct RnnBuffers : RnnLayout {
  int64_t rows, steps;
  bool in_parts = false;  // Whether the caller takes the weights itself, a buffer for each.

  Tensor x;         // (B, T, inputs)
  Tensor weights;   // Flat, unless they come in parts.
  Tensor h_0, c_0;  // Optional; (L D, B, P) and (L D, B, H).
  Tensor lengths;   // Optional; (B).

  Tensor y;         // (B, T, D P)
  Tensor h_n, c_n;  // Optional; like the initial states.

  // The backward pass only. All are optional.
  Tensor d_y, d_h_n, d_c_n, d_x, d_h_0, d_c_0, d_weights;

  // Takes one pass's buffers, once the sizes are set. Floating ones must have one of `types`.
  // With `time_major`, B and T change places in `x`, `y` and their gradients.
  void Take(Call& call, bool backward, std::initializer_list<Type> types, bool time_major = false);
};

}  // namespace jax_ext
