// The forward pass for few queries. T is the type computed in.
#pragma once

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/runtime/parallel.h"
#include "jaxlib_ext/cpu/simd/vector.h"

namespace jax_ext::JAX_EXT_ISA {

// Too few for each key head to fill a vector's lanes. Both passes then sum in another order.
template <class T>
bool HasFewRows(const AttentionProblem& problem) {
  return problem.queries * problem.group < kLanes<T>;
}

template <class T>
void AttendFewRows(const AttentionProblem& problem, const Team& team);

}  // namespace jax_ext::JAX_EXT_ISA
