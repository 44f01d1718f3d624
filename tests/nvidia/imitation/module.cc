// The GPU handlers' core, bound on the CPU platform with the host's memory for a device.
#include <pybind11/stl.h>

#include <cstring>

#include "jaxlib_ext/gpu/handler.h"
#include "tests/nvidia/imitation/state.h"

namespace imitation {
namespace {

namespace ffi = xla::ffi;
namespace gpu = jax_ext::gpu;

thread_local std::vector<std::vector<char>> blocks;
int stream;  // Only its address matters.

void* Allocate(uint64_t bytes) {
  State& state = State::Get();
  if (state.Fails("allocate")) return nullptr;
  state.Add("allocated bytes", bytes);
  if (bytes > 1 << 30) return nullptr;
  return blocks.emplace_back(bytes, char(0xFF)).data();
}

const gpu::Device device{&stream, Allocate};

struct OnCpu {
  template <gpu::Operation operation>
  static XLA_FFI_Error* Run(XLA_FFI_CallFrame* frame) {
    const auto run = [](auto... parts) {
      blocks.clear();
      return jax_ext::Guarded([&] {
        jax_ext::Call call(parts...);
        call.EachResult([](void* memory, int64_t bytes) { std::memset(memory, 0xFF, bytes); });
        operation(call, device);
      });
    };
    static auto* handler =
        ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(run).release();
    return handler->Call(frame);
  }
};

}  // namespace

bool IsAllocated(const void* memory, uint64_t bytes) {
  for (const std::vector<char>& block : blocks) {
    if (block.data() == memory) return bytes <= block.size();
  }
  return false;
}

PYBIND11_MODULE(JAX_EXT_MODULE, module) {
  namespace py = pybind11;
  gpu::DefineModule<OnCpu>(module);
  module.def("calls", [] { return State::Get().calls; });
  module.def("counts", [] { return State::Get().counts; });
  const auto reset = [](int64_t failing_call, const std::string& fault) {
    State& state = State::Get();
    state.calls.clear();
    state.failing_call = failing_call, state.fault = fault;
  };
  module.def("reset", reset, py::arg("failing_call") = -1, py::arg("fault") = "");
}

}  // namespace imitation
