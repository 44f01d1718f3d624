// Shares a layer's time loop between threads.
//
// Directions and slices of the batch are independent, so they are used first. If that leaves
// threads idle, or would make each read more weights than its cache holds, the units are split into
// parts too, which then advance in step. No choice here changes a result's bits.
#pragma once

#include "jaxlib_ext/cpu/rnn/sequences.h"
#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext {

class Partition {
 public:
  struct Task {
    int64_t index, direction, slice, part;
    Range ranks;
    Range units, outputs;  // The part's share of H and of P.
  };

  Partition(const RnnProblem& problem, const Sequences& sequences, int lanes, const Team& team);
  ~Partition();

  // For each layer in turn, calls work(worker, layer, task, turn) for every task, with turns from 0
  // up to `turns`. Turn 0 ends everywhere before turn 1 starts. Later turns wait for all the parts
  // of the same direction and slice.
  void Run(int64_t layers, int64_t turns, Callback<int, int64_t, const Task&, int64_t> work) const;

  int workers;
  int64_t slices, parts, tasks;
  int64_t most_rows;                 // In a slice.
  int64_t most_units, most_outputs;  // In a part, padded to whole vectors.

 private:
  const Team& team_;
  int64_t rounds_;  // 2 if the directions run one after the other.
  std::vector<Task> tasks_;
};

}  // namespace jax_ext
