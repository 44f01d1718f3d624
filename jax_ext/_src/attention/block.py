"""Some queries against some keys, in plain JAX. The reference is one block; blockwise is many."""

import jax
import jax.numpy as jnp

from jax_ext._src.attention import dropout, masks
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays
from jax_ext._src.promotion import compute_type

# Query heads are split here by the key head that they share. In einsums: t queries, s keys, k key
# heads, g the query heads of one of them, h and v widths. Logits are (..., k, g, t, s).


class Block:
  def __init__(
    self, problem: Problem, operands: Arrays, query_index: jax.Array, key_index: jax.Array
  ) -> None:
    self.problem, self.operands = problem, operands
    self.query_index, self.key_index = query_index, key_index
    self.dtype = compute_type(operands["query"].dtype)
    visible = masks.visibility(problem, operands, query_index, key_index)
    self.visible = None if visible is None else self._grouped(visible)

  def logits(self) -> jax.Array:
    """Divided by the gain, and -inf for hidden pairs."""
    problem, operands = self.problem, self.operands
    query = by_head(operands, operands["query"].astype(self.dtype)) * problem.scale
    key = operands["key"].astype(self.dtype)
    if self.visible is not None:
      (query, bad_query), (key, bad_key) = _split_finite(query), _split_finite(key)
    logits = jnp.einsum("...kgth,...skh->...kgts", query, key, precision=problem.precision)
    if problem.soft_cap is not None:
      logits = problem.soft_cap * jnp.tanh(logits / problem.soft_cap)
    if "bias" in operands:
      logits += self._grouped(operands["bias"]).astype(self.dtype) * (1 / problem.gain)
    if "slopes" in operands:
      positions = masks.positions(operands, self.query_index)
      distance = jnp.abs(positions - jax.lax.broadcast_to_rank(self.key_index, positions.ndim))
      slopes = operands["slopes"][..., None, None] * (1 / problem.gain)
      logits -= self._grouped(slopes) * self._grouped(distance.astype(self.dtype))
    if self.visible is None:
      return logits
    logits += (bad_query * 0).sum(-1, keepdims=True) + (bad_key * 0).sum(-1).mT[..., None, None, :]
    return jnp.where(self.visible, logits, -jnp.inf)

  def mix(self, weights: jax.Array) -> jax.Array:
    """The weighted sums of values after dropout, `(..., k, g, t, v)`."""
    value, rate = self.operands["value"].astype(self.dtype), self.problem.dropout_rate
    if rate:
      positions = masks.positions(self.operands, self.query_index)
      kept = dropout.kept(self.operands["dropout_seeds"], positions, self.key_index, rate)
      weights = jnp.where(self._grouped(kept), weights / (1 - rate), 0)
    if self.visible is None:
      return self._weighted_sums(weights, value)
    value, bad_value = _split_finite(value)
    meets_bad = self.visible & (bad_value != 0).any(-1).mT[..., None, None, :]
    poison = jnp.where(meets_bad.any((-3, -2)).mT[..., None], bad_value, 0).sum(-3)
    sums = self._weighted_sums(jnp.where(self.visible, weights, 0), value)
    sums += jnp.where(meets_bad.any(-1, keepdims=True), poison[..., None, None, :], 0)
    return jnp.where(self.visible.any(-1, keepdims=True), sums, 0)

  def _grouped(self, pairs: jax.Array) -> jax.Array:
    return grouped(self.operands, pairs)

  def _weighted_sums(self, weights: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.einsum("...kgts,...skv->...kgtv", weights, value, precision=self.problem.precision)


def _split_finite(array: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The finite elements and the others, each with zeros in between.

  A hidden pair has weight 0, but 0 times NaN or infinity is NaN. So products take only the finite
  elements, and the others are put back for the pairs that do meet.
  """
  finite = jnp.isfinite(array)
  return jnp.where(finite, array, 0), jax.lax.stop_gradient(jnp.where(finite, 0, array))


def grouped(operands: Arrays, array: jax.Array) -> jax.Array:
  """`(..., n, a, b)` as `(..., k, g, a, b)`."""
  *batch, heads, rows, columns = array.shape
  key_heads = 1 if heads == 1 else operands["key"].shape[-2]
  return array.reshape(
    *batch, key_heads, heads // key_heads if key_heads != 0 else 0, rows, columns
  )


def by_head(operands: Arrays, rows: jax.Array) -> jax.Array:
  """`(..., t, n, w)` as `(..., k, g, t, w)`."""
  return grouped(operands, rows.swapaxes(-3, -2))


def by_query(rows: jax.Array) -> jax.Array:
  """The inverse."""
  *batch, key_heads, group, queries, width = rows.shape
  return rows.reshape(*batch, key_heads * group, queries, width).swapaxes(-3, -2)
