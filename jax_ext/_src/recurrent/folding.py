"""Takes away the axes that `vmap` adds, for libraries that know only one batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src.operation import Arrays, Shapes, primal_name, sum_to
from jax_ext._src.recurrent.problem import STATES

_Pass = Callable[[Arrays, Shapes], Arrays]


def has_mapped_weights(shapes: Mapping[str, Any], axes: int) -> bool:
  weights = (x for name, x in shapes.items() if primal_name(name) == "weights")
  return any(size != 1 for x in weights for size in x.shape[:axes])


def over_mapped_axes(run: _Pass, arrays: Arrays, results: Shapes) -> Arrays:
  """A mapped axis joins the batch if it shares the weights, and is a loop if it does not."""
  depth = arrays["x"].ndim - 3
  if depth == 0:
    return run(arrays, results)
  everything: dict[str, Any] = {**arrays, **results}
  (size,) = jnp.broadcast_shapes(*(array.shape[:1] for array in everything.values()))

  def rows_axis(name: str) -> int | None:
    """Without the mapped axis."""
    own = primal_name(name)
    return None if own == "weights" else depth - 1 + (own in STATES)

  if has_mapped_weights(everything, 1):
    inner = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in results.items()}
    shared = {name: x[0] for name, x in arrays.items() if x.shape[0] == 1}
    found = jax.lax.scan(
      lambda _, own: (None, over_mapped_axes(run, {**shared, **own}, inner)),
      None,
      {name: x for name, x in arrays.items() if name not in shared},
      length=size,
    )[1]
  else:

    def join(name: str, x: jax.Array) -> jax.Array:
      if (axis := rows_axis(name)) is None:
        return x[0]
      moved = jnp.moveaxis(jnp.broadcast_to(x, (size, *x.shape[1:])), 0, axis)
      return jax.lax.collapse(moved, axis, axis + 2)

    def part(name: str, x: jax.Array) -> jax.Array:
      if (axis := rows_axis(name)) is None:
        return x[None]
      rows = results[name].shape[axis + 1]
      return jnp.moveaxis(x.reshape(*x.shape[:axis], size, rows, *x.shape[axis + 1 :]), axis, 0)

    inner = {name: jax.eval_shape(functools.partial(join, name), x) for name, x in results.items()}
    found = over_mapped_axes(run, {name: join(name, x) for name, x in arrays.items()}, inner)
    found = {name: part(name, x) for name, x in found.items()}
  return {name: sum_to(found[name], shape.shape) for name, shape in results.items()}
