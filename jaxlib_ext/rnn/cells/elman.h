// The simple recurrent cell, with tanh or with relu.
#pragma once

#include "jaxlib_ext/rnn/cells/traits.h"

namespace jax_ext {

template <bool Relu>
struct Elman {
  static constexpr CellTraits kTraits{1, 1};

  template <class Step>
  [[gnu::always_inline]] static void Forward(const Step& step) {
    const auto sum = step.Input(0) + step.Hidden(0);
    const auto output = Relu ? (sum < 0 ? decltype(sum){} : sum) : step.Tanh(sum);
    step.Emit(output);
    step.Save(output);
  }

  template <class Step>
  [[gnu::always_inline]] static void Backward(const Step& step) {
    const auto output = step.Saved(0), d_output = step.TakeGradient();
    step.SetPlane(
        0, Relu ? (output > 0 ? d_output : decltype(output){}) : d_output * (1 - output * output));
  }
};

}  // namespace jax_ext
