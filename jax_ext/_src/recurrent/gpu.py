"""The recurrent layers on a vendor's library, through the handlers in jaxlib_ext/gpu."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src import checks, plugin, vendor
from jax_ext._src.operation import Arrays, Shapes, default_platform, primal_name
from jax_ext._src.partitioning import varying_like
from jax_ext._src.precision import is_coarse
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent import cells, folding, scan
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.problem import STATES, Problem


def _working_type(problem: Problem) -> jnp.dtype:
  """Vendors round a 16-bit state at every step, which only a call that names them accepts."""
  return problem.dtype if problem.implementation else compute_type(problem.dtype)


def descriptor(problem: Problem) -> bytes:
  layout, dtype = problem.layout, _working_type(problem)
  return plugin.modules["cpu"].pack_rnn_descriptor(
    cell=(cells.LSTM if problem.cell is cells.PROJECTED_LSTM else problem.cell).name,
    dtype=str(dtype),
    layers=layout.num_layers,
    inputs=layout.input_size,
    units=layout.hidden_size,
    projection=layout.proj_size,
    bidirectional=layout.bidirectional,
    biases=layout.bias,
    allow_tf32=dtype == np.float32 and is_coarse(problem.precision),
  )


class _Steps:
  """Vendors take neither empty sequences, nor padding that is not finite, nor a reversed stack."""

  def __init__(self, problem: Problem, arrays: Arrays) -> None:
    self.reverse, self.steps = problem.reverse, arrays["x"].shape[1]
    self.lengths = arrays["lengths"].clip(0, self.steps) if "lengths" in arrays else None

  def operands(self) -> Arrays:
    return {} if self.lengths is None else {"lengths": jnp.maximum(self.lengths, 1)}

  def crossing(self, array: jax.Array) -> jax.Array:
    """Zeroes the padding of `(B, T, width)` on its way in or out, and turns it if need be."""
    array = scan.backwards(array, self.lengths) if self.reverse else array
    if self.lengths is None:
      return array
    return scan.select_rows(scan.valid_steps(self.lengths, self.steps), array)

  def unless_empty(self, state: jax.Array, otherwise: Any) -> jax.Array:
    if self.lengths is None:
      return state
    return jnp.where(self.lengths[None, :, None] > 0, state, otherwise)


class Gpu(vendor.VendorBackend):
  def target(self, stage: str) -> str:
    return f"jax_ext_{self.name}_rnn_{stage}_v1"

  def targets(self) -> Sequence[str]:
    return self.target("forward"), self.target("backward")

  def to_vendor(self, layout: Layout, weights: jax.Array) -> jax.Array:
    """The flat weights, permuted into the vendor's order."""
    return weights

  def why_unsupported(self, operation: Problem, operands: Shapes) -> str | None:
    if operation.cell is cells.GRU_RESET_BEFORE:
      return "it has no GRU with reset_after=False"
    if "resets" in operands:
      return "it has no resets"
    return self.why_not_type("the common type of the inputs", operation.dtype)

  def why_not_by_default(self, operation: Problem, operands: Shapes) -> str | None:
    layout, (batch, steps, inputs) = operation.layout, operands["x"].shape
    size = batch * steps * max(inputs, layout.directions * layout.gates * layout.hidden_size)
    if checks.is_symbolic(size) or size >= 2**31:
      return "its arrays may have 2**31 elements or more, and it has not been checked on those"
    return None

  def why_not_this_pass(self, operation: Problem, shapes: Shapes) -> str | None:
    mapped_axes = len(shapes["x"].shape) - 3
    if not operation.implementation and folding.has_mapped_weights(shapes, mapped_axes):
      return "it would loop over the mapped weights, which plain JAX runs at once"
    return super().why_not_this_pass(operation, shapes)

  def why_not_installed(self) -> str | None:
    # A program can be lowered here to run elsewhere. Only the descriptor is needed for that.
    runs_here = default_platform() == self.platform
    missing = plugin.why_missing(self.platform, self.target("forward")) if runs_here else None
    return missing or plugin.why_missing("cpu")

  def scratch_bytes(self, operation: Problem, operands: Shapes, backward: bool) -> int:
    layout, (batch, steps, _) = operation.layout, operands["x"].shape
    planes = layout.gates + backward * layout.num_layers * (layout.gates + 3)
    units = batch * steps * layout.directions * layout.hidden_size
    return units * planes * _working_type(operation).itemsize

  def keeps(self, operation: Any, operands: Shapes) -> Shapes:
    return {}  # The backward handler reruns the forward pass.

  def compute(self, operation: Problem, operands: Arrays, results: Shapes) -> Arrays:
    outputs = {name: shape for name, shape in results.items() if name != "saved"}
    return folding.over_mapped_axes(
      functools.partial(self._run, "forward", operation), operands, outputs
    )

  def backward(self, operation: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    arrays = {name: array for name, array in arrays.items() if name != "saved"}
    return folding.over_mapped_axes(
      functools.partial(self._run, "backward", operation), arrays, results
    )

  def _run(self, stage: str, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    steps, layout, dtype = _Steps(problem, arrays), problem.layout, _working_type(problem)
    to_vendor = functools.partial(self.to_vendor, layout)
    operands = steps.operands()
    for name in sorted(arrays.keys() - {"lengths"}):
      array = arrays[name].astype(dtype)
      if name == "weights":
        operands[name] = to_vendor(array)
      elif primal_name(name) in STATES:
        operands[name] = steps.unless_empty(array, 0)
      else:
        operands[name] = steps.crossing(array)
    asked = {name: jax.ShapeDtypeStruct(shape.shape, dtype) for name, shape in results.items()}
    if stage == "backward":  # The vendors need both of these.
      shape = (*arrays["x"].shape[:2], layout.directions * layout.output_size)
      operands.setdefault("d_y", varying_like(jnp.zeros(shape, dtype), arrays))
      asked["d_x"] = jax.ShapeDtypeStruct(arrays["x"].shape, dtype)

    attributes = {"descriptor": np.frombuffer(descriptor(problem), np.uint8)}
    found = plugin.call(self.target(stage), operands, asked, attributes)

    # An empty sequence hands its state on, and its state's cotangent back.
    passed_on = {"h_n": "h_0", "c_n": "c_0", "d_h_0": "d_h_n", "d_c_0": "d_c_n"}
    for name, array in found.items():
      if name == "d_weights":
        (found[name],) = jax.vjp(to_vendor, array)[1](array)
      elif name in passed_on:
        found[name] = steps.unless_empty(array, jnp.asarray(arrays.get(passed_on[name], 0), dtype))
      else:
        found[name] = steps.crossing(array)
    return {name: found[name].astype(shape.dtype) for name, shape in results.items()}
