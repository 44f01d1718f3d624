"""Softmax, log-sum-exp and their relatives. All sum in float32 or wider."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jax_ext._src import checks
from jax_ext._src.arrays import add_all
from jax_ext._src.nn.calculus import (
  Tangent,
  at_most,
  careful_unless,
  on_cpu,
  with_derivatives,
  with_plain_formulas,
  with_unit_slope,
)
from jax_ext._src.nn.promotion import number, widen
from jax_ext._src.nn.slices import (
  Axes,
  Slices,
  has_columns,
  nonzero_divisor,
  sums_by_product,
  total_of,
)

Axis = int | Sequence[int] | None


def reduction_arguments(
  axis: Axis, where: ArrayLike | None, *arrays: ArrayLike | None
) -> tuple[Axes, jax.Array | None]:
  """Checks `axis` and `where` against the arrays, some of which may be None."""
  shapes = [jnp.shape(array) for array in arrays if array is not None]
  mask = None if where is None else checks.boolean_array("where", where)
  if mask is not None:
    try:
      jnp.broadcast_shapes(mask.shape, *shapes)
    except ValueError:
      raise ValueError(
        f"where: expected a shape that broadcasts with {shapes[0]}, got {mask.shape}"
      ) from None
    shapes.append(mask.shape)
  return checks.axes("axis", axis, max(map(len, shapes))), mask


def count(
  shape: Sequence[int], axes: Axes, where: jax.Array | None, dtype: DTypeLike
) -> jax.Array | float:
  """How many elements each reduction takes in, or 1 where it takes none."""
  if where is None:
    return jax.core.max_dim(math.prod(shape[axis] for axis in axes), 1) * 1.0
  return jnp.maximum(jnp.broadcast_to(where, shape).sum(axes, keepdims=True), 1).astype(dtype)


def _hide(x: jax.Array, where: jax.Array | None) -> jax.Array:
  return x if where is None else jnp.where(where, x, -jnp.inf)


def _largest(x: jax.Array) -> float:
  return float(jnp.finfo(x.dtype).max)


def _like(real: jax.Array, x: jax.Array) -> jax.Array:
  return real if real.dtype == x.dtype else real.astype(x.dtype)


@with_unit_slope
def _bounded(x: jax.Array) -> jax.Array:
  """Below infinity. It also keeps x's last product from being fused into a subtraction."""
  return x if jnp.iscomplexobj(x) else jnp.minimum(x, _largest(x))


@with_unit_slope
def _below(x: jax.Array, peak: jax.Array) -> jax.Array:
  """x - peak, and 0 at the peak even if that is infinite."""
  return x - _like(peak, x) if jnp.iscomplexobj(x) else jnp.where(x >= peak, 0, x - peak)


def _terms(slices: Slices, peak: jax.Array) -> Slices:
  """exp(x - peak), with no selection. The peak must be finite."""
  return slices.map(lambda part: jnp.exp(part - _like(peak, part)))


def _normalise(x: jax.Array, axes: Axes) -> jax.Array:
  x = _bounded(x)
  terms = jnp.exp(x - _like(Slices.of(x, axes).max(-_largest(x)), x))
  return terms / Slices.of(terms, axes).divisor()


_normalise_as_one_call = jax.jit(_normalise, static_argnums=1)  # For `fuse` to find.
_normalise_in_columns = jax.custom_jvp(_normalise, nondiff_argnums=(1,))


