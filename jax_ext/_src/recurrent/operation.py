"""A stack of recurrent layers as a fused operation: its shapes, reference and back ends."""

import dataclasses

import jax

from jax_ext._src.operation import Arrays, Operation, Shapes
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent import cpu, cudnn, miopen, reference
from jax_ext._src.recurrent.problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(Problem, Operation):
  kind = "recurrent"
  backends = (cpu.Cpu(), cudnn.Cudnn(), miopen.Miopen())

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

  def axis_names(self, name: str, operands: Shapes) -> tuple[str | None, ...]:
    others: dict[str, tuple[str | None, ...]] = {
      "weights": (None,),
      "lengths": ("batch",),
      "resets": ("batch", None),
    }
    is_state = name[0] in self.cell.states
    return others.get(name, (None, "batch", None) if is_state else ("batch", None, None))

  def flops(self, operands: Shapes, backward: bool) -> float:
    batch, steps, _ = operands["x"].shape
    return (
      (4.0 if backward else 2.0) * batch * steps * dataclasses.replace(self.layout, bias=False).size
    )

  def reference_bytes(self, operands: Shapes) -> int:
    batch, steps, _ = operands["x"].shape
    width = (self.cell.gates + 2) * self.layout.directions * self.layout.hidden_size
    return batch * steps * width * compute_type(self.dtype).itemsize
