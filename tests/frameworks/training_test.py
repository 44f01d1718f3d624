"""Optax and Orbax on named weights, and the example that trains a policy."""

import runpy
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest

from jax_ext import nn, rnn
from tests.frameworks.comparison import normal
from tests.support import harness, recurrent_cases

LAYER = rnn.LSTM(3, 8, 2)


class NamedWeightsTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.case = recurrent_cases.sized(LAYER, 4, 6, states=False)
    self.weights = LAYER.unpack(self.case.arrays["weights"])

  def step(self, optimizer):
    """The weights after one step, which must be what the oracle's gradient gives; and the state."""

    def loss(weights):
      outputs = jax.tree.leaves(LAYER(weights, self.case.arrays["x"]))
      return sum(map(jnp.vdot, outputs, self.case.cotangents))

    @jax.jit
    def apply(gradients):
      changes, state = optimizer.update(gradients, optimizer.init(self.weights), self.weights)
      return optax.apply_updates(self.weights, changes), state

    self.assert_fused(jax.grad(loss), self.weights)
    self.gradients = LAYER.unpack(self.case.expected()["gradients"]["weights"])
    after, state = apply(jax.jit(jax.grad(loss))(self.weights))
    self.assert_close(after, apply(self.gradients)[0])
    return after, state

  def test_decay_leaves_the_biases_out(self):
    matrices = {name: name.startswith("weight") for name in self.weights}
    after, _ = self.step(optax.chain(optax.add_decayed_weights(0.5, matrices), optax.sgd(0.1)))
    for name, before in self.weights.items():
      kept = 0.95 if before.ndim == 2 else 1
      self.assert_close(after[name], kept * before - 0.1 * self.gradients[name], label=name)

  def test_a_layer_is_frozen(self):
    first = {name: name.endswith("_l0") for name in self.weights}
    after, _ = self.step(optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), first)))
    self.assertEqual({name: (after[name] == x).all() for name, x in self.weights.items()}, first)

  def test_adafactor_factors_the_matrices(self):
    _, state = self.step(optax.adafactor(0.01, min_dim_size_to_factor=8))
    factors = state[0].v_row["weight_hh_l1"], state[0].v_col["weight_hh_l1"]
    self.assertCountEqual([x.shape for x in factors], [(32,), (8,)])

  def test_orbax_restores_them(self):
    folder, x = self.enter_context(tempfile.TemporaryDirectory()), normal(2, 5, 3)
    with ocp.StandardCheckpointer() as checkpointer:
      checkpointer.save(f"{folder}/weights", self.weights)
      checkpointer.wait_until_finished()
      restored = checkpointer.restore(
        f"{folder}/weights", jax.tree.map(np.zeros_like, self.weights)
      )
    self.assert_same_bits(LAYER.pack(restored), self.case.arrays["weights"])
    self.assert_same_bits(LAYER(restored, x), LAYER(self.weights, x))

  def test_orbax_restores_prepared_weights(self):
    def prepared(flat):
      return LAYER.prepare(flat, "int8"), nn.prepare_weights(flat[:40].reshape(8, 5), "bfloat16")

    folder, flat = self.enter_context(tempfile.TemporaryDirectory()), self.case.arrays["weights"]
    with ocp.StandardCheckpointer() as checkpointer:
      checkpointer.save(f"{folder}/weights", prepared(flat))
      checkpointer.wait_until_finished()
      restored = checkpointer.restore(f"{folder}/weights", jax.eval_shape(prepared, flat))
    self.assert_same_bits(restored, prepared(flat))
    self.assertEqual(jax.tree.structure(restored), jax.tree.structure(prepared(flat)))


class ExampleTest(harness.TestCase):
  def test_the_policy_learns_to_remember(self):
    example = runpy.run_path(str(harness.ROOT / "examples/recurrent_policy.py"))
    self.assertGreater(example["train"](example["Policy"](), 60), 0.9)  # Chance is 0.25.


if __name__ == "__main__":
  absltest.main()
