"""Scaling to zero mean and unit variance."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.nn import slices
from jax_ext._src.nn.calculus import careful_unless, on_cpu
from jax_ext._src.nn.promotion import constant_if, number, widen
from jax_ext._src.nn.reductions import Axis, count, reduction_arguments
from jax_ext._src.nn.slices import Axes

_FEW = 16
_Inputs = tuple[jax.Array, jax.Array, jax.Array | None]  # x, epsilon and where.
_Outputs = tuple[jax.Array, jax.Array]


def standardize(
  x: ArrayLike,
  axis: Axis = -1,
  mean: ArrayLike | None = None,
  variance: ArrayLike | None = None,
  epsilon: ArrayLike = 1e-5,
  where: ArrayLike | None = None,
  *,
  algorithm: Literal["stable", "fast"] = "stable",
) -> jax.Array:
  r"""Shifts and scales an array to zero mean and unit variance.

  .. math:: (x - \mu) / \sqrt{\sigma^2 + \epsilon}

  Args:
    x: an array.
    axis: the axis or axes along which to take the moments, or None for all.
    mean: :math:`\mu`, if it is not to be taken from ``x``.
    variance: :math:`\sigma^2`, likewise.
    epsilon: :math:`\epsilon`, which keeps the divisor above 0.
    where: booleans, false for elements that do not count in the moments. Those are scaled like the
      rest if they are finite, and give 0 otherwise.
    algorithm: ``"stable"`` is accurate for any mean and size. ``"fast"`` always subtracts the
      squared mean from the mean square, which loses the variance when the mean is large.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> [round(y, 4) for y in nn.standardize(jnp.array([10000.0, 10001.0, 10002.0])).tolist()]
    [-1.2247, 0.0, 1.2247]
  """
  x, epsilon = number("x", x), number("epsilon", constant_if(epsilon, 1e-5))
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
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, where.shape))
    where = jax.lax.broadcast_to_rank(where, x.ndim)
  if variance is None and not fast and not jnp.iscomplexobj(x):
    deviation = x if mean is None else x - mean
    result, _ = _by_own_moments(axes, mean is None, deviation, epsilon, where)
    return narrow(_zero_hidden_nonfinite(result, where))

  average = functools.partial(_average, axes=axes, where=where)
  clean = _zero_hidden_nonfinite(x, where)
  mean = average(clean) if mean is None else mean
  if variance is None and fast:
    variance = jnp.maximum(average(jnp.square(_counted(x, where))) - jnp.square(mean), 0)
  elif variance is None:
    variance = average(jnp.square(_counted(x - mean, where)))
  result = (clean - mean) * jax.lax.rsqrt(variance + epsilon)
  return narrow(result if where is None else jnp.where(where | jnp.isfinite(x), result, 0))


def _counted(array: jax.Array, where: jax.Array | None) -> jax.Array:
  return array if where is None else jnp.where(where, array, 0)


def _zero_hidden_nonfinite(array: jax.Array, where: jax.Array | None) -> jax.Array:
  return array if where is None else jnp.where(where | jnp.isfinite(array), array, 0)


def _average(array: jax.Array, axes: Axes, where: jax.Array | None) -> jax.Array:
  total = slices.total_of(_counted(array, where), axes)
  return total / count(array.shape, axes, where, total.dtype)


class _Moments(NamedTuple):
  """The mean and variance of `x * unit - pivot`."""

  unit: jax.Array
  pivot: jax.Array
  mean: jax.Array
  variance: jax.Array


def _moments(x: jax.Array, axes: Axes, where: jax.Array | None, centre: bool) -> _Moments:
  average = functools.partial(_average, axes=axes, where=where)

  def mean_of(array: jax.Array) -> jax.Array:
    return average(array) if centre else jnp.zeros_like(average(array))

  def careful() -> _Moments:
    top = jnp.finfo(x.dtype).maxexp
    size = jnp.abs(_counted(x, where)).max(axes, keepdims=True, initial=0)
    shrink = 2.0 ** -(top * 5 // 8)  # Brings the square of the largest float into range.
    unit = jnp.where(size > 2.0 ** (top // 4), shrink, jnp.ones_like(size))
    pivot = mean_of(x * unit)
    mean = mean_of(x * unit - pivot)
    return _Moments(unit, pivot, mean, average(jnp.square(x * unit - pivot - mean)))

  def careful_where_needed() -> _Moments:
    # A few elements often lie close together, far from 0. Any one of them is then near the mean.
    if centre and where is None and slices.is_short(x, axes, _FEW):
      pivot = jax.lax.slice_in_dim(x, 0, 1, axis=axes[0])
      mean = mean_of(x - pivot)
      variance = average(jnp.square(x - pivot - mean))
      accurate = variance < jnp.inf
    else:
      mean = mean_of(x)
      pivot, variance = jnp.zeros_like(mean), average(jnp.square(x - mean))
      # The rounding of a mean this small is small beside the deviations too.
      accurate = (jnp.square(mean) <= 4 * variance) & (variance < jnp.inf)
    quick = _Moments(jnp.ones_like(mean), pivot, mean, variance)
    return careful_unless(accurate, quick, careful)

  return on_cpu(careful_where_needed, careful)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_own_moments(
  axes: Axes, centre: bool, x: jax.Array, epsilon: jax.Array, where: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
  """The result, and the factor by which `x` was multiplied."""
  unit, pivot, mean, variance = _moments(x, axes, where, centre)
  # Equal elements leave only epsilon, which a small unit would flush to 0.
  equal = variance == 0
  factor = jax.lax.rsqrt(variance + jnp.where(equal, epsilon, epsilon * unit * unit))
  return (x * unit - pivot - mean) * factor, jnp.where(equal, factor, factor * unit)


@_by_own_moments.defjvp
def _by_own_moments_jvp(
  axes: Axes, centre: bool, primals: _Inputs, tangents: _Inputs
) -> tuple[_Outputs, _Outputs]:
  (_, _, where), (d_x, d_epsilon, _) = primals, tangents
  result, factor = _by_own_moments(axes, centre, *primals)
  finite = _zero_hidden_nonfinite(result, where)
  # Scaling first puts it last in the transpose, where it fuses with the rest.
  d_scaled = factor * d_x
  d_deviation = d_scaled - _average(d_scaled, axes, where) if centre else d_scaled
  stretch = _average(finite * d_scaled, axes, where) + factor * (factor * d_epsilon) / 2
  return (result, factor), (d_deviation - finite * stretch, -factor * stretch)