@_normalise_in_columns.defjvp
def _columns_jvp(
  axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  slices = Slices.of(primals[0], axes).map(_bounded)
  terms = _terms(slices, slices.max(-_largest(primals[0])))
  total = nonzero_divisor(terms.sum())

  # This saves no more than JAX. Within one program, XLA does not join the columns to split them.
  @functools.partial(jax.checkpoint, prevent_cse=False)
  def tangent(joined: jax.Array, total: jax.Array, slope: jax.Array, d_x: jax.Array) -> jax.Array:
    terms = Slices.of(joined, axes)
    d_terms = terms.map(jnp.multiply, Slices.of(d_x, axes))
    d_share = d_terms.sum() * slope
    return terms.map(lambda term, d_term: d_term / total - term * d_share, d_terms).whole()

  result = terms.map(lambda term: term / total).whole()
  return result, tangent(terms.whole(), total, total**-2, tangents[0])


_normalise_keeping_output = jax.custom_jvp(_normalise, nondiff_argnums=(1,))


@_normalise_keeping_output.defjvp
def _normalise_jvp(
  axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  result = _normalise_keeping_output(*primals, axes)
  scaled = result * tangents[0]
  return result, scaled - result * scaled.sum(axes, keepdims=True)


@functools.partial(jax.jit, static_argnums=(1, 3))
def _softmax(x: jax.Array, axes: Axes, where: jax.Array | None, keep_output: bool) -> jax.Array:
  (x,), narrow = widen(x)
  x = _hide(x, where)
  whole = _normalise_as_one_call if with_plain_formulas.value else _normalise
  usual = _normalise_in_columns if has_columns(x, axes) else whole
  result = (_normalise_keeping_output if keep_output else usual)(x, axes)
  return narrow(result if where is None else jnp.where(where, result, 0))


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> jax.Array:
  r"""Turns scores into weights that sum to 1.

  .. math:: e^{x_i} / \sum_j e^{x_j}

  Args:
    x: the scores.
    axis: the axis or axes to sum over, or None for all.
    where: booleans, false for the elements to hide.

  Returns:
    Floats in the shape of ``x``. Hidden elements give 0, and so does a slice with nothing but those
    and ``-inf``.

  Examples:
    >>> nn.softmax(jnp.array([0.0, 0.0, jnp.nan]), where=jnp.array([True, True, False])).tolist()
    [0.5, 0.5, 0.0]
  """
  x = number("x", x)
  return _softmax(x, *reduction_arguments(axis, where, x), jax.softmax_custom_jvp.value)


@functools.partial(jax.jit, static_argnums=1)
def _log_softmax(x: jax.Array, axes: Axes, where: jax.Array | None) -> jax.Array:
  (x,), narrow = widen(x)
  slices = Slices.of(_hide(x, where), axes)
  peak = slices.max(-_largest(x))
  terms = _terms(slices.map(_bounded), _bounded(peak))
  if sums_by_product(terms.parts[0], terms.axes):
    log = jnp.log(nonzero_divisor(total_of(terms.whole(), axes)))
  else:
    log = jnp.log(terms.divisor())
  return narrow(_hide(slices.map(lambda part: _below(part, peak) - log).whole(), where))


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> jax.Array:
  r"""The logarithm of :func:`softmax`.

  .. math:: x_i - \log \sum_j e^{x_j}

  Args:
    x: the scores.
    axis: the axis or axes to sum over, or None for all.
    where: booleans, false for the elements to hide.

  Returns:
    Floats in the shape of ``x``. Hidden elements give ``-inf``.

  Examples:
    >>> nn.log_softmax(jnp.array([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
  """
  x = number("x", x)
  return _log_softmax(x, *reduction_arguments(axis, where, x))


def _sum_of_terms(slices: Slices, peak: jax.Array) -> jax.Array:
  """Of exp(x - peak), for any peak."""
  if sums_by_product(slices.parts[0], slices.axes):
    # There is no pipeline for a selection to break.
    return total_of(jnp.exp(_below(slices.whole(), peak)), slices.axes)
  return _terms(slices.map(_bounded), _bounded(peak)).sum()


def _huge(x: jax.Array) -> float:
  return 2.0 ** (jnp.finfo(x.dtype).maxexp // 2)


class _ScaledSum(NamedTuple):
  total: jax.Array  # Of the terms, each multiplied by the scale.
  scale: jax.Array  # 1, or 1 / `_huge`, which keeps a sum of huge weights in range.


def _scaled_sum(
  b: jax.Array, axes: Axes, quick_terms: Slices, terms: Callable[[], Slices]
) -> _ScaledSum:
  """Of terms of at most 1, weighted by `b`. The quick ones may be NaN where the others are not."""
  huge = _huge(b)
  quick = quick_terms.map(jnp.multiply, Slices.of(b, axes)).sum()
  ones = jnp.ones_like(quick.real)

  def careful() -> _ScaledSum:
    scale = jnp.where((jnp.abs(b) > huge).any(axes, keepdims=True), 1 / huge, ones)
    return _ScaledSum(terms().map(jnp.multiply, Slices.of(b * _like(scale, b), axes)).sum(), scale)

  is_accurate = jnp.abs(quick) <= huge
  return on_cpu(lambda: careful_unless(is_accurate, _ScaledSum(quick, ones), careful), careful)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_of_products(terms: jax.Array, b: jax.Array, axes: Axes) -> _ScaledSum:
  return _scaled_sum(b, axes, Slices.of(terms, axes), lambda: Slices.of(terms, axes))


@functools.partial(_sum_of_products.defjvp, symbolic_zeros=True)
def _sum_of_products_jvp(
  axes: Axes, primals: tuple[jax.Array, jax.Array], tangents: tuple[Tangent, Tangent]
) -> tuple[_ScaledSum, _ScaledSum]:
  result = _sum_of_products(*primals, axes)
  scale = _like(jax.lax.stop_gradient(result.scale), primals[0])
  changes = [
    tangent * (other * scale)
    for tangent, other in zip(tangents, primals[::-1], strict=True)
    if not isinstance(tangent, SymbolicZero)
  ]
  slices = Slices.of(add_all(changes), axes)
  d_total = total_of(add_all(slices.parts), slices.axes)
  return result, _ScaledSum(d_total, jnp.zeros_like(result.scale))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _weighted_sum(a: jax.Array, b: jax.Array, peak: jax.Array, axes: Axes) -> _ScaledSum:
  """Of `b * exp(a - peak)`. The peak is that of the terms whose weight is not 0."""

  def terms() -> Slices:
    return _terms(Slices.of(_hide(a, b != 0), axes).map(_bounded), _bounded(peak))

  return _scaled_sum(b, axes, _terms(Slices.of(_hide(a, b != 0), axes), peak), terms)


@functools.partial(_weighted_sum.defjvp, symbolic_zeros=True)
def _weighted_sum_jvp(
  axes: Axes, primals: tuple[jax.Array, ...], tangents: tuple[Tangent, ...]
) -> tuple[_ScaledSum, _ScaledSum]:
  """The value and its derivative share one array of exponentials."""
  a, b, peak = primals
  # A term of weight 0 adds nothing, but its exponential is still its weight's gradient.
  terms = jnp.exp(_capped_below(_hide(a, (b != 0) | jnp.isfinite(a)), peak))
  d_a, d_b, _ = tangents
  d_terms = d_a if isinstance(d_a, SymbolicZero) else jnp.where(terms != 0, d_a, 0) * terms
  return _sum_of_products_jvp(axes, (terms, b), (d_terms, d_b))


@with_unit_slope
def _capped_below(x: jax.Array, peak: jax.Array) -> jax.Array:
  """As `_below`, for an x that may exceed the peak. Its exponential stays finite."""
  if jnp.iscomplexobj(x):
    return x - _like(peak, x)
  # Far above the least peak there is, a sum of exponentials must not overflow.
  cap = jnp.where(peak == -_largest(x), 0, jnp.full_like(peak, math.log(_largest(x)) - 1))
  return at_most(jnp.where(x == peak, 0, x - peak), cap)


@with_derivatives(lambda x: 1 / jnp.where(x == 0, jnp.inf, x))
def _log(x: jax.Array) -> jax.Array:
  return jnp.log(x)


@jax.custom_jvp
def _log_of_share(total: jax.Array, count: jax.Array | float) -> jax.Array:
  """For a total that is 0 or at least 1. Its derivative needs no selection, which is slow."""
  return jnp.log(total / count)


_log_of_share.defjvps(lambda d_total, _, total, count: d_total / jnp.maximum(total, 0.5), None)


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
) -> jax.Array | tuple[jax.Array, jax.Array]:
  (a, b), narrow = widen(a, b)
  if b is None:
    a = _hide(a, where)
    slices = Slices.of(a, axes)
    offset = slices.max(-_largest(a))
    total = _sum_of_terms(slices, offset)
  else:
    a, b = jnp.broadcast_arrays(a, b if where is None else jnp.where(where, b, 0))
    a = _hide(a, where)
    peak = Slices.of(_hide(a, b != 0), axes).max(-_largest(a))
    total, scale = _weighted_sum(a, b, peak, axes)
    offset = jnp.where(scale < 1, peak + math.log(_huge(b)), peak)
  # XLA does not vectorise a logarithm whose last axis has size 1.
  total, offset = total.squeeze(axes), offset.squeeze(axes)
  divisor = count(a.shape, axes, where, total.dtype) if mean else 1.0
  if jnp.ndim(divisor):
    divisor = jnp.squeeze(divisor, axes)
  size = jnp.abs(total) if return_sign else total
  result = _log_of_share(size, divisor) if b is None and jnp.isrealobj(a) else _log(size / divisor)
  result += _like(offset, result)

  def finish(array: jax.Array) -> jax.Array:
    return narrow(jax.lax.expand_dims(array, axes) if keepdims else array)

  return (finish(result), finish(jnp.sign(total))) if return_sign else finish(result)


@overload
def logsumexp(
  a: ArrayLike,
  axis: Axis = None,
  b: ArrayLike | None = None,
  keepdims: bool = False,
  return_sign: Literal[False] = False,
  where: ArrayLike | None = None,
) -> jax.Array: ...
@overload
def logsumexp(
  a: ArrayLike,
  axis: Axis = None,
  b: ArrayLike | None = None,
  keepdims: bool = False,
  *,
  return_sign: Literal[True],
  where: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]: ...
@overload
def logsumexp(
  a: ArrayLike,
  axis: Axis = None,
  b: ArrayLike | None = None,
  keepdims: bool = False,
  return_sign: bool = False,
  where: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def logsumexp(
  a: ArrayLike,
  axis: Axis = None,
  b: ArrayLike | None = None,
  keepdims: bool = False,
  return_sign: bool = False,
  where: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
  r"""Adds numbers that are held as logarithms.

  .. math:: \log \sum_i b_i e^{a_i}

  Elements that ``where`` hides, or whose weight is 0, may hold anything.

  Args:
    a: the logarithms.
    axis: the axis or axes to sum over, or None for all.
    b: weights that broadcast with ``a``; by default 1.
    keepdims: whether the summed axes stay, with size 1.
    return_sign: whether to give the sum's sign apart. Without it, a negative sum gives NaN.
    where: booleans, false for the elements to hide.

  Returns:
    The log of the sum or, with ``return_sign``, the pair of the log of its size and its sign. With
    nothing to sum the result is ``-inf`` and its gradient 0.

  Examples:
    >>> round(float(nn.logsumexp(jnp.array([1000.0, 1000.0]))), 2)
    1000.69
  """
  a, b = number("a", a), number("b", b) if b is not None else None
  axes, where = reduction_arguments(axis, where, a, b)
  keepdims, return_sign = checks.flag("keepdims", keepdims), checks.flag("return_sign", return_sign)
  return _logsumexp(a, b, axes, where, keepdims=keepdims, return_sign=return_sign)


def logmeanexp(
  x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> jax.Array:
  r"""Averages numbers that are held as logarithms.

  .. math:: \log \frac{1}{n} \sum_{i=1}^n e^{x_i}

  Args:
    x: the logarithms.
    axis: the axis or axes to average over, or None for all.
    where: booleans, false for the elements to hide.
    keepdims: whether the averaged axes stay, with size 1.

  Returns:
    The log of the mean of the elements that ``where`` keeps; ``-inf`` if it keeps none.

  Examples:
    >>> nn.logmeanexp(jnp.array([1000.0, 1000.0])).item()
    1000.0
  """
  x = number("x", x)
  axes, where = reduction_arguments(axis, where, x)
  return _logsumexp(x, None, axes, where, keepdims=checks.flag("keepdims", keepdims), mean=True)
