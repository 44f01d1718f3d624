"""Optax and Orbax on named weights, and the example that trains a policy."""

import functools
import runpy
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import absltest, parameterized
from flax import serialization

import jax_ext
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


def dense(stored, outputs=5, **options):
  return nn.prepare_weights(normal(8, outputs), stored, **options)


def quantized(scale_type, zero_points=None):
  return nn.prepare_quantized(np.ones((8, 5), np.int8), np.ones(5, scale_type), zero_points)


def recurrent(stored, layer=LAYER):
  return layer.prepare(normal(layer.num_params), stored)


# What is saved, and a template whose arrays have the same shapes.
MISMATCHES = [
  lambda: (dense("int8"), dense("bfloat16")),
  lambda: (dense("bfloat16"), dense("int8")),
  lambda: (dense("float32"), dense("float16")),
  lambda: (dense("int8"), dense("int8", 7)),
  lambda: (dense("int4"), dense("int4", group_size=16)),
  lambda: (quantized(np.float32), quantized(np.float16)),
  lambda: (quantized(np.float32, 3), quantized(np.float32)),
  lambda: (recurrent("int8"), recurrent("bfloat16")),
  lambda: (recurrent(None, rnn.GRU(3, 16)), recurrent(None, rnn.GRU(3, 16, reset_after=False))),
]


class PreparedWeightsTest(harness.TestCase):
  def saved_by_orbax(self, tree):
    """A function that restores it into a template."""
    path = self.enter_context(tempfile.TemporaryDirectory()) + "/weights"
    checkpointer = self.enter_context(ocp.StandardCheckpointer())
    checkpointer.save(path, tree)
    checkpointer.wait_until_finished()
    return functools.partial(checkpointer.restore, path)

  def assert_same_weights(self, actual, expected):
    self.assert_same_bits(actual, expected)
    self.assertEqual(repr(jax.tree.structure(actual)), repr(jax.tree.structure(expected)))

  def test_round_trips(self):
    weights = {"layers": recurrent("int8"), "head": [dense("bfloat16"), dense("int4")]}
    weights["rounding"] = LAYER.prepare(normal(LAYER.num_params), "int8", activations="int8")
    template = jax.eval_shape(lambda: weights)
    self.assert_same_weights(self.saved_by_orbax(weights)(template), weights)
    stored = serialization.to_bytes(weights)
    self.assert_same_weights(restored := serialization.from_bytes(template, stored), weights)
    x = normal(2, 8)
    self.assert_same_bits(nn.linear(x, restored["head"][0]), nn.linear(x, weights["head"][0]))

  def test_flax_may_be_imported_first(self):
    run = harness.run_python(
      "from flax import serialization; from jax_ext import nn\n"
      "print(b'float32_outputs_1' in serialization.to_bytes(nn.prepare_weights([[1.0]])))"
    )
    self.assertEqual(run.stdout, "True\n", run.stderr)

  @parameterized.parameters(*MISMATCHES)
  def test_another_template_is_refused(self, make):
    weights, template = make()
    with self.assertRaisesRegex(ValueError, "(?s)match.*(label|scales|zero_points)"):
      self.saved_by_orbax({"weights": weights})({"weights": template})
    with self.assertRaisesRegex(ValueError, f"{weights.label.text}, got {template.label.text}"):
      serialization.from_bytes(template, serialization.to_bytes(weights))

  def test_a_checkpoint_without_labels(self):
    layers, head = recurrent("int8"), dense("bfloat16")
    weights = {"layers": layers, "head": head, "step": jnp.ones(1)}
    # The keys that version 1 was first stored with.
    restore = self.saved_by_orbax(
      weights
      | {
        "layers": {"panels_v1": layers.panels_v1, "scales": layers.scales, "biases": layers.biases},
        "head": {"panels_v1": head.panels_v1, "scales": None},
      }
    )
    template = jax.eval_shape(lambda: weights)
    self.assert_same_weights(jax_ext.restore_unlabelled(restore, template), weights)
    with self.assertRaisesRegex(ValueError, "template: expected int8 storage.* got bfloat16_lstm"):
      jax_ext.restore_unlabelled(restore, template | {"layers": recurrent("bfloat16")})


class ExampleTest(harness.TestCase):
  def test_the_policy_learns_to_remember(self):
    example = runpy.run_path(str(harness.ROOT / "examples/recurrent_policy.py"))
    self.assertGreater(example["train"](example["Policy"](), 60), 0.9)  # Chance is 0.25.


if __name__ == "__main__":
  absltest.main()
