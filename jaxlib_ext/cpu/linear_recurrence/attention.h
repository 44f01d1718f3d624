// The two forms of linear attention, which attention.simd.cc chooses between.
#pragma once

#include "jaxlib_ext/cpu/linear_recurrence/sequence.h"

namespace jax_ext::JAX_EXT_ISA {

// The work falls into independent pieces: each example's heads or, going back, its tasks.
inline int64_t PiecesPerExample(const LinearAttentionProblem& p) {
  return p.backward ? p.tasks_per_example : p.heads;
}

inline int64_t DecayWidth(const LinearAttentionProblem& p) {
  return p.log_decay ? p.log_decay.dims[p.log_decay.rank - 1] : 0;
}

// Runs the pieces for which `wanted` is true, or all if it is null.
template <class T>
void AttendByToken(const LinearAttentionProblem& p, const Team& team, const bool* wanted);

// For a decay that a head's rows share. It sets `failed` for each piece that met a value which is
// not finite. Its products would have spread that to earlier steps, and across resets.
template <class T>
void AttendInChunks(const LinearAttentionProblem& p, const Team& team, bool* failed);

// Some value columns of one head's sequence.
struct Head {
  Head() = default;
  Head(const LinearAttentionProblem& p, int64_t example, int64_t index, Range columns)
      : sequence(p, example),
        index(index),
        columns(columns),
        queries(sequence.Of(p.query), index / (p.heads / p.key_heads), {0, p.width}),
        keys(sequence.Of(p.key), index / (p.heads / p.key_heads), {0, p.width}),
        values(Like(p.value)),
        log_decays(sequence.Of(p.log_decay), index, {0, DecayWidth(p)}),
        betas(sequence.Of(p.beta), index, {0, 1}) {}

  // Its part of a tensor that has the values' shape.
  Columns Like(const Tensor& tensor) const { return {sequence.Of(tensor), index, columns}; }
  // Its part of a state, with the state's rows in the place of steps.
  Columns State(const Tensor& tensor) const {
    const Slice whole = sequence.Of(tensor);
    return {{whole.data ? whole.At(index) : nullptr, whole.type, {whole.stride[1]}}, 0, columns};
  }

  Sequence sequence;
  int64_t index;
  Range columns;
  Columns queries, keys, values, log_decays, betas;
};

template <class... Arrays>
void ListSteps(Prefetcher& prefetcher, Range steps, const Arrays&... arrays) {
  (arrays.ListIn(prefetcher, steps), ...);
}

template <class T>
void WriteTransposed(const Columns& to, Range steps, Rows<T> from, Update update, T scale = 1) {
  if (to) Pack<T>::TransposedBack({from.data, from.stride}, to.At(steps), update, scale);
}

}  // namespace jax_ext::JAX_EXT_ISA
