"""Softmax, log-sum-exp and their relatives. All sum in float32 or wider."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.decay import decay
from jax_ext._src.promotion import number, widen

Axis = int | Sequence[int] | None
Axes = tuple[int, ...]


def reduction_arguments(axis: Axis, where: Any, *arrays: Any) -> tuple[Axes, jax.Array | None]:
  """Checks `axis` and `where` against the arrays, some of which may be None."""
  shapes = [jnp.shape(array) for array in arrays if array is not None]
  if where is not None:
    where = checks.boolean_array("where", where)
    try:
      jnp.broadcast_shapes(where.shape, *shapes)
    except ValueError:
      raise ValueError(
        f"where: expected a shape that broadcasts with {shapes[0]}, got {where.shape}"
      ) from None
    shapes.append(where.shape)
  return checks.axes("axis", axis, max(map(len, shapes))), where


def count(shape: Sequence[int], axes: Axes, where: jax.Array | None, dtype: Any) -> Any:
  """How many elements each reduction takes in, or 1 where it takes none."""
  if where is None:
    return jax.core.max_dim(math.prod(shape[axis] for axis in axes), 1) * 1.0
  return jnp.maximum(jnp.broadcast_to(where, shape).sum(axes, keepdims=True), 1).astype(dtype)


def _hide(x: jax.Array, where: jax.Array | None) -> jax.Array:
  return x if where is None else jnp.where(where, x, -jnp.inf)


def _peak(x: jax.Array, axes: Axes) -> jax.Array:
  """The maximum, kept above -inf so that subtracting it from -inf is not NaN."""
  real = jax.lax.stop_gradient(x).real
  return jnp.maximum(
    real.max(axes, keepdims=True, initial=-jnp.inf), float(jnp.finfo(real.dtype).min)
  )


@jax.custom_jvp
def _below(x: jax.Array, peak: jax.Array) -> jax.Array:
  """x - peak, exactly 0 at the peak: at infinity, and if x's last product is fused into it."""
  return x - peak.astype(x.dtype) if jnp.iscomplexobj(x) else jnp.where(x >= peak, 0, x - peak)


_below.defjvp(lambda primals, tangents: (_below(*primals), tangents[0]))


@jax.custom_jvp
def _terms(x: jax.Array, peak: jax.Array) -> jax.Array:
  """exp(x - peak). XLA can fuse its own `exp` into a sum, unless a gradient needs the terms too."""
  return jnp.exp(_below(x, peak))


@_terms.defjvp
def _terms_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
  terms = decay(_below(*primals), 1)
  return terms, tangents[0] * terms


def _total(weights: jax.Array, axes: Axes) -> jax.Array:
  """The sum, or 1 where there was nothing to sum. An addition keeps nothing for the gradient."""
  total = weights.sum(axes, keepdims=True)
  return total + (total == 0).astype(total.dtype)


def _normalise(x: jax.Array, axes: Axes) -> jax.Array:
  weights = decay(_below(x, _peak(x, axes)), 1)
  return weights / _total(weights, axes)


_normalise_keeping_output = jax.custom_jvp(_normalise, nondiff_argnums=(1,))


@_normalise_keeping_output.defjvp
def _normalise_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
  result = _normalise_keeping_output(*primals, axes)
  scaled = result * tangents[0]
  return result, scaled - result * scaled.sum(axes, keepdims=True)


@functools.partial(jax.jit, static_argnums=(1, 3))
def _softmax(x: jax.Array, axes: Axes, where: jax.Array | None, keep_output: bool) -> jax.Array:
  (x,), narrow = widen(x)
  result = (_normalise_keeping_output if keep_output else _normalise)(_hide(x, where), axes)
  return narrow(result if where is None else jnp.where(where, result, 0))


def softmax(
  x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, initial: Any = None
) -> jax.Array:
  """`exp(x) / sum(exp(x))` along `axis`, in the shape of `x`.

  Elements that `where` hides give 0, and so does a slice with nothing but those and `-inf`.
  `initial` is accepted for old callers, and has no effect.

  >>> nn.softmax(jnp.array([0.0, 0.0, jnp.nan]), where=jnp.array([True, True, False])).tolist()
  [0.5, 0.5, 0.0]
  """
  del initial
  x = number("x", x)
  return _softmax(x, *reduction_arguments(axis, where, x), jax.softmax_custom_jvp.value)


