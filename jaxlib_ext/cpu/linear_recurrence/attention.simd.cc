// Linear attention: in chunks where that is faster, and otherwise token by token.
#include "jaxlib_ext/cpu/linear_recurrence/attention.h"

namespace jax_ext::JAX_EXT_ISA {
namespace {

// With less than these, a chunk's products do not repay its weights. The choice changes the bits,
// so it must not depend on the threads.
constexpr int64_t kFewestSteps = 8, kSmallestState = 16 * 16;

template <class T>
void LinearAttention(const LinearAttentionProblem& p, const Team& team) {
  if (DecayWidth(p) > 1 || p.steps < kFewestSteps || p.width * p.value_width < kSmallestState) {
    return AttendByToken<T>(p, team, nullptr);
  }
  const int64_t pieces = p.batch.size * PiecesPerExample(p);
  const Scratch flags(1, pieces * sizeof(bool));
  bool* const failed = reinterpret_cast<bool*>(flags.Share(0));
  Fill(failed, pieces, false);
  AttendInChunks<T>(p, team, failed);
  if (std::memchr(failed, true, pieces)) AttendByToken<T>(p, team, failed);
}

}  // namespace

JAX_EXT_DEFINE_KERNEL(LinearAttention)

}  // namespace jax_ext::JAX_EXT_ISA
