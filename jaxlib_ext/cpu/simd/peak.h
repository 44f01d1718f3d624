// A loop that keeps the multiply-add units full.
#pragma once

#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
int64_t SpinMultiplyAdds(int64_t rounds) {
  constexpr int kChains = kRegisters * 3 / 4;
  volatile T opaque = 0.75;  // Keeps the compiler from working the sums out, or dropping them.
  const Vector<T> factor = Splat<T>(opaque);
  Vector<T> sums[kChains];
  JAX_EXT_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = Splat<T>(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    JAX_EXT_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = MultiplyAdd(sums[i], factor, factor);
  }
  JAX_EXT_UNROLL
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  for (int lane = 0; lane < kLanes<T>; ++lane) opaque = sums[0][lane];
  return rounds * kChains * kLanes<T>;
}

}  // namespace jax_ext::JAX_EXT_ISA
