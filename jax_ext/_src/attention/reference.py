"""Attention in plain JAX, with the whole array of logits. It defines what back ends must give."""

import jax
import jax.numpy as jnp

from jax_ext._src.attention import masks
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays
from jax_ext._src.promotion import compute_type

# Axes in einsums: t queries, s keys, k key heads, g query heads of one key head, h and v widths.


def attend(problem: Problem, operands: Arrays) -> Arrays:
  dtype = compute_type(operands["query"].dtype)
  query, key, value = (operands[name].astype(dtype) for name in ("query", "key", "value"))
  *batch, queries, heads, width = query.shape
  key_heads = key.shape[-2]
  group = heads // key_heads if key_heads != 0 else 0

  def grouped(pairs: jax.Array) -> jax.Array:
    split = (1, 1) if pairs.shape[-3] == 1 else (key_heads, group)
    return pairs.reshape(*pairs.shape[:-3], *split, *pairs.shape[-2:])

  query = query.reshape(*batch, queries, key_heads, group, width) * problem.scale
  visible = masks.visibility(problem, operands)
  if visible is None:
    logits = _products(query, key)
  else:
    visible = grouped(visible)
    logits = _products_without_leaks(query, key)
    if "bias" in operands:
      logits += grouped(operands["bias"]).astype(dtype) * (1 / problem.gain)
    logits = jnp.where(visible, logits, -jnp.inf)

  # The maximum is finite even in a row that sees nothing, so that all its weights are 0.
  peak = jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=jnp.finfo(dtype).min)
  # The clamp keeps a compiler from fusing a logit's last multiplication into the subtraction. The
  # difference would then be that product's rounding error, which for huge logits is huge too.
  weights = jnp.exp((jnp.where(logits > peak, peak, logits) - peak) * problem.gain)
  total = weights.sum(-1, keepdims=True)
  empty = total == 0
  total = jnp.where(empty, 1, total)
  weights /= total
  output = _mix(weights, value) if visible is None else _mix_without_leaks(weights, value, visible)

  output = output.reshape(*batch, queries, heads, value.shape[-1])
  results = {"output": output.astype(operands["query"].dtype)}
  if problem.return_residual:
    log_sum_exp = jnp.where(empty, -jnp.inf, peak * problem.gain + jnp.log(total))
    results["log_sum_exp"] = log_sum_exp.reshape(*batch, heads, queries).mT
  return results


def _products(query: jax.Array, key: jax.Array) -> jax.Array:
  return jnp.einsum("...tkgh,...skh->...kgts", query, key)


def _mix(weights: jax.Array, value: jax.Array) -> jax.Array:
  return jnp.einsum("...kgts,...skv->...tkgv", weights, value)


# A hidden pair has weight 0, but 0 times NaN or infinity is NaN. So the products take only finite
# elements, and the others are put back for the pairs that do meet.


def _split_finite(array: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The finite elements and the others, each with zeros in between."""
  finite = jnp.isfinite(array)
  return jnp.where(finite, array, 0), jax.lax.stop_gradient(jnp.where(finite, 0, array))


def _products_without_leaks(query: jax.Array, key: jax.Array) -> jax.Array:
  (query, bad_query), (key, bad_key) = _split_finite(query), _split_finite(key)
  query_poison = jnp.einsum("...tkgh->...kgt", bad_query * 0)[..., :, None]
  key_poison = jnp.einsum("...skh->...ks", bad_key * 0)[..., None, None, :]
  return _products(query, key) + query_poison + key_poison


def _mix_without_leaks(weights: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
  value, bad_value = _split_finite(value)
  meets_bad = visible & (bad_value != 0).any(-1).mT[..., None, None, :]
  seen = meets_bad.any((-3, -2)).mT[..., None]
  poison = jnp.where(seen, bad_value, 0).sum(-3)[..., None, :, None, :]
  spoiled = jnp.moveaxis(meets_bad.any(-1), -1, -3)[..., None]
  sees_any = jnp.moveaxis(visible.any(-1), -1, -3)[..., None]
  output = _mix(jnp.where(visible, weights, 0), value) + jnp.where(spoiled, poison, 0)
  return jnp.where(sees_any, output, 0)
