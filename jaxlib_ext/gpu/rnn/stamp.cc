#include "jaxlib_ext/gpu/rnn/stamp.h"

#include <atomic>
#include <random>

namespace jax_ext::gpu {
namespace {

struct Stamp {
  uint32_t algorithm, row, rows, process;
  uint64_t call;
};
static_assert(sizeof(Stamp) == kStampWords * sizeof(uint32_t));

// Another process may have another version of the library.
uint32_t ThisProcess() {
  static const uint32_t token = std::random_device()() | 1;
  return token;
}

}  // namespace

void WriteStamps(const RnnPlan& plan, std::optional<Algorithm> algorithm, Stream stream) {
  if (!algorithm) return FillWithZeros(plan.stamps.data, plan.stamps.Bytes(), stream);
  static std::atomic<uint64_t> calls;
  const Stamp first{uint32_t(*algorithm), 0, uint32_t(plan.rows), ThisProcess(), ++calls};
  std::vector<Stamp> stamps(plan.rows, first);
  for (int64_t row = 0; row < plan.rows; ++row) stamps[row].row = row;
  CopyToDevice(plan.stamps.data, stamps.data(), plan.stamps.Bytes(), stream);
}

std::optional<Algorithm> ReadStamps(const RnnPlan& plan, Stream stream) {
  std::vector<Stamp> stamps(plan.rows);
  CopyToHost(stamps.data(), plan.stamps.data, plan.stamps.Bytes(), stream);
  for (int64_t row = 0; row < plan.rows; ++row) {
    const Stamp& stamp = stamps[row];
    const bool same_call = stamp.process == ThisProcess() && stamp.call == stamps[0].call;
    if (!same_call || stamp.row != row || stamp.rows != plan.rows) return std::nullopt;
  }
  return Algorithm(stamps[0].algorithm);
}

}  // namespace jax_ext::gpu
