// The Python module jaxlib_ext._cpu.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "jaxlib_ext/cpu/matmul/peak.h"
#include "jaxlib_ext/cpu/runtime/features.h"
#include "jaxlib_ext/cpu/runtime/targets.h"
#include "jaxlib_ext/rnn/descriptor.h"

namespace jax_ext {
namespace {

namespace py = pybind11;

py::dict Capsules() {
  py::dict capsules;
  for (const auto& [name, target] : Targets()) {
    if (capsules.contains(name)) throw py::import_error(name + " is registered twice");
    capsules[name.c_str()] = py::capsule(reinterpret_cast<void*>(target.handler));
  }
  return capsules;
}

template <auto kernel>
int64_t Spin(int64_t rounds) {
  const py::gil_scoped_release release;
  return kernel(Type::kFloat32)(rounds);
}

// The bytes, and for each run its workers, phases, seconds, prerequisites and groups.
py::tuple EndRecording() {
  const Recording recording = StopRecording();
  py::list runs;
  for (const RecordedRun& run : recording.runs) {
    py::list prerequisites;
    for (const auto& [tasks] : run.prerequisites)
      prerequisites.append(py::make_tuple(tasks[0], tasks[1]));
    runs.append(py::make_tuple(run.workers, run.phases, run.seconds, prerequisites, run.groups));
  }
  return py::make_tuple(recording.bytes, runs);
}

// Here and not in a vendor's module, so that a program for a GPU lowers without one.
py::bytes PackRnnDescriptor(const std::string& cell, const std::string& dtype, int64_t layers,
                            int64_t inputs, int64_t units, int64_t projection, bool bidirectional,
                            bool biases, bool allow_tf32) {
  return gpu::Pack({CellNamed(cell), gpu::ElementNamed(dtype), layers, inputs, units, projection,
                    bidirectional, biases, allow_tf32});
}

}  // namespace

PYBIND11_MODULE(_cpu, module, py::mod_gil_not_used()) {
  module.attr("ffi_version") = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("targets", Capsules);
  module.def("supported_instruction_sets", SupportedInstructionSets);
  module.def("instruction_set", SelectedInstructionSet);
  module.def("select_instruction_set", SelectInstructionSet, py::arg("name"));
  module.def("force_thread_count", ForceThreadCount, py::arg("threads"));
  module.def("assume_pool_size", AssumePoolSize, py::arg("threads"));
  module.def("start_recording", StartRecording);
  module.def("stop_recording", EndRecording);
  module.def("poison_fresh_memory", PoisonFreshMemory, py::arg("enabled"));
  module.def("pack_rnn_descriptor", PackRnnDescriptor, py::kw_only(), py::arg("cell"),
             py::arg("dtype"), py::arg("layers"), py::arg("inputs"), py::arg("units"),
             py::arg("projection"), py::arg("bidirectional"), py::arg("biases"),
             py::arg("allow_tf32"));
  module.def("spin_products", Spin<SpinProducts>, py::arg("rounds"));
  module.def("spin_multiply_adds", Spin<SpinMultiplyAdds>, py::arg("rounds"));
}

}  // namespace jax_ext
