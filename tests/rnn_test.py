"""The contract of the recurrent layers, which every implementation must meet."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import rnn
from tests.support import harness, recurrent_cases, recurrent_contract
from tests.support.recurrent_cases import KINDS, sized
from tests.support.recurrent_contract import RecurrentTestCase

IMPLEMENTATIONS = ("xla", *harness.BEST)
each_implementation = harness.for_each(*IMPLEMENTATIONS)
TYPES = ("float32", "float64", "bfloat16", "float32", "float16")


class OracleTest(RecurrentTestCase):
  @parameterized.parameters(
    harness.sample(itertools.product(["xla"], range(12)), 3)
    + harness.sample(itertools.product(harness.BEST, range(180)), 2)
  )
  def test_drawn_problems(self, implementation, seed):
    kind, dtype = list(KINDS)[seed % len(KINDS)], jnp.dtype(TYPES[seed % len(TYPES)])
    self.check(recurrent_cases.drawn(seed, kind, dtype), implementation)

  @harness.product(
    (
      {"sizes": (5, 8, 1), "batch": 3, "steps": 300},
      {"sizes": (5, 8, 2), "batch": 500, "steps": 3},
      {"sizes": (800, 210, 2), "batch": 5, "steps": 4},
    ),
    kind=("lstm_projected", "gru"),
    implementation=harness.BEST,
  )
  def test_problems_of_many_blocks(self, sizes, batch, steps, kind, implementation):
    lengths = np.random.default_rng(0).integers(steps // 2, steps + 1, batch)
    layer = KINDS[kind](*sizes, bidirectional=True)
    self.check(sized(layer, batch, steps, lengths=lengths), implementation)

  @harness.product(sizes=((0, 4, 3), (2, 0, 3), (2, 4, 0)), implementation=IMPLEMENTATIONS)
  def test_empty_axes(self, sizes, implementation):
    batch, steps, inputs = sizes
    self.check(sized(rnn.LSTM(inputs, 5, 2, bidirectional=True), batch, steps), implementation)


class OracleGradientTest(harness.TestCase):
  @parameterized.parameters(*KINDS)
  def test_it_is_the_derivative_of_the_outputs(self, kind):
    """The gradients are written by hand. A complex step differentiates the outputs exactly."""
    layer, resets = KINDS[kind](2, 3, 2, bidirectional=True), np.eye(2, 4, 2, dtype=bool)
    case = sized(layer, 2, 4, dtype=np.float64, lengths=np.array([4, 3]), resets=resets)
    for name, gradient in case.expected()["gradients"].items():
      for index in list(np.ndindex(gradient.shape))[:: 1 + gradient.size // 30]:
        moved = {key: x.astype(complex) for key, x in case.arrays.items()}
        moved[name][index] += 1e-30j
        pairs = zip(case.forward(moved), case.cotangents, strict=True)
        self.assertAlmostEqual(
          gradient[index], sum((y.imag * d).sum() for y, d in pairs) * 1e30, 12
        )


class EdgesTest(RecurrentTestCase):
  @harness.product(kind=("lstm", "gru"), implementation=IMPLEMENTATIONS)
  def test_padding_may_hold_anything(self, kind, implementation):
    self.check_that_padding_may_hold_anything(kind, implementation)

  @harness.product(kind=list(KINDS), implementation=harness.BEST)
  def test_nan_lasts_until_a_reset_in_its_own_sequence(self, kind, implementation):
    self.check_that_nan_lasts_until_a_reset(kind, implementation)

  @harness.product(kind=list(KINDS), implementation=IMPLEMENTATIONS)
  def test_episodes_are_sealed(self, kind, implementation):
    self.check_that_episodes_are_sealed(kind, implementation, draws=12)

  @harness.product(kind=("lstm", "gru", "elman_tanh"), implementation=IMPLEMENTATIONS)
  def test_saturated_gates(self, kind, implementation):
    self.check_saturated_gates(kind, implementation)

  @each_implementation
  def test_small_values_keep_their_digits(self, implementation):
    self.check_that_small_values_keep_their_digits(implementation)

  @each_implementation
  def test_packed_documents_equal_separate_ones(self, implementation):
    self.check_that_packed_documents_equal_separate_ones(implementation)

  @harness.product(kind=list(KINDS), implementation=harness.BEST)
  def test_single_steps_equal_one_run(self, kind, implementation):
    self.check_that_single_steps_equal_one_run(kind, implementation)

  @harness.product(
    types=(("bfloat16", "float32"), ("float32", "float16"), ("float64", "float32")),
    implementation=IMPLEMENTATIONS,
  )
  def test_mixed_types_promote(self, types, implementation):
    self.check_that_mixed_types_promote(types, implementation)


class DropoutTest(RecurrentTestCase):
  @each_implementation
  def test_drops_between_layers_at_the_rate(self, implementation):
    layer = rnn.Elman(8, 8, 2, nonlinearity="relu", dropout=0.25, implementation=implementation)
    passing = [dict.fromkeys((0, 1), x) for x in (np.eye(8), np.zeros((8, 8)), *np.zeros((2, 8)))]
    y, h = layer(
      rnn.pack_elman_weights(*passing), jnp.ones((50, 40, 8)), dropout_key=jax.random.key(0)
    )
    self.assert_close(np.unique(y), [0, 1 / 0.75])
    self.assertAlmostEqual(float((y == 0).mean()), 0.25, delta=0.015)
    np.testing.assert_array_equal(h[0], 1)

  @harness.product(implementation=harness.BEST)
  def test_one_key_drops_the_same_everywhere(self, implementation):
    layer = rnn.LSTM(3, 5, 3, bidirectional=True, dropout=0.5, proj_size=2)
    arrays = sized(layer, 4, 6).arrays

    def results(key, **changes):
      def loss(a):
        changed = dataclasses.replace(layer, **changes)
        outputs = changed(a["weights"], a["x"], (a["h_0"], a["c_0"]), [6, 2, 0, 5], dropout_key=key)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(outputs))

      return jax.jit(jax.value_and_grad(loss))(arrays)

    ours = results(jax.random.key(1), implementation=implementation)
    self.assert_close(ours, results(jax.random.PRNGKey(1), implementation="xla"))
    self.assertNotAlmostEqual(ours[0], results(jax.random.key(2))[0], places=3)
    self.assert_close(results(jax.random.key(1), dropout=1e-12), results(None, dropout=0))


if harness.DEVICE in ("cuda", "rocm"):

  class VendorTest(recurrent_contract.VendorContract):
    implementation = {"cuda": "cudnn", "rocm": "miopen"}[harness.DEVICE]


if harness.DEVICE == "cuda":

  class CudaTest(recurrent_contract.CudaContract):
    pass


if __name__ == "__main__":
  absltest.main()
