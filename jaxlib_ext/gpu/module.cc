// The Python module jaxlib_ext._cuda or jaxlib_ext._rocm, as JAX_EXT_MODULE says.
#include "jaxlib_ext/gpu/handler.h"

namespace jax_ext::gpu {
namespace {

namespace ffi = xla::ffi;

struct OnGpu {
  template <Operation operation>
  static XLA_FFI_Error* Run(XLA_FFI_CallFrame* frame) {
    const auto run = [](Stream stream, ffi::ScratchAllocator scratch, auto... parts) {
      return Guarded([&] {
        Call call(parts...);
        const auto allocate = [&](uint64_t bytes) {
          return scratch.Allocate(bytes, /*alignment=*/16).value_or(nullptr);
        };
        operation(call, {stream, allocate});
      });
    };
    static auto* handler = ffi::Ffi::Bind()
                               .Ctx<ffi::PlatformStream<Stream>>()
                               .Ctx<ffi::ScratchAllocator>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs()
                               .To(run)
                               .release();
    return handler->Call(frame);
  }
};

}  // namespace

PYBIND11_MODULE(JAX_EXT_MODULE, module) { DefineModule<OnGpu>(module); }

}  // namespace jax_ext::gpu
