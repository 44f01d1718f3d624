"""`jax_ext.patch`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.experimental import rnn as jax_rnn

import jax_ext
from tests import harness

X = np.random.default_rng(0).standard_normal((2, 5, 2, 4), np.float32)


def attend(x):
  return jax.nn.dot_product_attention(x, x, x, is_causal=True, implementation="xla")


def is_ours(function, *arguments):
  return "jax_ext" in str(jax.make_jaxpr(function)(*arguments))


class PatchTest(harness.TestCase):
  def test_a_jitted_function_follows_it(self):
    compiled = jax.jit(attend)
    expected = compiled(X)
    with jax_ext.patch():
      self.assertTrue(is_ours(compiled, X))
      self.assert_close(compiled(X), expected)
    self.assertFalse(is_ours(compiled, X))

  def test_it_ends_with_the_last_undo(self):
    originals = jax.nn.dot_product_attention, jax_rnn.lstm
    first, second = jax_ext.patch(), jax_ext.patch()
    imported = jax.nn.dot_product_attention
    first.undo()
    first.undo()
    self.assertTrue(is_ours(attend, X))
    second.undo()
    self.assertEqual((jax.nn.dot_product_attention, jax_rnn.lstm), originals)
    self.assertFalse(is_ours(imported, X, X, X))

  def test_an_error_ends_the_block(self):
    with self.assertRaisesRegex(ValueError, "key: expected"), jax_ext.patch():
      jax.nn.dot_product_attention(X, X[..., :1], X)
    self.assertFalse(is_ours(attend, X))

  def test_the_lstm_runs_on_any_device(self):
    sizes = {"input_size": 4, "hidden_size": 3, "num_layers": 2, "bidirectional": True}
    weights = jax_rnn.init_lstm_weight(jax.random.key(0), **sizes)
    parts = jax_rnn.unpack_lstm_weights(weights, **sizes)
    start, lengths = (X[:, :, 0], jnp.ones((4, 2, 3)), jnp.ones((4, 2, 3))), jnp.array([5, 5])
    with jax_ext.patch():
      actual = jax_rnn.lstm(*start, weights, lengths, dropout=0.0, **sizes)
    self.assert_close(actual, jax_rnn.lstm_ref(*start, *parts, lengths, dropout=0.0, **sizes))


if __name__ == "__main__":
  absltest.main()
