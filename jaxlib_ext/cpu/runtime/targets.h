// The registry of the operations that XLA can call on the CPU. Each adds itself as the plugin
// loads.
#pragma once

#ifdef JAX_EXT_ISA
#error "Targets are registered on any processor, so not from a *.simd.cc file."
#endif

#include <map>

#include "jaxlib_ext/cpu/runtime/parallel.h"
#include "jaxlib_ext/cpu/runtime/recording.h"
#include "jaxlib_ext/cpu/runtime/scratch.h"
#include "jaxlib_ext/ffi/call.h"

namespace jax_ext {

// Checks a call's buffers and runs the selected kernel.
using Operation = void (*)(Call& call, const Team& team);

struct Target {
  Operation operation;
  XLA_FFI_Handler* handler;  // Runs it with XLA's pool of threads.
};

// By name. A name that was registered twice is there twice, for the module to refuse.
inline std::multimap<std::string, Target>& Targets() {
  static auto* targets = new std::multimap<std::string, Target>;
  return *targets;
}

// A static one registers a target. Exported programs hold the name, which keeps its meaning for
// good: a change that is not a new optional buffer or attribute takes a new version.
template <Operation operation>
struct Registration {
  explicit Registration(const char* name) { Targets().insert({name, {operation, Handler}}); }

  static XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
    using Pool = xla::ffi::ThreadPool;
    return Handle(frame, BindCall().Ctx<Pool>(), [](Call& call, Pool& pool) {
      if (Recording* recording = CurrentRecording()) recording->bytes += call.Bytes();
      const auto schedule = [&pool](Team::Job job) { pool.Schedule(std::move(job)); };
      const Team team(AssumedPoolSize(pool.num_threads()), schedule);
      call.EachResult([&](void* memory, int64_t bytes) {
        if (call.HoldsOperand(memory)) return;
        PrepareResult(memory, bytes);
        MapPages(memory, bytes, team);
      });
      operation(call, team);
    });
  }
};

}  // namespace jax_ext
