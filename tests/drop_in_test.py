"""What `jax.nn` accepts and gives a meaningful result for, we accept, with the same result."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import harness


def normal(*shape):
  return jnp.asarray(np.random.default_rng(len(shape)).standard_normal(shape, np.float32))


def positive(*shape):
  return 0.5 + jnp.abs(normal(*shape))


def attention(**options):
  arrays = {"query": normal(2, 5, 4, 3), "key": normal(2, 6, 2, 3), "value": positive(2, 6, 2, 3)}
  return "dot_product_attention", (), arrays | options


# A function, and its arguments by position and by name.
CALLS = {
  "a scale for each key head": lambda: attention(scale=positive(2, 1, 1)),
  "a scale for each example": lambda: attention(scale=positive(2, 1, 1, 1)),
  "a scale for each query": lambda: attention(scale=positive(5, 1)),
  "a scale for each key": lambda: attention(scale=positive(6)),
  "a scale in an array": lambda: attention(scale=jnp.ones((1, 1)) / 4),
  "an integer scale": lambda: attention(scale=2),
  "a window that leaves out its own key": lambda: attention(local_window_size=(-1, 3)),
  "a window of floats": lambda: attention(local_window_size=(1.5, np.inf)),
  "a window in a list": lambda: attention(local_window_size=[1, 2]),
  "a window of arrays": lambda: attention(local_window_size=(jnp.int32(1), np.int64(0))),
  "a flag that is an integer": lambda: attention(is_causal=1),
  "a flag in an array": lambda: attention(is_causal=jnp.bool_(True)),
  "an integer bias": lambda: attention(bias=jnp.arange(30).reshape(5, 6) % 4),
  "a bias of one number": lambda: attention(bias=2.0),
  "a mask of one axis": lambda: attention(mask=np.arange(6) != 2),
  "a mask that is true": lambda: attention(mask=True),
  "one query with no length": lambda: attention(
    query=normal(4, 3), key=normal(6, 2, 3), value=positive(6, 2, 3)
  ),
  "a batch in the keys alone": lambda: attention(
    query=normal(5, 4, 3), key=normal(1, 6, 2, 3), value=positive(1, 6, 2, 3)
  ),
  "lengths in a list": lambda: attention(query_seq_lengths=[5, 2], key_value_seq_lengths=(6, 1)),
  "a slope for each channel": lambda: ("leaky_relu", (normal(2, 3), positive(3)), {}),
  "an alpha for each channel": lambda: ("celu", (normal(2, 3), positive(3)), {}),
  "booleans": lambda: ("relu", (jnp.array([True, False]),), {}),
  "a Python number": lambda: ("gelu", (1,), {"approximate": 0}),
  "a NumPy axis": lambda: ("softmax", (normal(2, 3), np.int64(0)), {}),
  "axes in a list": lambda: ("logsumexp", (normal(2, 3, 2), [0, 2]), {}),
  "no axes": lambda: ("log_softmax", (normal(2, 3), ()), {}),
  "one number to sum": lambda: ("logsumexp", (1.5,), {}),
  "keepdims as an integer": lambda: ("logsumexp", (normal(2, 3), 1), {"keepdims": 1}),
  "moments that broadcast": lambda: ("standardize", (normal(2, 3), 1, 0.5, positive(3)), {}),
  "a NumPy count of classes": lambda: ("one_hot", ([0, -1, 2], np.int64(3)), {}),
  "a split along the first axis": lambda: ("glu", (normal(4, 3), 0), {}),
}


class DropInTest(harness.TestCase):
  @parameterized.parameters(*CALLS)
  def test_the_same_result(self, label):
    name, arguments, options = CALLS[label]()
    expected, found = (getattr(module, name)(*arguments, **options) for module in (jax.nn, nn))
    self.assertEqual(found.dtype, expected.dtype)
    self.assert_close(found, expected)


if __name__ == "__main__":
  absltest.main()
