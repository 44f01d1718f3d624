// Makes an operation into a handler that XLA can call on the CPU, with its pool of threads.
#pragma once

#include "jaxlib_ext/common/call.h"
#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/scratch.h"

namespace jax_ext {

using Operation = void (*)(Call& call, const Team& team);

template <Operation operation>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  const auto run = [](ffi::ThreadPool pool, auto... parts) {
    return Guarded([&] {
      Call call(parts...);
      call.EachResult(PrepareResult);
      const auto schedule = [&pool](Team::Job job) { pool.Schedule(std::move(job)); };
      operation(call, Team(pool.num_threads(), schedule));
    });
  };
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(run)
                             .release();
  return handler->Call(frame);
}

}  // namespace jax_ext
