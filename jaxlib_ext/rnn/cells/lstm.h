// Long short-term memory, with gates i, f, g, o.
#pragma once

#include "jaxlib_ext/rnn/cells/traits.h"

namespace jax_ext {

struct Lstm {
  static constexpr CellTraits kTraits{4, 5, true};

  template <class Step>
  [[gnu::always_inline]] static void Forward(const Step& step) {
    const auto sum = [&](int gate) { return step.Input(gate) + step.Hidden(gate); };
    const auto i = step.Sigmoid(sum(0)), f = step.Sigmoid(sum(1));
    const auto g = step.Tanh(sum(2)), o = step.Sigmoid(sum(3));
    const auto before = step.Memory(), memory = f * before + i * g;
    step.SetMemory(memory);
    step.Emit(o * step.Tanh(memory));
    step.Save(i, f, g, o, before);
  }

  template <class Step>
  [[gnu::always_inline]] static void Backward(const Step& step) {
    const auto i = step.Saved(0), f = step.Saved(1), g = step.Saved(2), o = step.Saved(3);
    const auto before = step.Saved(4), shown = step.Tanh(f * before + i * g);
    const auto d_output = step.TakeGradient();
    const auto d_memory = step.MemoryGradient() + d_output * o * (1 - shown * shown);
    step.SetMemoryGradient(d_memory * f);
    step.SetPlane(0, d_memory * g * (i * (1 - i)));
    step.SetPlane(1, d_memory * before * (f * (1 - f)));
    step.SetPlane(2, d_memory * i * (1 - g * g));
    step.SetPlane(3, d_output * shown * (o * (1 - o)));
  }
};

struct ProjectedLstm : Lstm {
  static constexpr CellTraits kTraits{4, 5, true, SecondStage::kProjection};

  template <class Step>
  [[gnu::always_inline]] static void SecondForward(const Step& step) {
    step.Emit(step.Hidden(0));
  }

  template <class Step>
  [[gnu::always_inline]] static void SecondBackward(const Step& step) {
    step.SetPlane(4, step.TakeGradient());
  }
};

}  // namespace jax_ext
