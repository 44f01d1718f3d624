// The recurrent handlers' core: the same steps for every vendor.
#pragma once

#include <functional>

#include "jaxlib_ext/gpu/vendor.h"

namespace jax_ext::gpu {

// What XLA lends to a call. Tests supply their own, to run the core on the CPU.
struct Device {
  Stream stream;
  // Memory that lasts for all that the call queues, or null.
  std::function<void*(uint64_t bytes)> allocate;
};

// Lengths must lie in 1..steps. Past them, `y` and `d_x` are left undefined.
void RnnForward(Call& call, const Device& device);
void RnnBackward(Call& call, const Device& device);

}  // namespace jax_ext::gpu
