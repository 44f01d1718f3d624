"""The recurrent layers on cuDNN, whose weights are in our flat format."""

from jax_ext._src.operation import Shapes
from jax_ext._src.recurrent import gpu
from jax_ext._src.recurrent.problem import Problem

_MOST_STEPS = 65_535


class Cudnn(gpu.Gpu):
  name = "cudnn"
  platform = "cuda"
  types = ("float32", "bfloat16", "float16", "float64")

  def why_unsupported(self, operation: Problem, operands: Shapes) -> str | None:
    if isinstance(steps := operands["x"].shape[1], int) and steps > _MOST_STEPS:
      return f"it takes at most {_MOST_STEPS:,} steps, and x has {steps:,}"
    if (layout := operation.layout).proj_size >= layout.hidden_size:
      return f"it takes a proj_size below the {layout.hidden_size} units, not {layout.proj_size}"
    return super().why_unsupported(operation, operands)
