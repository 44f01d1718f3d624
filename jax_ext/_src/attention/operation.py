"""Attention as a fused operation: its shapes, its reference and its back ends."""

import dataclasses
import math

import jax
import numpy as np

from jax_ext._src.attention import blockwise, cpu, cudnn, pages, pallas, reference
from jax_ext._src.attention.problem import AXES, Problem
from jax_ext._src.operation import Arrays, Operation, Shapes, widened
from jax_ext._src.promotion import compute_type


def _per_row(operands: Shapes | Arrays) -> jax.ShapeDtypeStruct:
  query = operands["query"]
  return jax.ShapeDtypeStruct(query.shape[:-1], compute_type(query.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Problem, Operation):
  kind = "attention"
  backends = (cpu.Cpu(), cudnn.Cudnn(), pallas.Pallas(), blockwise.Blockwise())

  def reference(self, operands: Arrays) -> Arrays:
    return reference.attend(self, operands)

  def to_differentiate(self, operands: Arrays) -> Arrays:
    if self.implementation != blockwise.Blockwise.name and not blockwise.is_large(self, operands):
      return self.reference(operands)
    results = blockwise.forward(self, operands)
    return {name: results[name].astype(x.dtype) for name, x in self.outputs(operands).items()}

  def outputs(self, operands: Shapes | Arrays) -> Shapes:
    query, value = operands["query"], operands["value"]
    shapes = {"output": jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)}
    if self.return_residual:
      shapes["log_sum_exp"] = _per_row(operands)
    return shapes

  def saved(self, operands: Shapes) -> Shapes:
    # The gradients cancel against the output, so one rounded to 16 bits would spoil them.
    output = widened(self.outputs(operands)["output"])
    return {"output": output, "row_max": _per_row(operands), "row_sum": _per_row(operands)}

  def axis_names(self, name: str, operands: Shapes) -> tuple[str | None, ...]:
    batch = (f"batch{axis}" for axis in range(len(operands["query"].shape) - 3))
    return *batch, *("heads" if letter in "nk" else None for letter in AXES[name])

  def flops(self, operands: Shapes, backward: bool) -> float:
    *batch, queries, heads, width = operands["query"].shape
    keys, positions = pages.key_count(self, operands), np.arange(queries)
    if "query_offsets" in operands:  # Unknown until it runs: take the end of the keys.
      positions += max(keys - queries, 0)
    first = 0 if self.left_window is None else np.maximum(positions - self.left_window, 0)
    end = keys if self.right_window is None else np.minimum(positions + self.right_window + 1, keys)
    pairs = np.broadcast_to(np.maximum(end - first, 0), queries).sum(dtype=float)
    widths = np.dot((width, operands["value"].shape[-1]), (3, 2) if backward else (1, 1))
    return 2 * math.prod(batch) * heads * pairs * widths

  def reference_bytes(self, operands: Shapes) -> int:
    rows = _per_row(operands)
    return 2 * rows.size * pages.key_count(self, operands) * rows.dtype.itemsize
