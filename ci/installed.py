"""Runs an installed jax_ext's kernels against its reference."""

import jax
import numpy as np

from jax_ext import nn
from jaxlib_ext import _cpu

x = np.random.default_rng(0).standard_normal((2, 70, 2, 16), np.float32)


def gradient(implementation: str) -> jax.Array:
  return jax.grad(lambda x: nn.dot_product_attention(x, x, x, implementation=implementation).sum())(
    x
  )


np.testing.assert_allclose(gradient("cpu"), gradient("xla"), atol=1e-4, equal_nan=False)
print(f"jax {jax.__version__} ran {_cpu.__file__} on {_cpu.instruction_set()}")
