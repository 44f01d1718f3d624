// Finds NVIDIA's libraries by name. JAX has loaded its own by then, so those are the ones found.
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "jaxlib_ext/gpu/cudnn/api.h"

namespace jax_ext::gpu::nvidia {
namespace {

void* Found(void* address, const std::string& name) {
  if (address) return address;
  const char* reason = dlerror();
  throw std::runtime_error("could not load " + name + (reason ? std::string(": ") + reason : ""));
}

void* Open(const std::string& name) { return Found(dlopen(name.c_str(), RTLD_LAZY), name); }

Api Load() {
  Api api{};
#define JAX_EXT_FIND(name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(Found(dlsym(library, #name), #name));
  void* library = Open("libcudnn.so.9");
  JAX_EXT_CUDNN_FUNCTIONS(JAX_EXT_FIND)
  // Both runtimes may be installed, and the driver may be too old for the one that is not in use.
  library = Open("libcudart.so." + std::to_string(api.cudnnGetCudartVersion() / 1000));
  JAX_EXT_CUDA_FUNCTIONS(JAX_EXT_FIND)
#undef JAX_EXT_FIND
  return api;
}

}  // namespace

const Api& LoadedApi() {
  static const Api api = Load();  // After a failure, the next call tries again.
  return api;
}

}  // namespace jax_ext::gpu::nvidia
