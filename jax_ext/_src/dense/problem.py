"""One product with prepared weights, as every back end receives it."""

import dataclasses
import math

import jax

from jax_ext._src.dense import storage
from jax_ext._src.dense.quantization import Quantization
from jax_ext._src.fused import operation
from jax_ext._src.fused.operation import Shapes
from jax_ext._src.nn.promotion import compute_type


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(operation.Problem):
  """Its arrays go by these names. `x`, `bias` and `y` have one type, of 32 bits or more,
  except that `x` and `y` may be bfloat16 if the call's result is.

  | name | shape | |
  |---|---|---|
  | `x` | `(..., inputs)` | |
  | `panels` | `(panels, inputs, 16)` | in version 2, `(panels, lines, 64)` |
  | `scales` | `(panels, 16)` | for integers; in version 2, `(panels, groups, 16)` |
  | `zero_points` | `(panels, groups, 16)` | optional, in version 2 |
  | `bias` | `(outputs,)` | optional |
  | `y` | `(..., outputs)` | |
  """

  padding: int  # The columns of the last panel that are not outputs.
  precision: jax.lax.PrecisionLike
  quantization: Quantization | None = None  # For version 2 of the format.
  run_length: int | None = None  # That of `rounding.rounded`, if `x` is rounded.
  rounds_y: bool = False  # Whether `y` has the type of a bfloat16 `x`.

  def outputs(self, operands: Shapes) -> Shapes:
    x, width = operands["x"], operands["panels"].shape[0] * storage.WIDTH - self.padding
    dtype = x.dtype if self.rounds_y else compute_type(x.dtype)
    return {"y": jax.ShapeDtypeStruct((*x.shape[:-1], width), dtype)}

  def axis_names(self, name: str, operands: Shapes) -> tuple[str | None, ...]:
    rows = tuple(f"rows{axis}" for axis in range(operands["x"].ndim - 1))
    # Shards must have whole panels, and each shard of the inputs would add the bias again.
    # It would also cut groups, and round its own part of the sum.
    outputs = None if self.padding or operands["panels"].shape[0] == 1 else "outputs"
    inputs = None if "bias" in operands or self.quantization or self.rounds_y else "inputs"
    return {
      "x": (*rows, inputs),
      "panels": (outputs, inputs, None),
      "scales": (outputs, None, None) if self.quantization else (outputs, None),
      "zero_points": (outputs, None, None),
      "bias": (outputs,),
      "y": (*rows, outputs),
    }[name]

  def linear_groups(self, operands: Shapes) -> list[set[str]]:
    return [{"bias"} if self.run_length else {"x", "bias"}]

  def flops(self, operands: Shapes, backward: bool) -> float:
    return 2.0 * math.prod(self.outputs(operands)["y"].shape) * operands["x"].shape[-1]

  def reference_bytes(self, operands: Shapes) -> int:
    y = self.outputs(operands)["y"]
    return operands["x"].shape[-1] * y.shape[-1] * compute_type(y.dtype).itemsize
