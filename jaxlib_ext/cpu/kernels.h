// What each instruction set provides.
#pragma once

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/parallel.h"

namespace jax_ext {

struct Kernels {
  void (*attention_forward)(const AttentionProblem&, const Team&);
  void (*attention_backward)(const AttentionProblem&, const Team&);
  // Does nothing but independent multiply-adds, and returns how many. Benchmarks time it to learn
  // the processor's peak.
  int64_t (*spin_multiply_adds)(int64_t rounds);
};

struct KernelsByType {
  Kernels float32, float64;
};

}  // namespace jax_ext
