// Attention's kernels for the instruction set being compiled. T is the type computed in.
#pragma once

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
void AttendForward(const AttentionProblem& problem, const Team& team);
// The forward pass when each key head has fewer query rows than a vector has lanes.
template <class T>
void AttendFewRows(const AttentionProblem& problem, const Team& team);
template <class T>
void AttendBackward(const AttentionProblem& problem, const Team& team);

}  // namespace jax_ext::JAX_EXT_ISA
