// What each instruction set provides.
#pragma once

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/parallel.h"
#include "jaxlib_ext/cpu/rnn/problem.h"
#include "jaxlib_ext/cpu/rnn/sequences.h"

namespace jax_ext {

struct Kernels {
  void (*attention_forward)(const AttentionProblem&, const Team&);
  void (*attention_backward)(const AttentionProblem&, const Team&);
  void (*rnn_forward)(const RnnProblem&, Sequences&, const Team&);
  void (*rnn_backward)(const RnnProblem&, Sequences&, const Team&);
  // Does nothing but independent multiply-adds, and returns how many. Benchmarks time it to learn
  // the processor's peak.
  int64_t (*spin_multiply_adds)(int64_t rounds);
  // The same for the microkernel on operands in the first-level cache: the most a product can get.
  int64_t (*spin_products)(int64_t rounds);
};

struct KernelsByType {
  Kernels float32, float64;
};

}  // namespace jax_ext
