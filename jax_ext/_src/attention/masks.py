"""Which keys each query sees, in plain JAX."""

import functools

import jax
import jax.numpy as jnp

from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays


def visibility(problem: Problem, operands: Arrays) -> jax.Array | None:
  """A boolean array that broadcasts to `(..., N, T, S)`, or None if all queries see all keys."""
  query, key = operands["query"], operands["key"]
  query_index = jnp.arange(query.shape[-3], dtype=jnp.int32)[:, None]
  key_index = jnp.arange(key.shape[-3], dtype=jnp.int32)[None, :]

  def per_example(name: str) -> jax.Array:
    return operands[name][..., None, None, None]

  def ranked(pairs: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(pairs, query.ndim)

  conditions = []
  for window, traced, distance in (
    (problem.left_window, "left_windows", lambda: ranked(query_index - key_index)),
    (problem.right_window, "right_windows", lambda: ranked(key_index - query_index)),
  ):
    if window is not None:
      conditions.append(distance() <= window)
    if traced in operands:
      conditions.append(distance() <= jnp.maximum(per_example(traced), 0))
  if "query_lengths" in operands:
    conditions.append(ranked(query_index) < per_example("query_lengths"))
  if "key_lengths" in operands:
    conditions.append(ranked(key_index) < per_example("key_lengths"))
  if "mask" in operands:
    conditions.append(operands["mask"])
  if "bias" in operands:
    conditions.append(operands["bias"] != -jnp.inf)
  return functools.reduce(jnp.logical_and, conditions) if conditions else None
