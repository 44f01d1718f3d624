"""Very long sequences, and what happens past the limits."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from jax_ext import nn, rnn
from tests.support import attention_cases, harness

LONG = 100_000
# The cap leaves room for the results, but not for the kernel's packed copy of the weights.
SHORT_OF_MEMORY = """
import resource, jax, jax.numpy as jnp
from jax_ext import rnn
layer, x = rnn.LSTM(1, 4096), jnp.ones((1, 13, 1))
weights = jnp.zeros(layer.num_params)
run = lambda: jax.block_until_ready(layer(weights, x))[0].shape
run()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), -1))
try:
  run()
except Exception as error:
  print(error)
resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
print(run())
"""


class LimitsTest(harness.TestCase):
  def test_many_keys(self):
    case = attention_cases.sized(1, 3, LONG, 4, 2, 8)
    self.assert_close(case.compile("cpu")(), case.expected())

  def test_many_queries_in_a_window(self):
    query, key, value = attention_cases.sized(1, LONG, LONG, 1, 1, 8).arrays.values()

    def last_outputs(implementation, *operands):
      options = {"local_window_size": (50, 0), "implementation": implementation}
      return jax.value_and_grad(lambda x: nn.dot_product_attention(*x, **options)[0, -99:].sum())(
        operands
      )

    total, gradients = last_outputs("cpu", query, key, value)
    expected = last_outputs("xla", *(x[:, -200:] for x in (query, key, value)))
    self.assert_close((total, tuple(x[:, -200:] for x in gradients)), expected)
    self.assertFalse(np.any([x[:, :-200] for x in gradients]))

  def test_many_steps(self):
    x = np.random.default_rng(0).standard_normal((2, LONG, 3), np.float32)
    weights = rnn.LSTM(3, 8).init(jax.random.key(0))

    def gradients(implementation):
      layer = rnn.LSTM(3, 8, implementation=implementation)
      return jax.jit(
        jax.value_and_grad(lambda x: layer(weights, x, None, [LONG, 7])[0].mean() * LONG)
      )(x)

    self.assert_close(gradients("cpu"), gradients("xla"))

  def test_past_the_limits(self):
    endless = jax.ShapeDtypeStruct((1, 2**31, 1, 1), jnp.float32)
    with self.assertRaisesRegex(ValueError, "key: expected a length of at most 2147483647"):
      jax.eval_shape(nn.dot_product_attention, jnp.ones((1, 1, 1, 1)), endless, endless)
    with self.assertRaisesRegex(ValueError, "x: expected a length of at most 2147483647"):
      jax.eval_shape(rnn.Elman(1, 1), jnp.ones(4), endless.update(shape=endless.shape[:3]))
    deep = rnn.Elman(1, 1, 4097, implementation="cpu")
    with self.assertRaisesRegex(Exception, "layers: expected 1 to 4,096"):
      jax.block_until_ready(deep(jnp.ones(deep.num_params), jnp.ones((1, 1, 1))))

  @absltest.skipUnless(sys.platform == "linux", "other systems do not enforce the cap")
  def test_scratch_that_cannot_be_allocated(self):
    run = harness.run_python(SHORT_OF_MEMORY)
    self.assertRegex(
      run.stdout, r"out of memory for a kernel's scratch.*\n\(1, 13, 4096\)", run.stderr
    )


if __name__ == "__main__":
  absltest.main()
