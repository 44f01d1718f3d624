// The Python module jaxlib_ext._cpu.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "jaxlib_ext/cpu/attention/operations.h"
#include "jaxlib_ext/cpu/handler.h"
#include "jaxlib_ext/cpu/instruction_set.h"
#include "jaxlib_ext/cpu/rnn/operations.h"
#include "jaxlib_ext/gpu/rnn_descriptor.h"

namespace jax_ext {
namespace {

namespace py = pybind11;

template <Operation operation>
py::capsule Capsule() {
  return py::capsule(reinterpret_cast<void*>(&Handler<operation>));
}

// Exported programs hold these names. A name keeps its meaning for good: a change that is not a
// new optional buffer or attribute takes a new version.
py::dict Targets() {
  py::dict targets;
  targets["jax_ext_attention_forward_v1"] = Capsule<AttentionForward>();
  targets["jax_ext_attention_backward_v1"] = Capsule<AttentionBackward>();
  targets["jax_ext_rnn_forward_v1"] = Capsule<RnnForward>();
  targets["jax_ext_rnn_backward_v1"] = Capsule<RnnBackward>();
  return targets;
}

int64_t SpinMultiplyAdds(int64_t rounds) {
  return SelectedKernels(Type::kFloat32).spin_multiply_adds(rounds);
}

int64_t SpinProducts(int64_t rounds) {
  return SelectedKernels(Type::kFloat32).spin_products(rounds);
}

// Here and not in a vendor's module, so that a program for a GPU lowers without one.
py::bytes PackRnnDescriptor(const std::string& cell, const std::string& dtype, int64_t layers,
                            int64_t inputs, int64_t units, int64_t projection, bool bidirectional,
                            bool biases, bool allow_tf32) {
  return gpu::Pack({gpu::CellNamed(cell), gpu::ElementNamed(dtype), layers, inputs, units,
                    projection, bidirectional, biases, allow_tf32});
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("ffi_version") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("targets", Targets);
  module.def("supported_instruction_sets", SupportedInstructionSets);
  module.def("instruction_set", SelectedInstructionSet);
  module.def("select_instruction_set", SelectInstructionSet, py::arg("name"));
  module.def("force_thread_count", ForceThreadCount, py::arg("threads"));
  module.def("poison_fresh_memory", PoisonFreshMemory, py::arg("enabled"));
  module.def("pack_rnn_descriptor", PackRnnDescriptor, py::kw_only(), py::arg("cell"),
             py::arg("dtype"), py::arg("layers"), py::arg("inputs"), py::arg("units"),
             py::arg("projection"), py::arg("bidirectional"), py::arg("biases"),
             py::arg("allow_tf32"));
  module.def("spin_products", SpinProducts, py::arg("rounds"),
             py::call_guard<py::gil_scoped_release>());
  module.def("spin_multiply_adds", SpinMultiplyAdds, py::arg("rounds"),
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace jax_ext
