// The recurrent entry points: they check a call's buffers and run the selected kernels.
#pragma once

#include "jaxlib_ext/common/call.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext {

void RnnForward(Call& call, const Team& team);
void RnnBackward(Call& call, const Team& team);

}  // namespace jax_ext
