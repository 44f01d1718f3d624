"""Reads a paged cache in plain JAX."""

import jax
import jax.numpy as jnp

from jax_ext._src.attention.problem import Problem
from jax_ext._src.fused.operation import Arrays


def gather(problem: Problem, operands: Arrays, key_index: jax.Array) -> Arrays:
  """The operands with those keys and values in place of the pools, and missing pages masked."""
  if (size := problem.page_size) is None:
    return operands
  page = operands["page_table"][..., key_index // size]
  mapped = (page >= 0) & (page < operands["key"].shape[-3] // size)
  slot = jnp.where(mapped, page, 0) * size + jax.lax.broadcast_to_rank(key_index % size, page.ndim)
  rows = {
    name: jnp.take_along_axis(operands[name], slot[..., None, None], -3, mode="clip")
    for name in ("key", "value")
  }
  return {**operands, **rows, "mask": mapped[..., None, None, :] & operands.get("mask", True)}
