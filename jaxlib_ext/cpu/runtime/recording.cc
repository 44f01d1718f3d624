#include "jaxlib_ext/cpu/runtime/recording.h"

#include <atomic>
#include <memory>

namespace jax_ext {
namespace {

std::atomic<Recording*> current{nullptr};

}  // namespace

void StartRecording() { delete current.exchange(new Recording); }

Recording StopRecording() {
  const std::unique_ptr<Recording> ended(current.exchange(nullptr));
  return ended ? std::move(*ended) : Recording{};
}

Recording* CurrentRecording() { return current; }

}  // namespace jax_ext
