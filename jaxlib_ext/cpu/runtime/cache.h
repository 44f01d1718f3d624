// What the work's division needs to know of the processor. Nothing that changes a result's bits
// may depend on it.
#pragma once

#include <cstdint>

namespace jax_ext {

// The size of a core's second-level cache, or a common size where the system does not tell.
int64_t CoreCacheBytes();

}  // namespace jax_ext
