// The Python module jaxlib_ext._cuda or jaxlib_ext._rocm, as JAX_EXT_MODULE says.
#include "jaxlib_ext/gpu/module.h"

namespace jax_ext::gpu {
namespace {

namespace ffi = xla::ffi;

struct OnGpu {
  template <Operation operation>
  static XLA_FFI_Error* Run(XLA_FFI_CallFrame* frame) {
    return Handle(frame, BindCall().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::ScratchAllocator>(),
                  [](Call& call, Stream stream, ffi::ScratchAllocator& scratch) {
                    const auto allocate = [&](uint64_t bytes) {
                      return scratch.Allocate(bytes, /*alignment=*/16).value_or(nullptr);
                    };
                    operation(call, {stream, allocate, /*alignment=*/256});
                  });
  }
};

}  // namespace

PYBIND11_MODULE(JAX_EXT_MODULE, module, pybind11::mod_gil_not_used()) {
  DefineModule<OnGpu>(module);
}

}  // namespace jax_ext::gpu
