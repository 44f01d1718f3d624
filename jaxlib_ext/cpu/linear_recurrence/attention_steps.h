// The inner loops of linear attention, on a panel of the state that is `Width` vectors wide.
#pragma once

#include "jaxlib_ext/cpu/linear_recurrence/sequence.h"

namespace jax_ext::JAX_EXT_ISA {

// A row that is to forget has a decay of -0. A product with it would keep NaN and infinities.
template <class T>
JAX_EXT_INLINE bool Forgets(T decay) {
  return decay == 0 && __builtin_signbit(decay);
}

// A chunk's staged steps.
template <class T>
struct Steps {
  Rows<T> query, key, decay;  // An element for each row of the state.
  Rows<T> decayed_key;
  Rows<T> update, output;  // An element for each column. Going back, `output` is its gradient.
  Rows<T> d_value;
};

// state = decay state + key update^T, and in the same pass any output and the next step's
// prediction.
template <int Width, bool kOutputs, bool kPredicts, class T>
[[gnu::noinline]] void StepForward(int64_t rows, T* state, const Steps<T>& steps, int64_t step,
                                   T* prediction, Prefetcher& prefetcher) {
  const T *queries = Row(steps.query, step), *keys = Row(steps.key, step);
  const T *decays = Row(steps.decay, step), *decayed_keys = Row(steps.decayed_key, step + 1);
  Vector<T> update[Width], output[Width] = {}, sums[Width] = {};
  Unrolled<Width>([&](int i) { update[i] = Load(Row(steps.update, step) + i * kLanes<T>); });
  for (int64_t row = 0; row < rows; ++row, state += Width * kLanes<T>) {
    if (row % 16 == 0) prefetcher.Fetch(4 * kCacheLine);
    const Vector<T> key = Splat(keys[row]), decay = Splat(decays[row]);
    const Vector<T> query = Splat(kOutputs ? queries[row] : 0);
    const Vector<T> decayed_key = Splat(kPredicts ? decayed_keys[row] : 0);
    Unrolled<Width>([&](int i) __attribute__((always_inline)) {
      const Vector<T> next = MultiplyAdd(key, update[i], decay * Load(state + i * kLanes<T>));
      Store(state + i * kLanes<T>, next);
      if constexpr (kOutputs) output[i] = MultiplyAdd(query, next, output[i]);
      if constexpr (kPredicts) sums[i] = MultiplyAdd(decayed_key, next, sums[i]);
    });
  }
  Unrolled<Width>([&](int i) {
    if constexpr (kOutputs) Store(Row(steps.output, step) + i * kLanes<T>, output[i]);
    if constexpr (kPredicts) Store(prediction + i * kLanes<T>, sums[i]);
  });
}

// Under the delta rule, takes the state's gradient back through the step after this one if
// kHasLaterStep, adds the term of this one's output, and gives the gradient of this one's update.
template <int Width, bool kHasLaterStep, bool kForgets, class T>
[[gnu::noinline]] void BackwardUpdate(int64_t rows, const T* from, T* to, const Steps<T>& steps,
                                      int64_t step, T* d_update) {
  const T *queries = Row(steps.query, step), *keys = Row(steps.key, step);
  const T *later_keys = Row(steps.key, step + 1), *later_decays = Row(steps.decay, step + 1);
  Vector<T> d_output[Width], d_prediction[Width], sums[Width] = {};
  Unrolled<Width>([&](int i) {
    d_output[i] = Load(Row(steps.output, step) + i * kLanes<T>);
    if constexpr (kHasLaterStep)
      d_prediction[i] = -Load(Row(steps.d_value, step + 1) + i * kLanes<T>);
  });
  for (int64_t row = 0; row < rows; ++row, from += Width * kLanes<T>, to += Width * kLanes<T>) {
    const Vector<T> query = Splat(queries[row]), key = Splat(keys[row]);
    const T later_key = kHasLaterStep ? later_keys[row] : 0,
            decay = kHasLaterStep ? later_decays[row] : 1;
    Unrolled<Width>([&](int i) __attribute__((always_inline)) {
      Vector<T> d = Load(from + i * kLanes<T>);
      if constexpr (kHasLaterStep) d = MultiplyAdd(Splat(later_key), d_prediction[i], d) * decay;
      if (kForgets && Forgets(decay)) d = Vector<T>{};
      d = MultiplyAdd(query, d_output[i], d);
      Store(to + i * kLanes<T>, d);
      sums[i] = MultiplyAdd(key, d, sums[i]);
    });
  }
  Unrolled<Width>([&](int i) { Store(d_update + i * kLanes<T>, sums[i]); });
}

// For one row, a vector for each step, whose lanes sum to that step's term of a gradient.
template <class T>
struct Terms {
  alignas(64) T query[kChunk * kLanes<T>], key[kChunk * kLanes<T>], decay[kChunk * kLanes<T>];
};

// Once the updates and their gradients are known, the state's rows are independent. This runs one
// forth and back through a chunk in registers. Without the delta rule it adds to `d_value`.
template <int Width, bool kDelta, bool kForgets, class T>
[[gnu::noinline]] void BackwardRow(int64_t row, const T* first, T* d_state, const Steps<T> steps,
                                   int64_t count, Terms<T>& terms) {
  Vector<T> history[kChunk][Width], after[Width], d[Width];
  Unrolled<Width>(
      [&](int i) { after[i] = Load(first + i * kLanes<T>), d[i] = Load(d_state + i * kLanes<T>); });
  for (int64_t step = 0; step < count; ++step) {
    const T key = Row(steps.key, step)[row], decay = Row(steps.decay, step)[row];
    Unrolled<Width>([&](int i) __attribute__((always_inline)) {
      history[step][i] = after[i];
      if (kForgets && Forgets(decay)) after[i] = Vector<T>{};
      const Vector<T> update = Load(Row(steps.update, step) + i * kLanes<T>);
      after[i] = MultiplyAdd(Splat(decay), after[i], update * key);
    });
  }
  for (int64_t step = count - 1; step >= 0; --step) {
    const Vector<T> query = Splat(Row(steps.query, step)[row]),
                    key = Splat(Row(steps.key, step)[row]);
    const T decay = Row(steps.decay, step)[row];
    const bool forgets = kForgets && Forgets(decay);
    Vector<T> of_query = {}, of_key = {}, of_decayed_key = {}, of_decay = {};
    Unrolled<Width>([&](int i) __attribute__((always_inline)) {
      const Vector<T> d_output = Load(Row(steps.output, step) + i * kLanes<T>);
      T* const d_value = Row(steps.d_value, step) + i * kLanes<T>;
      of_query = MultiplyAdd(after[i], d_output, of_query);
      after[i] = history[step][i];
      const Vector<T> before = forgets ? Vector<T>{} : after[i];
      d[i] = MultiplyAdd(query, d_output, d[i]);
      of_key = MultiplyAdd(d[i], Load(Row(steps.update, step) + i * kLanes<T>), of_key);
      if constexpr (kDelta) {
        of_decayed_key = MultiplyAdd(before, Load(d_value), of_decayed_key);
        d[i] = MultiplyAdd(-key, Load(d_value), d[i]);
      } else {
        Store(d_value, MultiplyAdd(key, d[i], Load(d_value)));
      }
      d[i] = forgets ? Vector<T>{} : d[i] * decay;
      of_decay = MultiplyAdd(d[i], before, of_decay);
    });
    Store(terms.query + step * kLanes<T>, of_query);
    Store(terms.key + step * kLanes<T>,
          kDelta ? MultiplyAdd(Splat(-decay), of_decayed_key, of_key) : of_key);
    Store(terms.decay + step * kLanes<T>, of_decay);
  }
  Unrolled<Width>([&](int i) { Store(d_state + i * kLanes<T>, d[i]); });
}

}  // namespace jax_ext::JAX_EXT_ISA
