// The recurrent handlers' core: the same steps for every vendor.
#pragma once

#include "jaxlib_ext/ffi/call.h"
#include "jaxlib_ext/gpu/runtime/device.h"

namespace jax_ext::gpu {

// Lengths must lie in 1..steps. Past them, `y` and `d_x` are left undefined. The backward pass
// reruns the forward one unless it has a reserve whose stamps show that it is valid.
void RnnForward(Call& call, const Device& device);
void RnnBackward(Call& call, const Device& device);

}  // namespace jax_ext::gpu
