"""Small calls that reach each kind of product with prepared weights."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jax_ext._src.dense.api import Implementation, linear
from jax_ext._src.dense.weights import prepare_weights
from jax_ext._src.fused.operation import Example


def _multiply(
  matrix: np.ndarray,
  stored: str,
  implementation: Implementation | None,
  x: jax.Array,
  bias: jax.Array,
) -> jax.Array:
  weights = prepare_weights(matrix.astype(np.float32), stored)
  return linear(x, weights, bias, implementation=implementation).astype(x.dtype)


def examples() -> Iterator[Example]:
  random = np.random.default_rng(0)
  matrix = random.standard_normal((70, 100))
  for stored, rows in (("int8", 2), ("bfloat16", 29), ("float16", 1), ("float32", 7), ("int4", 3)):
    arrays = [random.standard_normal((2, rows, 70)), random.standard_normal(100)]
    yield Example(f"stored in {stored}", functools.partial(_multiply, matrix, stored), arrays, 1)
