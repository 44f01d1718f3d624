"""What is hidden has no effect: NaN or infinity reaches only what can see it, in both passes."""

import contextlib
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from jax_ext._src.fused import target
from tests.support import attention_cases, harness

KERNELS = ("cpu",) * (harness.DEVICE == "cpu")
# Plain JAX has other guards on an accelerator.
PLAIN = ("xla", "blockwise", "xla for a GPU")
GARBAGE = np.nan, np.inf, -np.inf


def column(*values):
  return jnp.array(values, jnp.float32).reshape(-1, 1, 1)


def hiding(seed):
  """A drawn case in which queries of one head see different keys."""
  case = attention_cases.drawn(seed, jnp.dtype("float32"), (1, 3, 8, 17), small=seed % 4 == 2)
  (batch, queries), keys = case.arrays["query"].shape[:2], case.arrays["key"].shape[1]
  if seed % 2 and "query_segment_ids" not in case.arrays:
    for name, length in (("query_segment_ids", queries), ("key_value_segment_ids", keys)):
      case.arrays[name] = np.tile(np.arange(length, dtype=np.int32) * 3 // length, (batch, 1))
  elif "mask" not in case.arrays:
    case.arrays["mask"] = np.random.default_rng(seed).random((queries, keys)) < 0.4
  return case


def spoil(case, name, garbage, random):
  """A copy with garbage in one element, and the rows that it reaches: (batch, heads, queries)."""
  spoiled = dataclasses.replace(case, arrays=dict(case.arrays))
  cotangents = dict(zip(("d_output", "d_log_sum_exp"), case.cotangents, strict=True))
  holder = cotangents if name in cotangents else spoiled.arrays
  array = holder[name] = holder[name].copy()
  marked = np.zeros(array.shape, bool)
  marked.flat[random.integers(array.size)] = True
  array[marked] = garbage
  spoiled.cotangents, visible = tuple(cotangents.values()), case.visible()
  if name == "d_log_sum_exp":  # A row with no keys still has its sink.
    return spoiled, marked.mT
  if name in ("key", "value"):
    marked = marked.any(-1).mT.repeat(visible.shape[1] // array.shape[2], 1)[:, :, None]
  elif name != "bias":
    marked = marked.any(-1).mT[..., None]
  return spoiled, (marked & visible).any(-1)


def reach(case, rows):
  """For each result, the elements that those rows can change."""
  pairs, arrays = rows[..., None] & case.visible(), case.arrays
  keys = pairs.reshape(len(pairs), arrays["key"].shape[2], -1, pairs.shape[-1]).any(2).mT[..., None]
  gradients = {"query": rows.mT[..., None], "key": keys, "value": keys}
  gradients |= dict.fromkeys(arrays.keys() & {"alibi_slopes", "sinks"}, rows.any((0, 2)))
  if "bias" in arrays:
    shape = arrays["bias"].shape
    gradients["bias"] = attention_cases.sum_to(pairs, shape).reshape(shape) > 0
  outputs = rows.mT[..., None], rows.mT
  return {"inference": outputs, "training": outputs, "gradients": gradients}


class HiddenTest(harness.TestCase):
  @parameterized.parameters(
    harness.sample(itertools.product(PLAIN, range(16)), 6)
    + harness.sample(itertools.product(KERNELS, range(60)), 3)
  )
  def test_garbage_reaches_only_what_sees_it(self, way, seed):
    case, random = hiding(seed), np.random.default_rng(seed)
    implementation, *elsewhere = way.split(maxsplit=1)
    self.enter_context(target.assume("cuda") if elsewhere else contextlib.nullcontext())
    run = case.compile(implementation)
    names = ["query", "key", "value", "d_output", "d_log_sum_exp", *case.arrays.keys() & {"bias"}]
    for variant in harness.variants(implementation):
      clean = run()
      for name, garbage in itertools.product(names, GARBAGE):
        spoiled, rows = spoil(case, name, garbage, random)
        found, reached = run(spoiled), reach(case, rows)
        outside = (jax.tree.map(lambda x, r: np.where(r, 0, x), y, reached) for y in (found, clean))
        self.assert_close(*outside, 1e-6, f"{variant}, {garbage} in {name}")
        if np.isnan(garbage) and "dropout_rate" not in case.options and name != "d_log_sum_exp":
          shown = found["gradients"]["query"] if name == "d_output" else found["inference"][0]
          np.testing.assert_array_equal(np.isnan(shown).any(-1).mT, rows, f"{variant}, {name}")

  @harness.for_each("xla", "blockwise", *KERNELS)
  def test_a_document_s_gradient_ignores_the_next_one(self, implementation):
    ids, keys = np.int32([0, 0, 1, 1]), column(1, 2, 3, 4)
    options = {"query_segment_ids": ids, "key_value_segment_ids": ids}

    @jax.jit
    @jax.grad
    def gradient(key, query):
      y = nn.dot_product_attention(query, key, keys, implementation=implementation, **options)
      return y[:2].sum()

    share = 2 * np.e / (1 + np.e) ** 2
    self.assert_close(gradient(keys, column(1, 1, 1, np.nan))[:2], column(-share, share))

  @harness.for_each("xla", "blockwise", *KERNELS)
  def test_a_scale_s_gradient_ignores_padding(self, implementation):
    def first(scale):
      arrays = column(1, np.nan), column(1, 2, 3), column(1, 2, 6)
      options = {"query_seq_lengths": [1], "implementation": implementation}
      return nn.dot_product_attention(*arrays, scale=scale, **options).sum()

    weights = np.exp([0.5, 1, 1.5]) / np.exp([0.5, 1, 1.5]).sum()
    covariance = weights @ [1, 4, 18] - (weights @ [1, 2, 3]) * (weights @ [1, 2, 6])
    self.assert_close(jax.jit(jax.grad(first))(0.5), covariance)

  @parameterized.parameters("xla", "blockwise", *KERNELS)
  def test_an_infinity_is_not_spoiled_by_a_later_nan(self, implementation):
    zeros, value = column(0, 0), column(np.inf, np.nan)
    y = nn.dot_product_attention(zeros, zeros, value, is_causal=True, implementation=implementation)
    self.assertFalse(np.isfinite(y).any())
    if harness.DEVICE == "cpu":
      self.assert_close(y, value)


if __name__ == "__main__":
  absltest.main()
