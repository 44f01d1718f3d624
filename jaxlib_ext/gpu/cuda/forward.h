// The forward time loop of one layer. XLA has formed the input product.
#pragma once

#include "jaxlib_ext/gpu/cuda/product.h"
#include "jaxlib_ext/gpu/cuda/sequence.h"
#include "jaxlib_ext/gpu/cuda/step.h"

namespace jax_ext {

// One unit's step, as a cell sees it.
struct ForwardStep : Activations {
  mutable float inputs[kGates], saved[kSavedPlanes], memory, emitted;
  float hidden[kGates], previous;

  __forceinline__ float Input(int gate) const { return inputs[gate]; }
  __forceinline__ float Hidden(int gate) const { return hidden[gate]; }
  __forceinline__ float Previous() const { return previous; }
  __forceinline__ float Memory() const { return memory; }
  __forceinline__ void SetMemory(float value) const { memory = value; }
  __forceinline__ void Emit(float value) const { emitted = value; }
  __forceinline__ void Keep(int gate, float value) const { inputs[gate] = value; }
  __forceinline__ float Kept(int gate) const { return inputs[gate]; }
  template <class... Planes>
  __forceinline__ void Save(Planes... planes) const {
    int plane = 0;
    ((saved[plane++] = planes), ...);
  }
};

// Runs the cell, and leaves in `factors` what each stage multiplied by its weights.
template <class Cell, class Products>
__forceinline__ void Advance(const Products& products, int step, float last_bias, ForwardStep& unit,
                             float* factors) {
  factors[0] = unit.previous;
  products.first.Apply(step, factors, unit.hidden);
  if constexpr (kSplitsLastGate) unit.hidden[kGates - 1] += last_bias;
  Cell::Forward(unit);
  if constexpr (Cell::kTraits.stages() == 2) {
    factors[1] = unit.emitted;
    products.second.Apply(step, factors + 1, unit.hidden);
    Cell::SecondForward(unit);
  }
}

// `inputs` includes every bias but `last_biases`, which a reset gate multiplies. `weight_sets` says
// whose weights each sequence takes. `saved` and `factors` are written only if settings->saves.
JAX_EXT_KERNEL jax_ext_rnn_forward(
    const Settings* __restrict__ settings, const int* __restrict__ lengths,
    const int* __restrict__ resets, const int* __restrict__ weight_sets,
    const float4* __restrict__ weights, const float* __restrict__ last_biases,
    const float* __restrict__ inputs, const float* __restrict__ initial, float* __restrict__ y,
    float* __restrict__ final, float* __restrict__ saved, float* __restrict__ factors) {
  const Sequence sequence(*settings, lengths, resets);
  const bool saves = settings->saves;
  sequence.ZeroPadding<1>(y);
  if (saves) {
    sequence.ZeroPadding<kSavedPlanes>(saved);
    sequence.ZeroPadding<kStages>(factors);
  }

  const Offset matrix = Sequence::InDirection(weight_sets[Sequence::Index()]);
  const Products<First, Second> products(weights, matrix);
  float last_bias = 0, state[2] = {};
  if (kSplitsLastGate) Read<1>(last_biases, matrix, &last_bias);
  Read<kStates>(initial, Sequence::State(), state);

  // Each step is fetched during the one before it, which hides the memory's latency.
  ForwardStep next = {};
  const auto fetch = [&](int step) {
    if (step < sequence.length()) Read<kGates>(inputs, sequence.Record(step), next.inputs);
  };
  fetch(0);
  if (sequence.IsReset(0)) state[0] = state[1] = 0;
#pragma unroll 1
  for (int step = 0; step < sequence.length(); ++step) {
    ForwardStep unit = next;
    unit.previous = state[0], unit.memory = state[1];
    fetch(step + 1);
    const int next_is_reset = sequence.IsReset(step + 1);

    float own_factors[kStages];
    Advance<Cell>(products, step, last_bias, unit, own_factors);
    state[0] = next_is_reset ? 0 : unit.emitted;
    state[1] = next_is_reset ? 0 : unit.memory;

    const Offset record = sequence.Record(step);
    Write<1>(y, record, &unit.emitted);
    if (saves) {
      Write<kSavedPlanes>(saved, record, unit.saved);
      Write<kStages>(factors, record, own_factors);
    }
  }
  Write<kStates>(final, Sequence::State(), state);
}

}  // namespace jax_ext
