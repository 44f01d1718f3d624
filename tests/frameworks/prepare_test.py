"""Real layers on weights from `jax_ext.prepare`, beside the same layers on the rounded weights."""

import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax
from absl.testing import absltest
from flax import linen, nnx, serialization

import jax_ext
from tests.frameworks.comparison import normal
from tests.support import harness

KEY, WIDTH = jax.random.key(0), 128
TOKENS = np.array([[3, 199, 0, 41], [7, 7, 150, 2]])


def is_prepared(node):
  return isinstance(node, jax_ext.PreparedArray)


def filled(tree):
  """Frameworks start biases at zero, which would hide a misplaced one."""
  leaves, structure = jax.tree.flatten(tree)
  return structure.unflatten(
    jnp.asarray(normal(*x.shape, seed=i) / 10) if hasattr(x, "shape") else x
    for i, x in enumerate(leaves)
  )


class LayersTest(harness.TestCase):
  def assert_prepared(self, f, weights, *, matrices, products, biases):
    prepared = jax_ext.prepare(f, weights, TOKENS, dtype=jnp.int8)
    self.assertLen(list(filter(is_prepared, jax.tree.leaves(prepared, is_prepared))), matrices)
    rounded = jax.tree.map(
      lambda x: x.unpack() if is_prepared(x) else x, prepared, is_leaf=is_prepared
    )
    fused = jax_ext.fuse(f)
    self.assert_close(jax.jit(fused)(prepared, TOKENS), jax.jit(f)(rounded, TOKENS))
    calls = jax_ext.explain(fused, prepared, TOKENS).calls
    calls = [call for call in calls if call.operation == "dense"]
    self.assertEqual([call.backend for call in calls], ["cpu"] * products)
    self.assertEqual(sum("bias" in call.shapes for call in calls), biases)
    return prepared

  def test_linen_with_scanned_layers_and_a_tied_embedding(self):
    class Block(linen.Module):
      @linen.compact
      def __call__(self, x, _):
        x += linen.MultiHeadAttention(4)(linen.LayerNorm()(x))
        return x + linen.gelu(linen.Dense(WIDTH)(x)), None

    class Model(linen.Module):
      @linen.compact
      def __call__(self, tokens):
        embed, axes = linen.Embed(200, WIDTH), {"params": 0}
        blocks = linen.scan(linen.remat(Block), axes, split_rngs={"params": True}, length=2)
        return embed.attend(blocks()(embed(tokens), None)[0])

    variables = filled(jax.eval_shape(Model().init, KEY, TOKENS))
    self.assert_prepared(Model().apply, variables, matrices=6, products=6, biases=5)

  def test_nnx_with_scanned_layers_and_state(self):
    class Model(nnx.Module):
      def __init__(self):
        self.embed = nnx.Embed(200, WIDTH, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(
          jax.random.split(KEY, 2)
        )
        self.calls = nnx.Variable(jnp.zeros(()))

      def __call__(self, tokens):
        self.calls[...] += 1
        through = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return self.embed.attend(through(self.embed(tokens), self.layers))

    model = nnx.eval_shape(Model)
    nnx.update(model, filled(nnx.state(model)))
    before = float(model.calls[...])
    prepared = self.assert_prepared(Model.__call__, model, matrices=2, products=2, biases=1)
    nnx.jit(jax_ext.fuse(Model.__call__))(prepared, TOKENS)
    jax_ext.fuse(prepared)(TOKENS)
    self.assertEqual(model.calls[...], before)
    self.assertAlmostEqual(prepared.calls[...], before + 2, places=5)
    self.assertTrue(is_prepared(prepared.layers.kernel.get_value()))

  def test_equinox(self):
    def make():
      embed = eqx.nn.Embedding(200, WIDTH, key=KEY)
      return embed, eqx.nn.Linear(WIDTH, WIDTH, key=KEY), eqx.nn.Linear(WIDTH, 3, key=KEY)

    def f(layers, tokens):
      embed, hidden, head = layers
      return jax.vmap(jax.vmap(lambda token: head(jnp.tanh(hidden(embed(token))))))(tokens)

    self.assert_prepared(f, filled(eqx.filter_eval_shape(make)), matrices=2, products=1, biases=1)


class CheckpointsTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    w, x = {"w": normal(WIDTH, WIDTH)}, normal(WIDTH)
    self.prepared = jax_ext.prepare(lambda w: x @ w["w"], w, dtype=jnp.int8)
    self.transposed = jax_ext.prepare(lambda w: w["w"] @ x, w, dtype=jnp.int8)
    self.template = jax.tree.map(jnp.zeros_like, self.prepared)

  def test_flax(self):
    stored = serialization.to_bytes(self.prepared)
    self.assert_same_bits(serialization.from_bytes(self.template, stored), self.prepared)
    with self.assertRaisesRegex(ValueError, "layout_i128_o128, got layout_o128_i128"):
      serialization.from_bytes(self.transposed, stored)

  def test_orbax(self):
    folder = self.enter_context(tempfile.TemporaryDirectory()) + "/weights"
    with orbax.StandardCheckpointer() as checkpointer:
      checkpointer.save(folder, self.prepared)
      checkpointer.wait_until_finished()
      self.assert_same_bits(checkpointer.restore(folder, self.template), self.prepared)
      with self.assertRaisesRegex(ValueError, "layout_"):
        checkpointer.restore(folder, self.transposed)


if __name__ == "__main__":
  absltest.main()