@functools.partial(jax.jit, static_argnums=1)
def _log_softmax(x: jax.Array, axes: Axes, where: jax.Array | None) -> jax.Array:
  (x,), narrow = widen(x)
  x = _hide(x, where)
  peak = _peak(x, axes)
  return narrow(_hide(_below(x, peak) - jnp.log(_total(_terms(x, peak), axes)), where))


def log_softmax(
  x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, initial: Any = None
) -> jax.Array:
  """`x - logsumexp(x)` along `axis`, in the shape of `x`. Hidden elements give `-inf`.

  `initial` is accepted for old callers, and has no effect.

  >>> nn.log_softmax(jnp.array([0.0, -1000.0])).tolist()
  [0.0, -1000.0]
  """
  del initial
  x = number("x", x)
  return _log_softmax(x, *reduction_arguments(axis, where, x))


def _weighted_terms(
  a: jax.Array, b: jax.Array, axes: Axes, where: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
  """b exp(a - offset), and an offset that keeps their sum in range."""
  limits = jnp.finfo(a.dtype)
  a, b = jnp.broadcast_arrays(_hide(a, where), b if where is None else jnp.where(where, b, 0))
  live = b != 0
  peak = _peak(_hide(a, live), axes)
  # A term of weight 0 adds nothing, but its exponential is still its weight's gradient.
  exponent = _below(_hide(a, live | jnp.isfinite(a)), peak)
  if not jnp.iscomplexobj(a):
    above = jnp.minimum(jnp.where(jnp.isfinite(a), a, 0) - peak, math.log(limits.max) - 1)
    counted = jnp.isfinite(a) & live.any(axes, keepdims=True)
    exponent = jnp.where(live, exponent, _hide(above, counted))
  shrink = 2.0 ** -(limits.maxexp // 2)
  huge = (jnp.abs(b) > 1 / shrink).any(axes, keepdims=True)
  offset = jnp.where(huge, peak - math.log(shrink), peak)
  return jnp.where(huge, b * shrink, b) * jnp.exp(exponent), offset


@functools.partial(jax.jit, static_argnames=("axes", "keepdims", "return_sign", "mean"))
def _logsumexp(
  a: jax.Array,
  b: jax.Array | None,
  axes: Axes,
  where: jax.Array | None,
  *,
  keepdims: bool,
  return_sign: bool = False,
  mean: bool = False,
) -> Any:
  (a, b), narrow = widen(a, b)
  if b is None:
    a = _hide(a, where)
    offset = _peak(a, axes)
    terms = _terms(a, offset)
  else:
    terms, offset = _weighted_terms(a, b, axes, where)
  total = terms.sum(axes, keepdims=True)
  if mean:
    total /= count(terms.shape, axes, where, total.dtype)
  empty = total == 0
  size = jnp.where(empty, 1, jnp.abs(total) if return_sign else total)
  result = jnp.where(empty, -jnp.inf, jnp.log(size))
  result += offset if offset.dtype == result.dtype else offset.astype(result.dtype)

  def finish(array: jax.Array) -> jax.Array:
    return narrow(array if keepdims else array.squeeze(axes))

  return (finish(result), finish(jnp.sign(total))) if return_sign else finish(result)


def logsumexp(
  a: ArrayLike,
  axis: Axis = None,
  b: ArrayLike | None = None,
  keepdims: bool = False,
  return_sign: bool = False,
  where: ArrayLike | None = None,
) -> Any:
  """`log(sum(b * exp(a)))` along `axis`; by default over all axes.

  Elements that `where` hides, or whose weight in `b` is 0, may hold anything. With nothing to sum
  the result is `-inf` and its gradient 0. A negative sum gives NaN, unless `return_sign` asks for
  the pair of the log of the sum's size and the sum's sign.

  >>> round(float(nn.logsumexp(jnp.array([1000.0, 1000.0]))), 2)
  1000.69
  """
  a, b = number("a", a), number("b", b) if b is not None else None
  return _logsumexp(
    a,
    b,
    *reduction_arguments(axis, where, a, b),
    keepdims=checks.flag("keepdims", keepdims),
    return_sign=checks.flag("return_sign", return_sign),
  )


def logmeanexp(
  x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> jax.Array:
  """`log(mean(exp(x)))` along `axis`, over the elements that `where` keeps; `-inf` over none.

  >>> nn.logmeanexp(jnp.array([1000.0, 1000.0])).item()
  1000.0
  """
  x = number("x", x)
  axes, where = reduction_arguments(axis, where, x)
  return _logsumexp(x, None, axes, where, keepdims=checks.flag("keepdims", keepdims), mean=True)
