"""The settings of one call to a stack of recurrent layers, as every back end receives them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.dense.quantization import Quantization
from jax_ext._src.fused import operation
from jax_ext._src.fused.operation import Arrays, Shapes
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent.cells import Cell
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.stack_weights import StackWeights, is_weights

INITIAL_STATES = "h_0", "c_0"
STATES = *INITIAL_STATES, "h_n", "c_n"


def axis_names(name: str) -> tuple[str | None, ...]:
  """Work is split only along the batch, which the weights lack."""
  if is_weights(name):
    is_vector = name == "weights" or name.startswith("bias")
    return (None,) if is_vector else (None, None)
  if name == "lengths":
    return ("batch",)
  if name == "resets":
    return "batch", None
  if name in STATES:
    return None, "batch", None
  return "batch", None, None  # The inputs, the outputs and every residual.


def mapped_axes(arrays: Arrays) -> int:
  """How many leading axes `vmap` has added to each of a call's arrays."""
  return arrays["x"].ndim - len(axis_names("x"))


def mapped_shape(arrays: Arrays) -> tuple[int, ...]:
  """The sizes of those axes. An array that is not mapped along one has size 1 there."""
  count = mapped_axes(arrays)
  return jnp.broadcast_shapes(*(array.shape[:count] for array in arrays.values()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(operation.Problem):
  """Its arrays go by these names:

  | name | shape | |
  |---|---|---|
  | `x` | `(B, T, input_size)` | |
  | `weights` | `(layout.size,)` | or the arrays of another `stack_weights.Form` |
  | `h_0`, `c_0` | `layout.state_shape` | optional |
  | `lengths` | `(B,)`, int32 | optional; any values |
  | `resets` | `(B, T)`, boolean | optional |
  | `y` | `(B, T, directions * output_size)` | |
  | `h_n`, `c_n` | `layout.state_shape` | one for each of the cell's states |
  """

  cell: Cell
  layout: Layout
  reverse: bool  # Whether the first direction runs from the end.
  dtype: np.dtype  # Of `y`.
  state_dtype: np.dtype  # Of the final states.
  precision: jax.lax.PrecisionLike
  transposed_weights: bool = False  # See `StackWeights.transposed`.
  quantization: Quantization | None = None  # These two are those of `StackWeights` too.
  run_length: int | None = None

  def weights(self, arrays: Arrays) -> StackWeights:
    """The weights among a call's arrays, which pass through `jit` and the primitives by name."""
    own = {name: array for name, array in arrays.items() if is_weights(name)}
    weights = StackWeights(self.layout, own, mapped_axes(arrays), self.transposed_weights)
    return weights._replace(quantization=self.quantization)

  def outputs(self, operands: Shapes) -> Shapes:
    batch, steps, _ = operands["x"].shape
    width = self.layout.directions * self.layout.output_size
    shapes = {"y": jax.ShapeDtypeStruct((batch, steps, width), self.dtype)}
    for state in self.cell.states:
      shape = self.layout.state_shape(state, batch)
      shapes[f"{state}_n"] = jax.ShapeDtypeStruct(shape, self.state_dtype)
    return shapes

  def axis_names(self, name: str, operands: Shapes) -> tuple[str | None, ...]:
    return axis_names(name)

  def flops(self, operands: Shapes, backward: bool) -> float:
    batch, steps, _ = operands["x"].shape
    matrices = dataclasses.replace(self.layout, bias=False).size
    return (4.0 if backward else 2.0) * batch * steps * matrices

  def reference_bytes(self, operands: Shapes) -> int:
    batch, steps, _ = operands["x"].shape
    width = (self.cell.gates + 2) * self.layout.directions * self.layout.hidden_size
    return batch * steps * width * compute_type(self.dtype).itemsize
