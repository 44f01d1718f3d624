#include "jaxlib_ext/cpu/runtime/cache.h"

#include "jaxlib_ext/ffi/tensor.h"

#if __has_include(<unistd.h>)
#include <unistd.h>
#endif

namespace jax_ext {

int64_t CoreCacheBytes() {
  static const int64_t bytes = [] {
    int64_t reported = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    // A larger one is shared by a cluster of cores.
    return reported > 0 ? Clamp(reported, 256 << 10, 2 << 20) : 1 << 20;
  }();
  return bytes;
}

}  // namespace jax_ext
