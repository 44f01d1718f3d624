"""Products on the processor's matrix units, at sizes that take several of their tiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import harness, recurrent_cases

PRESET = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


def on_each_set(function):
  for name in harness.distinct_instruction_sets():
    with harness.instruction_set(name):
      yield name, jax.block_until_ready(function())


def layer_of(kind, *sizes, **options):
  return recurrent_cases.KINDS[kind](*sizes, bidirectional=True, **options)


class RecurrentTest(harness.TestCase):
  @parameterized.parameters("lstm", "lstm_projected", "gru_reset_before")
  def test_the_preset_errs_by_roundings_of_bfloat16(self, kind):
    lengths = np.arange(37, dtype=np.int32) % 9
    layer = layer_of(kind, 21, 71, 2, precision=PRESET)
    case = recurrent_cases.sized(layer, 37, 8, lengths=lengths)
    run, expected = case.compile("cpu"), case.expected()
    for name, results in on_each_set(run):
      self.assert_close(results, expected, 2**-6, name)
      with harness.thread_count(5):
        self.assert_same_bits(run(), results)

  def test_the_preset_rounds_to_the_nearest_or_not_at_all(self):
    case = recurrent_cases.sized(layer_of("lstm", 401, 35, bias=False, precision=PRESET), 19, 1)
    rounded = {name: x.astype(jnp.bfloat16) for name, x in case.arrays.items()}
    rounded = dataclasses.replace(case, arrays=rounded | {"c_0": case.arrays["c_0"]})
    run = jax.jit(lambda: case.apply("cpu", case.arrays))
    for name, outputs in on_each_set(run):
      rounds = "bf16" in name or "amx" in name
      self.assert_close(outputs, (rounded if rounds else case).outputs, 2e-6, name)

  def test_without_the_preset_the_state_keeps_its_bits(self):
    case = recurrent_cases.sized(
      layer_of("lstm", 33, 70, 2), 18, 5, dtype=jnp.bfloat16, states=False
    )
    run = jax.jit(lambda: case.apply("cpu", case.arrays))
    for name, outputs in on_each_set(run):
      self.assertEqual(outputs[-1].dtype, np.float32)
      self.assert_close(outputs, case.outputs, 2e-6, name)


class AttentionTest(harness.TestCase):
  def test_weights_are_not_rounded_to_bfloat16(self):
    """Each pair of values nearly cancels, so the output shows the weights' later bits."""
    random = np.random.default_rng(0)
    query = random.standard_normal((40, 1, 33)).astype(jnp.bfloat16)
    key = (random.standard_normal((70, 1, 33)) / 16).astype(jnp.bfloat16)
    value = np.broadcast_to((-1.0) ** np.arange(70)[:, None, None], key.shape).astype(key.dtype)
    weights = np.exp(np.float64(query[:, 0]) @ np.float64(key[:, 0]).T / 33**0.5)
    expected = weights @ np.float64(value[:, 0]) / weights.sum(1, keepdims=True)
    run = jax.jit(lambda: nn.dot_product_attention(query, key, value, implementation="cpu"))
    for name, output in on_each_set(run):
      self.assert_close(output[:, 0], expected, 4e-6, name)


if __name__ == "__main__":
  absltest.main()
