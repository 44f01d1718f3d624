// Products of matrices of any size, on several threads.
#pragma once

#include "jaxlib_ext/cpu/matmul/pack.h"
#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext::JAX_EXT_ISA {

// c = a b or c += a b, with a transposed first if `transpose_a`.
struct LargeProduct {
  StoredRows a;
  bool transpose_a;
  StoredRows b, c;
  Update update;
};

// The products run at once, so their results must not overlap. The bits do not depend on threads.
// The operands may be rounded to `precision`.
template <class T>
void MultiplyLarge(const LargeProduct* products, int count, const Team& team,
                   Type precision = kTypeOf<T>);

}  // namespace jax_ext::JAX_EXT_ISA
