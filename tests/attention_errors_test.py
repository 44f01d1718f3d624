"""Bad arguments to attention get errors that name them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests import harness


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


GOOD = {"query": zeros(2, 3, 4, 8), "key": zeros(2, 5, 2, 8), "value": zeros(2, 5, 2, 8)}


class ErrorsTest(harness.TestCase):
  @parameterized.parameters(
    ("query", zeros(2, 3, 4, 8, dtype=np.int32), "floating.*int32"),
    ("query", zeros(2, 3, 4, 8, dtype=np.complex64), "floating.*complex64"),
    ("query", zeros(3, 8), r"\(3, 8\)"),
    ("query", zeros(2, 3, 3, 8), "2 heads, got 3"),
    ("key", zeros(2, 5, 2, 7), r"\(2, 5, 2, 8\).*\(2, 5, 2, 7\)"),
    ("key", zeros(1, 5, 2, 8), r"\(2, 5, 2, 8\).*\(1, 5, 2, 8\)"),
    ("value", zeros(2, 4, 2, 8), r"\(2, 5, 2, 8\).*\(2, 4, 2, 8\)"),
    ("value", zeros(2, 5, 2, 8, dtype=np.float16), "float32.*float16"),
    ("bias", zeros(3, 5, dtype=bool), "bool.*mask"),
    ("bias", zeros(2, 2, 3, 5), r"\(2, 4, 3, 5\).*\(2, 2, 3, 5\)"),
    ("mask", zeros(3, 5), "boolean.*float32"),
    ("mask", zeros(1, 1, 1, 3, 5, dtype=bool), "broadcasts"),
    ("query_seq_lengths", [1, 4], "0 to 3, got 4"),
    ("query_seq_lengths", np.int64([1, 2**32 + 1]), "0 to 3, got 4294967297"),
    ("key_value_seq_lengths", np.int32([-1, 2]), "0 to 5, got -1"),
    ("key_value_seq_lengths", [1, 2, 3], r"\(2,\).*\(3,\)"),
    ("key_value_seq_lengths", [1.0, 2.0], "integers.*float"),
    ("local_window_size", -1, "at least 0, got -1"),
    ("local_window_size", (2, -3), "at least 0, got -3"),
    ("local_window_size", (1, 2, 3), "pair"),
    ("scale", float("nan"), "finite.*nan"),
    ("implementation", "fast", "'xla'.*'cpu'.*got 'fast'"),
  )
  def test_bad_value(self, name, value, pattern):
    with self.assertRaisesRegex(ValueError, f"^{name}: expected .*{pattern}"):
      nn.dot_product_attention(**{**GOOD, name: value})

  @parameterized.parameters(
    ("key", None),
    ("bias", "none"),
    ("local_window_size", 1.5),
    ("local_window_size", True),
    ("scale", [1.0, 2.0]),
    ("scale", "2"),
    ("is_causal", "no"),
    ("implementation", ["cpu"]),
  )
  def test_bad_kind(self, name, value):
    with self.assertRaisesRegex(TypeError, f"^{name}: expected"):
      nn.dot_product_attention(**{**GOOD, name: value})

  def test_traced_flag(self):
    with self.assertRaisesRegex(TypeError, "^is_causal: expected a static"):
      jax.jit(nn.dot_product_attention)(**GOOD, is_causal=True)

  def test_a_named_implementation_says_why_it_cannot_serve(self):
    narrow = {name: x.astype(jnp.float8_e4m3fn) for name, x in GOOD.items()}
    with self.assertRaisesRegex(ValueError, "'cpu' cannot serve.*float8"):
      nn.dot_product_attention(**narrow, implementation="cpu")
    self.assertEqual(nn.dot_product_attention(**narrow).dtype, jnp.float8_e4m3fn)
    traced = jax.jit(lambda: nn.dot_product_attention(**GOOD, implementation="cpu")).trace()
    with self.assertRaisesRegex(ValueError, "'cpu' cannot serve.*for tpu"):
      traced.lower(lowering_platforms=("tpu",))


if __name__ == "__main__":
  absltest.main()
