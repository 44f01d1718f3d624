"""A stack of recurrent layers as a fused operation: its shapes, reference and back ends."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_ext._src.operation import Arrays, Backend, Operation, Shapes
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent import cpu, reference
from jax_ext._src.recurrent.problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(Problem, Operation):
  def backends(self) -> Sequence[Backend]:
    return (cpu.Cpu(),)

  def reference(self, operands: Arrays) -> Arrays:
    return reference.recur(self, operands)

  def outputs(self, operands: Shapes) -> Shapes:
    batch, steps, _ = operands["x"].shape
    shapes = {
      "y": (batch, steps, self.layout.directions * self.layout.output_size),
      **{f"{state}_n": self.layout.state_shape(state, batch) for state in self.cell.states},
    }
    return {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}

  def saved(self, operands: Shapes) -> Shapes:
    layout = self.layout
    records = layout.num_layers * (self.cell.saved_planes * layout.hidden_size + layout.output_size)
    width = layout.directions * (records + (layout.num_layers - 1) * layout.output_size)
    shape = (*operands["x"].shape[:2], width)
    return {"saved": jax.ShapeDtypeStruct(shape, compute_type(self.dtype))}
