#include "jaxlib_ext/cpu/attention/problem.h"

namespace jax_ext {

double ForwardWork(const AttentionProblem& p) {
  constexpr int64_t kSoftmaxCost = 32;  // In multiply-adds for each logit.
  constexpr int64_t kReadCost = 8;      // A key costs as much to fetch as to use for so many rows.
  const double keys_seen = Min(p.keys, p.left_window + p.right_window + 1);
  const double rows = static_cast<double>(p.key_heads) * (p.queries * p.group + kReadCost);
  return p.batch.size * rows * keys_seen * (p.width + p.value_width + kSoftmaxCost);
}

}  // namespace jax_ext
