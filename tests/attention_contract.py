"""Attention's contract as far as vendors' kernels meet it, and the check that all share."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

from jax_ext import nn
from tests import attention_cases, harness, transforms

TYPES = {"cudnn": ("bfloat16", "float16"), "pallas": ("float32", "bfloat16")}
# What makes the TPU path take the kernel that has a bias.
_NEED_A_BIAS = {"bias", "mask", "query_offset"}


class AttentionTestCase(harness.TestCase):
  def check(self, case, implementation, expected=None, tolerance=None):
    wide = case.arrays["query"].dtype == np.float64
    expected = expected or case.expected()
    with jax.enable_x64(bool(wide)):
      run = case.compile(implementation)
      for variant in harness.variants(implementation):
        self.assert_close(run(), expected, tolerance or (1e-13 if wide else 1e-5), variant)


class VendorContract(AttentionTestCase):
  """A subclass names the implementation."""

  implementation = None

  @property
  def dtype(self):
    return jnp.dtype(TYPES[self.implementation][0])

  def tolerance(self, dtype):
    """These kernels round the weights, and the logits' gradients, to the inputs' type."""
    return 2 * float(jnp.finfo(dtype).eps) if dtype.itemsize == 2 else 1e-5

  def sized(self, *sizes, **options):
    case = attention_cases.sized(*sizes, dtype=self.dtype, **options)
    return dataclasses.replace(case, residual=self.implementation != "pallas")

  def hold(self, case, expected=None):
    self.check(case, self.implementation, expected, self.tolerance(case.arrays["query"].dtype))

  @parameterized.parameters(harness.sample(range(36), 9))
  def test_drawn_problems(self, seed):
    on_tpu = self.implementation == "pallas"
    dtype = jnp.dtype(TYPES[self.implementation][seed % 2])
    case = attention_cases.drawn(seed, dtype, attention_cases.WIDTHS if on_tpu else (8, 16, 40, 64))
    refused = ["dropout_rate", "alibi_slopes"]
    if not on_tpu or _NEED_A_BIAS & case.arrays.keys():
      refused += ["logits_soft_cap", "sinks"]
    for name in refused:
      case.arrays.pop(name, None), case.options.pop(name, None)
    self.hold(dataclasses.replace(case, residual=not on_tpu))

  @parameterized.parameters(
    harness.sample(
      (
        ((2, 1, 1, 2, 1, 8), {}),
        ((1, 300, 300, 2, 1, 136), {"is_causal": True}),
        ((1, 300, 300, 2, 1, 136), {"is_causal": True, "query_offset": 1}),
        ((1, 400, 30, 1, 1, 8), {"is_causal": True, "local_window_size": 5}),
        ((1, 30, 400, 1, 1, 8), {"is_causal": True, "local_window_size": 5}),
        ((1, 1100, 1100, 1, 1, 8), {"local_window_size": (300, 40)}),
        (
          (4, 40, 50, 2, 2, 8),
          {
            "is_causal": True,
            "local_window_size": 5,
            "query_seq_lengths": [40, 0, 9, 40],
            "key_value_seq_lengths": [3, 50, 0, 50],
          },
        ),
      ),
      4,
    )
  )
  def test_bands_and_empty_rows(self, sizes, options):
    self.hold(self.sized(*sizes, **options))

  @parameterized.parameters(harness.sample(range(16), 8))
  def test_every_broadcast_of_bias_and_mask(self, axes):
    random = np.random.default_rng(axes)
    shape = [size if axes >> i & 1 else 1 for i, size in enumerate((3, 4, 21, 35))]
    bias, mask = random.standard_normal(shape).astype(self.dtype), random.random(shape) < 0.7
    self.hold(self.sized(3, 21, 35, 4, 2, 8, bias=bias, mask=mask))

  @parameterized.parameters(harness.sample(("lengths", "mask", "bias"), 3))
  def test_padding_may_hold_anything(self, hidden_by):
    mask = (np.arange(20) < 15)[:, None] & (np.arange(30) < 21)
    options = {
      "lengths": {"query_seq_lengths": [15], "key_value_seq_lengths": [21]},
      "mask": {"mask": mask, "bias": np.zeros(mask.shape, np.float32)},
      "bias": {"bias": np.where(mask, 0, -np.inf).astype(np.float32)},
    }[hidden_by]
    case = self.sized(1, 20, 30, 2, 2, 16, **options)
    expected = case.expected()
    for array in (case.arrays["query"], *case.cotangents):
      array[:, 15:] = np.nan
    case.arrays["key"][:, 21:], case.arrays["value"][:, 21:] = np.inf, np.nan
    if hidden_by == "mask":
      case.arrays["bias"][~mask] = np.nan
    self.hold(case, expected)

  @parameterized.parameters(harness.sample((-1e9, 1e9, np.finfo(np.float32).min), 3))
  def test_a_huge_bias_does_not_outweigh_the_mask(self, bias):
    mask = np.arange(10) % 3 > 0
    case = self.sized(1, 3, 10, 1, 1, 8, bias=np.full((3, 10), bias, np.float32), mask=mask)
    case.arrays["query"] *= 0
    self.hold(case)

  @parameterized.parameters(
    harness.sample(((0, 3, 4, 2, 2, 8), (2, 0, 4, 2, 2, 8), (2, 3, 0, 2, 2, 8)), 3)
  )
  def test_empty_axes(self, *sizes):
    self.hold(self.sized(*sizes))

  def agrees_with_the_reference(self, transform, arrays):
    def results(implementation, arrays):
      def attend(*x):
        return nn.dot_product_attention(*x, is_causal=True, implementation=implementation)

      return transform(attend)(*arrays)

    expected = results("xla", [x.astype(np.float32) for x in arrays])
    self.assert_close(results(self.implementation, arrays), expected, self.tolerance(self.dtype))

  def arrays(self, batch=2):
    bias = np.random.default_rng(1).standard_normal((4, 6, 10)).astype(self.dtype)
    return [jnp.asarray(x) for x in self.sized(batch, 6, 10, 4, 2, 8, bias=bias).arrays.values()]

  @parameterized.parameters(harness.sample(transforms.VMAPS, 4))
  def test_vmap(self, name):
    self.agrees_with_the_reference(transforms.VMAPS[name], self.arrays())

  @parameterized.parameters(harness.sample(transforms.SHARDINGS, 3))
  def test_sharding(self, name):
    specs = (P("x"),) * 3 + (P(),)
    sharded = functools.partial(transforms.SHARDINGS[name], specs=specs)
    self.agrees_with_the_reference(sharded, self.arrays(2 * jax.device_count()))
