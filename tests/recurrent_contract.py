"""The recurrent layers' contract as far as vendors meet it, and the check that all share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

from jax_ext import rnn
from tests import harness, recurrent_cases, transforms
from tests.recurrent_cases import KINDS, sized

TYPES = {"cudnn": ("float32", "float64", "bfloat16", "float16"), "miopen": ("float32", "float16")}


class RecurrentTestCase(harness.TestCase):
  def check(self, case, implementation, tolerance=None):
    dtype = case.arrays["x"].dtype
    tolerance = tolerance or (1e-13 if dtype == np.float64 else 1e-5)
    rounding = float(jnp.finfo(dtype).eps) if dtype.itemsize == 2 else 0
    with jax.enable_x64(bool(dtype == np.float64)):
      run = case.compile(implementation)
      for variant in harness.variants(implementation):
        actual = run()
        for mode in ("inference", "training"):
          self.assert_close(actual[mode], case.outputs, tolerance, variant)
        for name, (direction, derivative) in case.probes.items():
          terms = np.float64(actual["gradients"][name]) * direction
          bound = (tolerance + 2 * rounding) * max(1, np.linalg.norm(terms))
          self.assertLessEqual(abs(terms.sum() - derivative), bound, f"{variant} {name}")
        if implementation == "cpu":
          with harness.thread_count(7):
            self.assert_same_bits(run(), actual)

  def check_that_padding_may_hold_anything(self, kind, implementation):
    lengths = np.array([6, 0, 3, 1])
    case = sized(KINDS[kind](3, 5, 2, bidirectional=True), 4, 6, lengths=lengths)
    run, padding = case.compile(implementation), np.arange(6) >= lengths[:, None]
    clean = jax.tree.map(np.array, run())
    case.arrays["x"][padding] = case.cotangents[0][padding] = np.nan
    self.assert_same_bits(run(), clean)
    np.testing.assert_array_equal(clean["inference"][0][padding], 0)
    np.testing.assert_array_equal(clean["gradients"]["x"][padding], 0)
    np.testing.assert_array_equal(clean["inference"][1][:, 1], case.arrays["h_0"][:, 1])


class VendorContract(RecurrentTestCase):
  """A subclass names the implementation."""

  implementation = None

  @parameterized.parameters(range(60))
  def test_drawn_problems(self, seed):
    types, projects = TYPES[self.implementation], self.implementation == "cudnn"
    kind = ("lstm", "gru", "elman_tanh", "elman_relu", "lstm_projected")[seed % 5]
    dtype = jnp.dtype(types[seed % len(types)])
    if kind == "elman_relu" and dtype.itemsize == 2:  # A rounded state could cross the corner.
      dtype = jnp.dtype(jnp.float32)
    case = recurrent_cases.drawn(seed, kind, dtype, small=True)
    if kind == "lstm_projected" and not (
      projects and case.layer.proj_size < case.layer.hidden_size
    ):
      case = recurrent_cases.drawn(seed, "lstm", dtype, small=True)
    # Vendors round the state at every step.
    tolerance = 4 * float(jnp.finfo(dtype).eps) if dtype.itemsize == 2 else None
    self.check(dataclasses.replace(case, resets=None), self.implementation, tolerance)

  @parameterized.parameters("lstm", "gru")
  def test_padding_may_hold_anything(self, kind):
    self.check_that_padding_may_hold_anything(kind, self.implementation)

  @parameterized.parameters((0, 4, 3), (2, 0, 3), (2, 4, 0))
  def test_empty_axes(self, batch, steps, inputs):
    self.check(sized(rnn.LSTM(inputs, 5, 2), batch, steps), self.implementation)

  def agrees_with_the_reference(self, transform, batch=3, dropout=0):
    layer = rnn.LSTM(3, 4, 2, bidirectional=True, dropout=dropout)

    def results(implementation):
      def recur(x, h, c, weights):
        named = dataclasses.replace(layer, implementation=implementation)
        lengths = (jnp.abs(jax.lax.stop_gradient(x[:, 0, 0])) * 5).astype(int)
        return named(weights, x, (h, c), lengths, dropout_key=jax.random.key(0))[0]

      return transform(recur)(*map(jnp.asarray, sized(layer, batch, 5).arrays.values()))

    self.assert_close(results(self.implementation), results("xla"))

  def test_one_key_drops_the_same_everywhere(self):
    self.agrees_with_the_reference(transforms.with_gradients, dropout=0.5)

  @parameterized.parameters(*transforms.VMAPS)
  def test_vmap(self, name):
    self.agrees_with_the_reference(transforms.VMAPS[name])

  @parameterized.parameters(*transforms.SHARDINGS)
  def test_sharding(self, name):
    specs = P("x"), P(None, "x"), P(None, "x"), P()
    sharded = functools.partial(transforms.SHARDINGS[name], specs=specs)
    self.agrees_with_the_reference(sharded, 2 * jax.device_count())
