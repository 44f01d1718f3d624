// The kernel of a dense layer on prepared weights.
#pragma once

#include "jaxlib_ext/cpu/runtime/dispatch.h"
#include "jaxlib_ext/cpu/runtime/parallel.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext {

// Shapes are given after the batch axes. ffi/prepared.h describes those of the weights.
struct DenseProblem {
  Batch batch;
  int64_t rows, inputs, outputs;

  PreparedFormat format;
  Tensor panels, scales, zero_points;
  Tensor x;     // (rows, inputs), in any floating type.
  Tensor bias;  // Optional; (outputs), in float32.
  Tensor y;     // (rows, outputs), in any floating type.
};

JAX_EXT_DECLARE_KERNEL(DenseForward, void(const DenseProblem&, const Team&))

}  // namespace jax_ext
