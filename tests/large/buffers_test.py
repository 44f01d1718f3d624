"""Buffers of more than 2^31 elements. These need 16 GiB of memory."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn, rnn
from tests.support import attention_cases, harness, recurrent_cases

ROWS, WIDTH = 2**25 + 1000, 64  # The last thousand rows lie past 2^31 elements.


def ending_in(tail, length, axis=1):
  padding = [(length - size if at == axis else 0, 0) for at, size in enumerate(tail.shape)]
  return jnp.pad(tail, padding)


class BuffersTest(harness.TestCase):
  @parameterized.parameters(1, 40)
  def test_keys(self, queries):
    case = attention_cases.sized(1, queries, 500, 1, 1, WIDTH, dtype=jnp.bfloat16)
    query, tail = case.arrays["query"], case.arrays["key"]
    cache = ending_in(tail, ROWS)
    actual = nn.dot_product_attention(query, cache, cache, key_value_starts=[ROWS - 500])
    self.assert_close(
      actual, nn.dot_product_attention(*map(np.float32, (query, tail, tail)), implementation="xla")
    )

  def test_a_bias_and_its_gradient(self):
    length = 46_400
    query, key, value = attention_cases.sized(1, length, length, 1, 1, 4).arrays.values()
    corner = np.random.default_rng(1).standard_normal((64, 64)).astype(jnp.bfloat16)

    def run(implementation, query, key, value, corner):
      def loss(bias):
        options = {"local_window_size": (9, 0), "implementation": implementation}
        return nn.dot_product_attention(query, key, value, bias, **options)[0, -50:].sum()

      size = query.shape[1]
      total, gradient = jax.value_and_grad(loss)(ending_in(ending_in(corner, size), size, 0))
      return total, gradient[-64:, -64:]

    actual = jax.jit(run, static_argnums=0)("cpu", query, key, value, corner)
    self.assert_close(
      actual, run("xla", *(x[:, -64:] for x in (query, key, value)), np.float32(corner))
    )

  def test_steps_and_outputs(self):
    case = recurrent_cases.sized(rnn.GRU(WIDTH, WIDTH), 2, 500, dtype=jnp.bfloat16, states=False)
    batch = ROWS // 500 + 1
    lengths = np.where(np.arange(batch) < batch - 2, 0, 500)
    y, h = case.layer(case.arrays["weights"], ending_in(case.arrays["x"], batch, 0), None, lengths)
    self.assertGreater(y.size - y[-1].size, 2**31)
    self.assert_close([y[-2:], h[:, -2:]], case.outputs)


if __name__ == "__main__":
  absltest.main()
