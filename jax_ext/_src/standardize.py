"""Scaling to zero mean and unit variance."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.promotion import number, widen
from jax_ext._src.reductions import Axes, Axis, count, reduction_arguments


def standardize(
  x: ArrayLike,
  axis: Axis = -1,
  mean: ArrayLike | None = None,
  variance: ArrayLike | None = None,
  epsilon: ArrayLike = 1e-5,
  where: ArrayLike | None = None,
  *,
  algorithm: str = "stable",
) -> jax.Array:
  """`(x - mean) / sqrt(variance + epsilon)`, with the moments taken along `axis` unless given.

  Elements that `where` hides do not count in the moments. They are scaled like the rest if they are
  finite, and give 0 otherwise.

  `algorithm="stable"` averages squared deviations. `"fast"` subtracts the squared mean from the
  mean square, which loses the variance when the mean is large.

  >>> [round(y, 4) for y in nn.standardize(jnp.array([10000.0, 10001.0, 10002.0])).tolist()]
  [-1.2247, 0.0, 1.2247]
  """
  x, epsilon = number("x", x), number("epsilon", epsilon)
  mean = None if mean is None else number("mean", mean)
  variance = None if variance is None else number("variance", variance)
  fast = checks.choice("algorithm", algorithm, ("stable", "fast")) == "fast"
  unused = mean is not None and variance is not None
  axes, where = reduction_arguments(() if unused else axis, where, x)
  return _standardize(x, mean, variance, epsilon, where, axes=axes, fast=fast)


@functools.partial(jax.jit, static_argnames=("axes", "fast"))
def _standardize(
  x: jax.Array,
  mean: jax.Array | None,
  variance: jax.Array | None,
  epsilon: jax.Array,
  where: jax.Array | None,
  *,
  axes: Axes,
  fast: bool,
) -> jax.Array:
  (x, mean, variance, epsilon), narrow = widen(x, mean, variance, epsilon)
  if where is not None:
    usable = where | jnp.isfinite(x)
    x = jnp.where(usable, x, 0)

  def counted(array: jax.Array) -> jax.Array:
    return array if where is None else jnp.where(where, array, 0)

  def average(array: jax.Array) -> jax.Array:
    return array.sum(axes, keepdims=True) / count(array.shape, axes, where, array.dtype)

  if variance is None:
    # The result does not depend on the unit, so take one in which squares cannot overflow.
    unit = _unit(counted(x if mean is None else x - mean), axes)
    x, epsilon = x * unit, jnp.maximum(epsilon * unit * unit, _floor(epsilon, unit))
    mean = None if mean is None else mean * unit
  if mean is None:
    mean = average(counted(x))
  deviation = x - mean
  if variance is None and fast:
    variance = jnp.maximum(average(jnp.square(counted(x))) - jnp.square(mean), 0)
  elif variance is None:
    variance = average(jnp.square(counted(deviation)))
  result = deviation * jax.lax.rsqrt(variance + epsilon)
  return narrow(result if where is None else jnp.where(usable, result, 0))


def _unit(x: jax.Array, axes: Axes) -> jax.Array:
  size = jnp.abs(jax.lax.stop_gradient(x)).max(axes, keepdims=True, initial=0)
  top = jnp.finfo(x.dtype).maxexp
  return jnp.where(size > 2.0 ** (top // 4), 2.0 ** -(top * 5 // 8), 1.0)


def _floor(epsilon: jax.Array, unit: jax.Array) -> jax.Array:
  return jnp.where((unit < 1) & (epsilon > 0), 1e-30, -jnp.inf)
