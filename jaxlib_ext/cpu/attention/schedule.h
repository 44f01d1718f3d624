// Orders the backward pass so that tasks which run together never add to the same element, and
// each element's terms are added in an order that does not depend on the number of threads.
//
// A head is one key head of one batch element. Its queries and keys are cut into chunks, and in
// round r chunk i of the shorter side meets chunk i + r of the other, modulo their number. Windows
// and documents lie along few such diagonals, and the other rounds are left out. A task waits only
// for the last ones that had its chunks, and not for their whole round. Heads that share a
// gradient, because it is broadcast over them, take turns inside a task. To keep some parallelism
// they are dealt into a few groups, each with its own copy of the shared gradients.
#pragma once

#include <vector>

#include "jaxlib_ext/cpu/attention/problem.h"
#include "jaxlib_ext/cpu/runtime/parallel.h"

namespace jax_ext {

// One head's chunk of queries against one of its chunks of keys.
struct ChunkPair {
  int64_t example, key_head;
  int64_t first_query, end_query, first_key, end_key;
  AttentionGradients gradients;  // Where to add.
  // Whether no other pair adds to the gradients of its queries, or of its keys and values. Those
  // are then not zeroed beforehand, and it must write all of its rows.
  bool owns_queries, owns_keys;
};

class BackwardSchedule {
 public:
  BackwardSchedule(const AttentionProblem& problem, const Team& team);

  int workers() const { return workers_; }
  // The most keys in a ChunkPair.
  int64_t key_chunk() const { return key_chunk_; }

  // Zeroes the gradients, and calls add(worker, pair) for every pair in which a key may be seen.
  void Run(Callback<int, const ChunkPair&> add) const;

 private:
  int64_t AxisSize(int axis) const;
  bool Broadcasts(const Tensor& gradient, int axis) const;
  bool IsShared(int axis) const;
  bool IsShared(const Tensor& gradient) const;
  void Locate(int64_t separate_index, int64_t sharing_index, ChunkPair& pair) const;
  std::vector<Range> VisibleKeyChunks() const;
  std::vector<int64_t> RoundsWithWork(const std::vector<Range>& visible_chunks) const;

  const AttentionProblem& p_;
  const Team& team_;
  int64_t separate_heads_ = 1, sharing_heads_ = 1, copies_ = 1, copy_bytes_ = 0;
  int64_t query_chunk_, key_chunk_, query_chunks_, key_chunks_, tasks_;
  bool owns_queries_, owns_keys_;
  int workers_;
};

}  // namespace jax_ext
