// Gives the handler the functions that this module links, and holds our declarations of them to
// NVIDIA's headers.
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <type_traits>

#include "jaxlib_ext/gpu/cudnn/api.h"

namespace jax_ext::gpu::nvidia {
namespace {

template <class T>
using Plain = std::conditional_t<std::is_enum_v<T>, int, T>;

template <class Result, class... Parameters>
auto WithInts(Result (*)(Parameters...)) -> Plain<Result> (*)(Plain<Parameters>...);

#define SAME_VALUE(name, value) static_assert(::name == value && sizeof(::name) == sizeof(int));
#define SAME_TYPE(name, ...) \
  static_assert(std::is_same_v<decltype(WithInts(::name)), decltype(WithInts(Api().name))>, #name);

JAX_EXT_NVIDIA_CONSTANTS(SAME_VALUE)
JAX_EXT_CUDA_FUNCTIONS(SAME_TYPE)
JAX_EXT_CUDNN_FUNCTIONS(SAME_TYPE)
static_assert(CUDNN_MAJOR == 9 && CUDNN_RNN_PADDED_IO_ENABLED == kPaddedIoEnabled);
static_assert(int(Status::kSuccess) == CUDNN_STATUS_SUCCESS);
static_assert(int(CudaError::kSuccess) == cudaSuccess);

}  // namespace

#define ADDRESS(name, ...) reinterpret_cast<decltype(Api::name)>(&::name),

const Api& LoadedApi() {
  static const Api api{JAX_EXT_CUDA_FUNCTIONS(ADDRESS) JAX_EXT_CUDNN_FUNCTIONS(ADDRESS)};
  return api;
}

}  // namespace jax_ext::gpu::nvidia
