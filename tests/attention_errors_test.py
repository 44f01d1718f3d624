"""Bad arguments to attention get errors that name them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import harness


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


GOOD = {"query": zeros(2, 3, 4, 8), "key": zeros(2, 5, 2, 8), "value": zeros(2, 5, 2, 8)}


class ErrorsTest(harness.TestCase):
  @parameterized.parameters(
    ("query", zeros(2, 3, 4, 8, dtype=np.int32), "floating.*int32"),
    ("query", zeros(2, 3, 4, 8, dtype=np.complex64), "floating.*complex64"),
    ("query", zeros(8), r"\(8,\)"),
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
    ("scale", [1.0, 2.0], r"\(2, 4, 3, 5\).*2\)"),
    ("scale", zeros(3, 5), "not with both"),
    ("local_window_size", (1, 2, 3), "pair"),
    ("key", zeros(2, 5, 2, 8, dtype=jnp.float8_e5m2), "float32.*float8"),
    ("query_offset", [1, 2, 3], r"\(2,\).*\(3,\)"),
    ("query_offset", 1.5, "integers"),
    ("query_offset", 2**31, "within"),
    ("key_value_starts", [0, 6], "0 to 5, got 6"),
    ("logits_soft_cap", 0, "positive"),
    ("logits_soft_cap", float("inf"), "finite"),
    ("relative_bias", zeros(4, 6), r"\(4, 2 \* R \+ 1\).*\(4, 6\)"),
    ("relative_bias", zeros(2, 5), r"\(2, 5\)"),
    ("alibi_slopes", zeros(2), r"\(4,\).*\(2,\)"),
    ("sinks", zeros(4, dtype=bool), "real"),
    ("dropout_rate", 1.0, "below 1, got 1.0"),
    ("dropout_rate", -0.1, "at least 0"),
    ("scale", float("nan"), "finite.*nan"),
    ("implementation", "fast", "'xla'.*'cpu'.*got 'fast'"),
  )
  def test_bad_value(self, name, value, pattern):
    with self.assertRaisesRegex(ValueError, f"^{name}: expected .*{pattern}"):
      nn.dot_product_attention(**{**GOOD, name: value})

  @parameterized.parameters(
    ("key", None),
    ("bias", "none"),
    ("local_window_size", float("nan")),
    ("local_window_size", True),
    ("scale", "2"),
    ("is_causal", "no"),
    ("implementation", ["cpu"]),
  )
  def test_bad_kind(self, name, value):
    with self.assertRaisesRegex(TypeError, f"^{name}: expected"):
      nn.dot_product_attention(**{**GOOD, name: value})

  @parameterized.parameters(
    ({"dropout_rate": 0.1}, "dropout_key: .*dropout_rate is 0.1"),
    ({"dropout_rate": 0.1, "dropout_key": 7}, "dropout_key: expected one random key"),
    ({"query_segment_ids": zeros(2, 3, dtype=int)}, "key_value_segment_ids: .*got None"),
    ({"key_value_segment_ids": zeros(2, 5, dtype=int)}, "query_segment_ids: .*got None"),
    (
      {"query_segment_ids": zeros(2, 3), "key_value_segment_ids": zeros(2, 5)},
      "query_segment_ids: .*integers",
    ),
    (
      {
        "query_segment_ids": zeros(2, 3, dtype=int),
        "key_value_segment_ids": zeros(2, 3, dtype=int),
      },
      r"key_value_segment_ids: .*\(2, 5\)",
    ),
  )
  def test_arguments_that_go_together(self, options, pattern):
    with self.assertRaisesRegex(ValueError, f"^{pattern}"):
      nn.dot_product_attention(**GOOD, **options)

  @parameterized.parameters(
    ("query", zeros(2, 4, 8)),
    ("key_pages", zeros(3, 0, 2, 8)),
    ("key_pages", zeros(3, 4, 2, 7)),
    ("value_pages", zeros(3, 5, 2, 8)),
    ("page_table", zeros(3, 2, dtype=int)),
    ("page_table", zeros(2, 2)),
    ("key_value_seq_lengths", [9, 1]),
  )
  def test_bad_pages(self, name, value):
    good = {
      "query": GOOD["query"],
      **dict.fromkeys(("key_pages", "value_pages"), zeros(3, 4, 2, 8)),
    }
    good.update(page_table=[[0, 1], [2, -1]], key_value_seq_lengths=[8, 1])
    with self.assertRaisesRegex(ValueError, f"^{name}: expected"):
      nn.paged_attention(**{**good, name: value})

  def test_bad_parts(self):
    with self.assertRaisesRegex(ValueError, r"^parts\[1\]\[1\]: expected shape \(2,\)"):
      nn.merge_attention((zeros(2, 3), zeros(2)), (zeros(2, 3), zeros(3)))
    with self.assertRaisesRegex(TypeError, r"^parts\[0\]: expected an .* pair"):
      nn.merge_attention(zeros(2, 3), zeros(2))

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
