"""Attention as a fused operation: its shapes, its reference and its back ends."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ext._src.attention import blockwise, cpu, reference
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, Backend, Operation, Shapes, widened
from jax_ext._src.promotion import compute_type


def _per_row(operands: Shapes | Arrays) -> jax.ShapeDtypeStruct:
  query = operands["query"]
  return jax.ShapeDtypeStruct(query.shape[:-1], compute_type(query.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Problem, Operation):
  def backends(self) -> Sequence[Backend]:
    return cpu.Cpu(), blockwise.Blockwise()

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
