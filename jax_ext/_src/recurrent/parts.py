"""The weights as a call's operands: flat, `prepared`, or in parts that go by PyTorch's names.

A framework that keeps each gate's matrix apart gives such a part as blocks of rows. Nothing is
joined until a back end needs it to be.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src.fused.operation import Arrays, Backend, Shapes, derivative_name, sum_to
from jax_ext._src.recurrent import prepared
from jax_ext._src.recurrent.layout import Layout

FLAT = "weights"


def is_part(name: str) -> bool:
  return name.startswith(("weight_", "bias_"))


def is_weights(name: str) -> bool:
  return name == FLAT or name in prepared.NAMES or is_part(name)


def as_blocks(name: str, blocks: Sequence[jax.Array]) -> Arrays:
  return {name: blocks[0]} if len(blocks) == 1 else {f"{name}_{i}": x for i, x in enumerate(blocks)}


def block_names(name: str, arrays: Mapping[str, Any]) -> list[str]:
  numbered = (f"{name}_{i}" for i in itertools.count())
  return [name] if name in arrays else list(itertools.takewhile(arrays.__contains__, numbered))


def _stored_order(layout: Layout, arrays: Arrays) -> list[str]:
  return [block for name in layout.shapes for block in block_names(name, arrays)]


def _mapped(arrays: Arrays, shapes: Sequence[Any]) -> tuple[int, ...]:
  return jnp.broadcast_shapes(*(each.shape[: arrays["x"].ndim - 3] for each in shapes))


def _joined(layout: Layout, arrays: Arrays) -> Arrays:
  if FLAT in arrays:
    return arrays
  parts = [arrays[name] for name in _stored_order(layout, arrays)]
  mapped = _mapped(arrays, parts)
  rows = [jax.lax.collapse(part, len(mapped)) for part in parts]
  rows = [jnp.broadcast_to(row, (*mapped, row.shape[-1])) for row in rows]
  flat = jnp.concatenate(rows, -1)
  return {name: array for name, array in arrays.items() if not is_part(name)} | {FLAT: flat}


class Joining(Backend):
  """Comes before a back end among a class's bases, and hands it flat weights."""

  def takes_as_given(self, problem: Any, arrays: Arrays, results: Shapes) -> bool:
    return FLAT in arrays

  def forward(self, problem: Any, operands: Arrays, results: Shapes) -> Arrays:
    if not self.takes_as_given(problem, operands, results):
      operands = _joined(problem.layout, prepared.unpacked(problem.layout, operands, problem.dtype))
    return super().forward(problem, operands, results)  # type: ignore[safe-super]

  def backward(self, problem: Any, arrays: Arrays, results: Shapes) -> Arrays:
    run = super().backward  # type: ignore[safe-super]
    arrays = prepared.unpacked(problem.layout, arrays, problem.dtype)
    if self.takes_as_given(problem, arrays, results):
      return run(problem, arrays, results)
    parts = {derivative_name(name): arrays[name] for name in _stored_order(problem.layout, arrays)}
    asked = {name: shape for name, shape in results.items() if name not in parts}
    wanted = [shape for name, shape in results.items() if name in parts]
    mapped = _mapped(arrays, wanted)
    if wanted:
      asked["d_weights"] = jax.ShapeDtypeStruct((*mapped, problem.layout.size), wanted[0].dtype)
    found = run(problem, _joined(problem.layout, arrays), asked)
    if wanted:
      shapes = [part.shape[len(mapped) :] for part in parts.values()]
      pieces = jax.lax.split(found["d_weights"], list(map(math.prod, shapes)), len(mapped))
      for name, piece, shape in zip(parts, pieces, shapes, strict=True):
        if name in results:
          found[name] = sum_to(piece.reshape(*mapped, *shape), results[name].shape)
    return {name: found[name] for name in results}
