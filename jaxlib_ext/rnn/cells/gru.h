// Gated recurrent units, with gates r, z, n.
#pragma once

#include "jaxlib_ext/rnn/cells/traits.h"

namespace jax_ext {

// The reset gate multiplies the result of the recurrent product.
struct Gru {
  static constexpr CellTraits kTraits{3, 4, false, SecondStage::kNone, true};

  template <class Step>
  [[gnu::always_inline]] static void Forward(const Step& step) {
    const auto r = step.Sigmoid(step.Input(0) + step.Hidden(0));
    const auto z = step.Sigmoid(step.Input(1) + step.Hidden(1));
    const auto recurrent = step.Hidden(2), n = step.Tanh(step.Input(2) + r * recurrent);
    step.Emit((1 - z) * n + z * step.Previous());
    step.Save(r, z, n, recurrent);
  }

  template <class Step>
  [[gnu::always_inline]] static void Backward(const Step& step) {
    const auto r = step.Saved(0), z = step.Saved(1), n = step.Saved(2);
    const auto d_output = step.TakeGradient(), d_n = d_output * (1 - z) * (1 - n * n);
    step.Carry(d_output * z);
    step.SetPlane(0, d_n);
    step.SetPlane(1, d_n * step.Saved(3) * (r * (1 - r)));
    step.SetPlane(2, d_output * (step.Previous() - n) * (z * (1 - z)));
    step.SetPlane(3, d_n * r);
  }
};

// The reset gate multiplies the state before the recurrent product.
struct GruResetBefore {
  static constexpr CellTraits kTraits{3, 3, false, SecondStage::kLastGate};

  template <class Step>
  [[gnu::always_inline]] static void Forward(const Step& step) {
    const auto r = step.Sigmoid(step.Input(0) + step.Hidden(0));
    step.Keep(0, r);
    step.Keep(1, step.Sigmoid(step.Input(1) + step.Hidden(1)));
    step.Emit(r * step.Previous());
  }

  template <class Step>
  [[gnu::always_inline]] static void SecondForward(const Step& step) {
    const auto z = step.Kept(1), n = step.Tanh(step.Input(2) + step.Hidden(0));
    step.Emit((1 - z) * n + z * step.Previous());
    step.Save(step.Kept(0), z, n);
  }

  template <class Step>
  [[gnu::always_inline]] static void SecondBackward(const Step& step) {
    const auto z = step.Saved(1), n = step.Saved(2), d_output = step.TakeGradient();
    step.Carry(d_output * z);
    step.SetPlane(1, d_output * (step.Previous() - n) * (z * (1 - z)));
    step.SetPlane(2, d_output * (1 - z) * (1 - n * n));
  }

  template <class Step>
  [[gnu::always_inline]] static void Backward(const Step& step) {
    const auto r = step.Saved(0), d_passed = step.TakeGradient();
    step.Carry(d_passed * r);
    step.SetPlane(0, d_passed * step.Previous() * (r * (1 - r)));
  }
};

}  // namespace jax_ext
