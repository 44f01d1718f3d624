"""Attention's two products in plain JAX. Their operands may have 16 bits, and their sums have more.

A hidden pair has weight 0, but 0 times NaN or infinity is NaN. So where a pair may be hidden, sums
over pairs take only the finite elements, and the others are put back for the pairs that do meet.
Axes are named as in block.py, and `visible` is None or broadcasts to the logits.
"""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jax_ext._src.arrays import add_all
from jax_ext._src.attention.problem import Problem
from jax_ext._src.fused.operation import sum_to
from jax_ext._src.fused.sharding import varying_like
from jax_ext._src.nn.calculus import Tangent, if_needed, with_unit_slope
from jax_ext._src.nn.promotion import compute_type

_SCORES, _SUMS = "...kgth,...skh->...kgts", "...kgts,...skv->...kgtv"
_TRANSPOSED_SUMS = "...kgts,...kgtv->...skv"


def reads_in_place(problem: Problem, rows_for_a_key_head: int) -> bool:
  """Whether products are multiplications and reductions, which XLA fuses with reading a cache.

  For a matrix product on a GPU it first copies the whole cache. More rows than these repay that.
  """
  few = isinstance(rows_for_a_key_head, int) and 0 < rows_for_a_key_head <= 8
  return few and problem.target.platform in ("cuda", "rocm")


def finite(array: jax.Array) -> jax.Array:
  return jnp.where(jnp.isfinite(array), array, 0)


def power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
  """Exact, for an exponent in the type's normal range."""
  limits = jnp.finfo(dtype)
  biased = exponent.astype(f"int{limits.bits}") + (limits.maxexp - 1)
  return jax.lax.bitcast_convert_type(biased << limits.nmant, dtype)


def _scaled(problem: Problem, axes: str, operand: jax.Array) -> jax.Array:
  """An operand of the scores takes their scale, unless that would round it to 16 bits."""
  return operand * problem.scale if axes == _SCORES and not problem.narrow_type else operand


