"""Initializers that draw orthogonal matrices."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src import checks
from jax_ext._src.initializers.base import (
  Initializer,
  OutSharding,
  Shape,
  random_initializer,
  sharded,
)


def orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
  """An initializer that draws an orthogonal (or unitary) matrix uniformly, times `scale`.

  The columns run along `column_axis` and the rows along all other axes. Whichever are fewer are
  orthonormal.

  >>> q = initializers.orthogonal()(jax.random.key(0), (5, 3))
  >>> bool(jnp.allclose(q.T @ q, jnp.eye(3), atol=1e-5))
  True
  """

  def draw(key: jax.Array, shape: Shape, dtype: Any, out_sharding: OutSharding) -> jax.Array:
    if len(shape) < 2:
      raise ValueError(f"shape: expected at least 2 axes, got {shape}")
    axis = checks.axis("column_axis", column_axis, len(shape))
    if 0 in shape:
      return jnp.zeros(shape, dtype, out_sharding=out_sharding)
    rows = shape[:axis] + shape[axis + 1 :]
    matrix = jax.random.orthogonal(key, math.prod(rows), dtype=dtype, m=shape[axis])
    weights = jnp.moveaxis(matrix.reshape(*rows, shape[axis]), -1, axis)
    return sharded(weights * jnp.asarray(scale, dtype), out_sharding)

  return random_initializer(draw, dtype)


def delta_orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: Any = None) -> Initializer:
  """An initializer for convolutions: an orthogonal matrix at the window's centre, zeros elsewhere.

  The shape is `(*window, inputs, outputs)`, with one to three window axes and no more inputs than
  outputs.

  >>> kernel = initializers.delta_orthogonal()(jax.random.key(0), (3, 1, 1))
  >>> jnp.abs(kernel).ravel().tolist()
  [0.0, 1.0, 0.0]
  """

  def draw(key: jax.Array, shape: Shape, dtype: Any, out_sharding: OutSharding) -> jax.Array:
    if not 3 <= len(shape) <= 5:
      raise ValueError(f"shape: expected 3, 4 or 5 axes, got {shape}")
    if shape[-2] > shape[-1]:
      raise ValueError(f"shape: expected no more inputs than outputs, got {shape}")
    matrix = orthogonal(scale, column_axis)(key, shape[-2:], dtype)
    kernel = jnp.zeros(shape, dtype)
    if 0 not in shape:
      kernel = kernel.at[tuple((size - 1) // 2 for size in shape[:-2])].set(matrix)
    return sharded(kernel, out_sharding)

  return random_initializer(draw, dtype)
