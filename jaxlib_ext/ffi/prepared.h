// Prepared weights: a stored format, the same on every processor.
#pragma once

#include "jaxlib_ext/ffi/tensor.h"

namespace jax_ext {

// One vector of AVX-512, and a whole number of any other's.
constexpr int64_t kPreparedWidth = 16;

constexpr int64_t PreparedPanels(int64_t columns) { return CeilDiv(columns, kPreparedWidth); }

// Panels of kPreparedWidth columns, one after another, each row-major. Zeros pad the last.
struct PreparedMatrix {
  const char* panels;
  Type type;
  const float* scales;  // For int8: what multiplies each column, the padding included.
  int64_t depth;
};

}  // namespace jax_ext