def _sums_by_row(weights: jax.Array, value: jax.Array, visible: jax.Array | None) -> jax.Array:
  """One reduction for each row: XLA would make a copy of values that were broadcast."""

  def row(array: jax.Array, index: int) -> jax.Array:
    whole = jnp.broadcast_to(array, (*array.shape[:-3], *weights.shape[-3:]))
    return jax.lax.collapse(whole, -3, -1)[..., index, :].mT[..., None]

  sums = []
  for index in range(weights.shape[-3] * weights.shape[-2]):
    own = value if visible is None else jnp.where(row(visible, index), value, 0)
    sums.append((row(weights, index) * own.astype(weights.dtype)).sum(-3))
  stacked = jnp.stack(sums, -2)
  return stacked.reshape(*stacked.shape[:-2], *weights.shape[-3:-1], value.shape[-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(
  problem: Problem, axes: str, a: jax.Array, b: jax.Array, visible: jax.Array | None
) -> jax.Array:
  wide, a = compute_type(a.dtype), _scaled(problem, axes, a)
  if not reads_in_place(problem, a.shape[-3] * a.shape[-2]):
    return jnp.einsum(axes, a, b, precision=problem.precision, preferred_element_type=wide)
  if axes == _SUMS:
    return _sums_by_row(a.astype(wide), b, visible)
  terms = a.astype(wide)[..., None, :, :, :, :] * b.astype(wide)[..., None, None, :]
  return jnp.moveaxis(terms.sum(-1), -4, -1)  # The terms are in the order of the cache.


def _add_terms_if_any(
  sums: jax.Array, terms: jax.Array, visible: jax.Array, axes: str
) -> jax.Array:
  """Exactly, and in place. Usually there are none, and the sums are not even read."""

  def meeting(marked: jax.Array, value: float) -> jax.Array:
    count = jnp.einsum(axes, visible.astype(sums.dtype), marked.astype(sums.dtype))
    return jnp.where(count > 0, value, jnp.zeros_like(sums))

  def exactly(sums: jax.Array) -> jax.Array:
    return sums + meeting(~(terms < jnp.inf), jnp.inf) + meeting(~(terms > -jnp.inf), -jnp.inf)

  # A sum is the quickest test. If finite terms overflow it, they only cost time.
  suspect = ~jnp.isfinite(terms.sum(dtype=sums.dtype))
  return if_needed(suspect, exactly, sums)


def _add_nonfinite_terms(
  problem: Problem, axes: str, sums: jax.Array, terms: jax.Array, visible: jax.Array
) -> jax.Array:
  """Adds to sums of `finite(terms)` the other terms, for the pairs that meet."""
  terms = jax.lax.stop_gradient(terms)
  if problem.target.platform == "cpu":
    add = with_unit_slope(functools.partial(_add_terms_if_any, axes=axes))
    return add(varying_like(sums, (terms, visible)), terms, visible)
  nonfinite = ~jnp.isfinite(terms)
  # An accelerator would wait for that test. So a row that meets any such term gets all that any
  # row meets. Those are in columns that the unguarded product would spoil in every row.
  if axes == _TRANSPOSED_SUMS:
    meets = (visible & nonfinite.any(-1, keepdims=True)).any((-3, -2)).mT[..., None]
    seen = visible.any(-1, keepdims=True)
    nonfinite_sums = jnp.where(seen & nonfinite, terms, 0).sum((-3, -2), sums.dtype)
    return jnp.where(meets, sums + nonfinite_sums[..., None, :, :], sums)
  meets = (visible & nonfinite.any(-1).mT[..., None, None, :]).any(-1, keepdims=True)
  seen = visible.any((-3, -2)).mT[..., None]
  nonfinite_sums = jnp.where(seen & nonfinite, terms, 0).sum(-3, sums.dtype)
  return jnp.where(meets, sums + nonfinite_sums[..., None, None, :], sums)


def _with_guarded_transpose(
  problem: Problem, term: jax.Array, d_value: jax.Array, visible: jax.Array
) -> jax.Array:
  """`term`, the values' part of the sums' tangent. Its transpose keeps NaN from hidden values.

  Solving with the identity is JAX's one way to set a transpose that `vmap` accepts.
  """

  def transposed(_: object, cotangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    of_sums, of_values = cotangents
    batch = jnp.broadcast_shapes(of_sums.shape[:-4], of_values.shape[:-3])
    zeros = jnp.zeros_like(of_values, shape=(*batch, *of_values.shape[-3:]))
    left_out = _add_nonfinite_terms(problem, _TRANSPOSED_SUMS, zeros, of_sums, visible)
    return finite(of_sums), of_values + sum_to(left_out, of_values.shape)

  # JAX cannot differentiate a solve where only some of its arrays have tangents. XLA folds this.
  def tied(array: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(False, other.sum().astype(array.dtype), array)

  both = term, tied(d_value, term)
  return tied(*jax.lax.custom_linear_solve(lambda x: x, both, lambda _, x: x, transposed))


def _product_jvp(
  problem: Problem,
  axes: str,
  primals: tuple[jax.Array, jax.Array, jax.Array | None],
  tangents: tuple[Tangent, Tangent, object],
) -> tuple[jax.Array, jax.Array]:
  (a, b, visible), (d_a, d_b, _) = primals, tangents
  result = _product(problem, axes, a, b, visible)
  rows = a.shape[-3] * a.shape[-2]
  if visible is not None and (axes == _SCORES or reads_in_place(problem, rows)):
    b = finite(b)  # `weighted_sums` has done this for all other values.

  def term(*pair: jax.Array) -> jax.Array:
    # Each is rounded to its operands' type, so that its transpose has 16-bit operands too.
    return jnp.einsum(axes, *pair, precision=problem.precision).astype(result.dtype)

  terms = []
  if not isinstance(d_a, SymbolicZero):
    # The transpose must shrink its terms before it sums them, and enlarge them only afterwards.
    if abs(problem.scale) < 1:
      terms.append(term(d_a, _scaled(problem, axes, b)))
    else:
      terms.append(term(_scaled(problem, axes, d_a), b))
  if not isinstance(d_b, SymbolicZero):
    a = _scaled(problem, axes, a)
    if axes == _SCORES and visible is not None:  # Hidden weights are 0 already.
      a = finite(a)
    terms.append(term(a, d_b))
    if axes == _SUMS and visible is not None:
      terms[-1] = _with_guarded_transpose(problem, terms[-1], d_b, visible)
  return result, add_all(terms)


_product.defjvp(_product_jvp, symbolic_zeros=True)


def scores(
  problem: Problem, query: jax.Array, key: jax.Array, visible: jax.Array | None
) -> jax.Array:
  """The scaled products. Those of hidden pairs may be anything."""
  product = _product(problem, _SCORES, query, key, visible)
  return product * problem.scale if problem.narrow_type else product


def weighted_sums(
  problem: Problem, weights: jax.Array, value: jax.Array, visible: jax.Array | None
) -> jax.Array:
  if visible is None:
    return _product(problem, _SUMS, weights.astype(value.dtype), value, None)
  product = functools.partial(
    _product, problem, _SUMS, jnp.where(visible, weights, 0).astype(value.dtype)
  )
  if reads_in_place(problem, weights.shape[-3] * weights.shape[-2]):
    sums = product(value, visible)
  elif visible.shape[-3:-1] == (1, 1):  # A key head's queries all see the same keys.
    sums = product(jnp.where(visible[..., 0, 0, :].mT[..., None], value, 0), None)
  else:
    sums = _add_nonfinite_terms(problem, _SUMS, product(finite(value), visible), value, visible)
  return jnp.where(visible.any(-1, keepdims=True), sums, 0)
