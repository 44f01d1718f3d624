// Takes the buffers of prepared weights from a call.
#pragma once

#include "jaxlib_ext/ffi/call.h"
#include "jaxlib_ext/ffi/prepared.h"

namespace jax_ext {

// From the type of `panels` and, for version 2, the attributes `bits`, `group_size` and `rounds`.
PreparedFormat ReadPreparedFormat(Call& call);

struct PreparedBuffers {
  Tensor panels, scales, zero_points;
};

// The zero points have the shape of the scales.
PreparedBuffers TakePrepared(Call& call, const PreparedFormat& format, Shape panels, Shape scales);

}  // namespace jax_ext
