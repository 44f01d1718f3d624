"""Attention as a fused operation: its shapes, its reference and its back ends."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ext._src.attention import cpu, reference
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, Backend, Operation, Shapes, widened
from jax_ext._src.promotion import compute_type


def _per_row(operands: Shapes) -> jax.ShapeDtypeStruct:
  query = operands["query"]
  return jax.ShapeDtypeStruct(query.shape[:-1], compute_type(query.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Problem, Operation):
  def backends(self) -> Sequence[Backend]:
    return (cpu.Cpu(),)

  def reference(self, operands: Arrays) -> Arrays:
    return reference.attend(self, operands)

  def outputs(self, operands: Shapes) -> Shapes:
    query, value = operands["query"], operands["value"]
    shapes = {"output": jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)}
    if self.return_residual:
      shapes["log_sum_exp"] = _per_row(operands)
    return shapes

  def saved(self, operands: Shapes) -> Shapes:
    # The gradients cancel against the output, so one rounded to 16 bits would spoil them.
    output = widened(self.outputs(operands)["output"])
    return {"output": output, "row_max": _per_row(operands), "row_sum": _per_row(operands)}
