"""Which keys each query sees, in plain JAX."""

import functools

import jax
import jax.numpy as jnp

from jax_ext._src.attention.problem import Problem
from jax_ext._src.fused.operation import Arrays


def positions(operands: Arrays, query_index: jax.Array) -> jax.Array:
  """The queries' places among the keys. Broadcasts to `(..., N, T, S)`."""
  column = jax.lax.broadcast_to_rank(query_index[:, None], operands["query"].ndim)
  offsets = operands.get("query_offsets")
  return column if offsets is None else column + offsets[..., None, None, None]


def relative_bias(operands: Arrays, query_index: jax.Array, key_index: jax.Array) -> jax.Array:
  """Each pair's entry of the table, `(..., N, T, S)`."""
  table, places = operands["relative_bias"], positions(operands, query_index)
  radius = table.shape[-1] // 2
  entries = (jax.lax.broadcast_to_rank(key_index, places.ndim) - places).clip(-radius, radius)
  return jnp.take_along_axis(table[..., None, :], entries + radius, -1, mode="promise_in_bounds")


def visibility(
  problem: Problem, operands: Arrays, query_index: jax.Array, key_index: jax.Array
) -> jax.Array | None:
  """A boolean array that broadcasts to `(..., N, T, S)`, or None if all queries see all keys."""
  rank = operands["query"].ndim
  keys = jax.lax.broadcast_to_rank(key_index, rank)

  def behind() -> jax.Array:
    return positions(operands, query_index) - keys

  conditions = []
  if problem.left_window is not None:
    conditions.append(behind() <= problem.left_window)
  if problem.right_window is not None:
    conditions.append(behind() >= -problem.right_window)
  for name, condition in {
    "left_windows": lambda size: behind() <= size,
    "right_windows": lambda size: -behind() <= size,
    "query_lengths": lambda end: jax.lax.broadcast_to_rank(query_index[:, None], rank) < end,
    "key_lengths": lambda end: keys < end,
    "key_starts": lambda start: keys >= start,
  }.items():
    if name in operands:
      conditions.append(condition(operands[name][..., None, None, None]))
  if "key_segments" in operands:
    own, theirs = operands["query_segments"], operands["key_segments"]
    conditions.append(own[..., None, :, None] == theirs[..., None, None, :])
  if "mask" in operands:
    conditions.append(operands["mask"])
  if "bias" in operands:
    conditions.append(operands["bias"] != -jnp.inf)
  if "relative_bias" in operands:
    conditions.append(relative_bias(operands, query_index, key_index) != -jnp.inf)
  return functools.reduce(jnp.logical_and, conditions) if conditions else None
