// The recurrent kernels for the instruction set being compiled. T is the type computed in.
#pragma once

#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/sequences.h"

namespace jax_ext::JAX_EXT_ISA {

template <class T>
void RecurForward(const RnnProblem& problem, Sequences& sequences, const Team& team);
template <class T>
void RecurBackward(const RnnProblem& problem, Sequences& sequences, const Team& team);

}  // namespace jax_ext::JAX_EXT_ISA
