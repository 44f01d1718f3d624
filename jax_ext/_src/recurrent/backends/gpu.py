"""The recurrent layers on a vendor's library, through the handlers in jaxlib_ext/gpu."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ext._src import checks, plugin
from jax_ext._src.fused import folding, target, vendor
from jax_ext._src.fused.operation import (
  Arrays,
  Degrades,
  NotInstalled,
  OnlyWhenNamed,
  Refusal,
  Request,
  Shapes,
  without_mapped_axes,
)
from jax_ext._src.fused.precision import is_coarse
from jax_ext._src.fused.sharding import varying_like
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent import cells, scan
from jax_ext._src.recurrent.backends import flat_weights, reserve
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.problem import Problem, axis_names
from jax_ext._src.recurrent.stack_weights import is_weights

# All that the libraries take, besides the weights. Any other operand or setting is refused.
_SUPPORTED_OPERANDS = "x", "h_0", "c_0", "lengths"
_SUPPORTED_SETTINGS = (
  "cell",
  "layout",
  "quantization",
  "reverse",
  "dtype",
  "state_dtype",
  "precision",
  "transposed_weights",
)
# An empty sequence hands its state on, and its state's cotangent back. By result, what it copies.
_COPIED_IF_EMPTY = {"h_n": "h_0", "c_n": "c_0", "d_h_0": "d_h_n", "d_c_0": "d_c_n"}


def _descriptor(problem: Problem, layout: Layout, dtype: jnp.dtype) -> bytes:
  # To the vendors, a projection is an option of the LSTM.
  cell = cells.LSTM if problem.cell is cells.PROJECTED_LSTM else problem.cell
  return plugin.modules["cpu"].pack_rnn_descriptor(
    cell=cell.name,
    dtype=str(dtype),
    layers=layout.num_layers,
    inputs=layout.input_size,
    units=layout.hidden_size,
    projection=layout.proj_size,
    bidirectional=layout.bidirectional,
    biases=layout.bias,
    allow_tf32=dtype == np.float32 and is_coarse(problem.precision),
  )


class _Sequences:
  """Converts a batch of sequences to what a vendor's library takes, and back.

  Vendors take neither empty sequences, nor padding that is not finite, nor a reversed stack.
  """

  def __init__(self, problem: Problem, arrays: Arrays, time_major: bool) -> None:
    self.time_axis = 0 if time_major else 1
    self.reverse, self.steps = problem.reverse, arrays["x"].shape[1]
    self.lengths = arrays["lengths"].clip(0, self.steps) if "lengths" in arrays else None

  def operands(self) -> Arrays:
    return {} if self.lengths is None else {"lengths": jnp.maximum(self.lengths, 1)}

  def _reversed_and_masked(self, array: jax.Array) -> jax.Array:
    """Zeroes the padding of `(B, T, width)` on its way in or out, and reverses it if need be."""
    array = scan.backwards(array, self.lengths) if self.reverse else array
    if self.lengths is None:
      return array
    return scan.select_rows(scan.valid_steps(self.lengths, self.steps), array)

  def to_vendor(self, array: jax.Array) -> jax.Array:
    return self._reversed_and_masked(array).swapaxes(1, self.time_axis)

  def from_vendor(self, array: jax.Array) -> jax.Array:
    return self._reversed_and_masked(array.swapaxes(1, self.time_axis))

  def unless_empty(self, state: jax.Array, otherwise: ArrayLike) -> jax.Array:
    if self.lengths is None:
      return state
    return jnp.where(self.lengths[None, :, None] > 0, state, otherwise)


class Gpu(vendor.VendorBackend):
  """Its backward handler reruns the forward pass, unless it has a valid reserve."""

  supported_cells: tuple[cells.Cell, ...]
  time_major = False  # The order in which the library gets the steps.
  rounds_states = True  # Whether 16-bit inputs reach the library, which then rounds at every step.

  def working_type(self, problem: Problem) -> jnp.dtype:
    return problem.dtype if self.rounds_states else compute_type(problem.dtype)

  def vendor_layout(self, layout: Layout) -> Layout:
    """The model that the library is told of."""
    return layout

  def to_vendor(self, layout: Layout, weights: jax.Array) -> jax.Array:
    """The flat weights, as the library takes them."""
    return weights

  def refusals(self, request: Request) -> Iterator[Refusal]:
    problem, (batch, steps, inputs) = request.problem, request.example["x"].shape
    if problem.cell not in self.supported_cells:
      yield Refusal(f"it has no {problem.cell.description}")
    others = (name for name in request.operands if not is_weights(name))
    yield from vendor.unknown_options(problem, others, _SUPPORTED_OPERANDS + _SUPPORTED_SETTINGS)
    yield from self.type_refusals("the common type of the inputs", problem.dtype)
    yield from super().refusals(request)
    if self.working_type(problem).itemsize == 2:
      yield Degrades("it rounds a 16-bit state at every step")
    gates = problem.layout.directions * problem.layout.gates * problem.layout.hidden_size
    size = request.examples * batch * steps * max(inputs, gates)
    if checks.is_symbolic(size):  # The handler checks the real sizes.
      yield OnlyWhenNamed("it takes arrays of under 2**31 elements, and these may have more")
    elif size >= 2**31:
      yield Refusal(f"it takes arrays of under 2**31 elements, and one has {size:,}")
    arrays = {**request.operands, **request.gradients}
    if folding.needs_a_loop(arrays, len(request.mapped), axis_names):
      yield OnlyWhenNamed("it would loop over the mapped weights, which plain JAX runs at once")
    # A program can be lowered here to run elsewhere. Only the descriptor is needed for that.
    runs_here = target.local().platform == self.platform
    missing = plugin.why_missing(self.platform) if runs_here else None
    if missing := missing or plugin.why_missing("cpu"):
      yield NotInstalled(missing)

  def scratch_bytes(self, problem: Problem, operands: Shapes, backward: bool) -> int:
    layout, (batch, steps, _) = problem.layout, operands["x"].shape
    planes = layout.gates
    if backward:
      planes += layout.num_layers * (layout.gates + 3)
    units = batch * steps * layout.directions * layout.hidden_size
    return units * planes * self.working_type(problem).itemsize

  def forward(self, problem: Problem, operands: Arrays, results: Shapes) -> Arrays:
    run = functools.partial(self._run, False, problem)
    operands = flat_weights.operands(problem, operands)
    return folding.over_mapped_axes(run, axis_names, operands, results)

  def backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    return flat_weights.backward(self._flat_backward, problem, arrays, results)

  def _flat_backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    run = functools.partial(self._run, True, problem)
    return folding.over_mapped_axes(run, axis_names, reserve.unless_shared(arrays), results)

  def _run(self, backward: bool, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    """One pass, on flat weights and with no mapped axes."""
    sequences, dtype = _Sequences(problem, arrays, self.time_major), self.working_type(problem)
    if backward and "d_y" not in arrays:  # The vendors need this, and `d_x`.
      zeros = jnp.zeros(problem.outputs(without_mapped_axes(arrays, 0))["y"].shape, dtype)
      arrays = arrays | {"d_y": varying_like(zeros, arrays)}
    operands = self._vendor_operands(problem, sequences, arrays)

    vendor_results = {
      name: jax.ShapeDtypeStruct(shape.shape, dtype)
      for name, shape in results.items()
      if name not in reserve.NAMES
    }
    name, like = ("d_x", arrays["x"]) if backward else ("y", results["y"])
    vendor_results[name] = jax.ShapeDtypeStruct((*operands["x"].shape[:2], like.shape[2]), dtype)
    if "d_weights" in results:
      vendor_results["d_weights"] = jax.ShapeDtypeStruct(operands["weights"].shape, dtype)

    target_name = self.targets[1] if backward else self.targets[0]
    handler = functools.partial(plugin.call, target_name, attributes=self._attributes(problem))
    residuals: Arrays = {}
    if "reserve" in arrays:
      computed = reserve.run_backward(handler, operands, vendor_results, arrays)
    elif results.keys() & reserve.NAMES:
      shapes = self.residuals(problem, without_mapped_axes(arrays, 0))
      computed, residuals = reserve.run_forward(handler, operands, vendor_results, shapes)
    else:
      computed = handler(operands, vendor_results)

    computed = self._our_results(problem, sequences, arrays, computed) | residuals
    return {name: computed[name].astype(shape.dtype) for name, shape in results.items()}

  def _attributes(self, problem: Problem) -> dict[str, object]:
    attributes: dict[str, object] = {"time_major": True} if self.time_major else {}
    layout, dtype = self.vendor_layout(problem.layout), self.working_type(problem)
    attributes["descriptor"] = np.frombuffer(_descriptor(problem, layout, dtype), np.uint8)
    return attributes

  def _vendor_operands(self, problem: Problem, sequences: _Sequences, arrays: Arrays) -> Arrays:
    conversions: dict[str, Callable[[jax.Array], jax.Array]] = {
      "weights": functools.partial(self.to_vendor, problem.layout),
      "x": sequences.to_vendor,
      "d_y": sequences.to_vendor,
    }
    for state in _COPIED_IF_EMPTY.values():
      conversions[state] = functools.partial(sequences.unless_empty, otherwise=0)
    operands = sequences.operands()
    for name in sorted(arrays.keys() - {"lengths", *reserve.NAMES}):
      operands[name] = conversions[name](arrays[name].astype(self.working_type(problem)))
    return operands

  def _our_results(
    self, problem: Problem, sequences: _Sequences, arrays: Arrays, computed: Arrays
  ) -> Arrays:
    results = {}
    for name, array in computed.items():
      if name == "d_weights":  # `to_vendor` only moves and pads, so its transpose undoes it.
        to_vendor = functools.partial(self.to_vendor, problem.layout)
        _, from_vendor = jax.vjp(to_vendor, array[: problem.layout.size])
        (results[name],) = from_vendor(array)
      elif name in ("y", "d_x"):
        results[name] = sequences.from_vendor(array)
      else:
        copied = jnp.asarray(arrays.get(_COPIED_IF_EMPTY[name], 0), self.working_type(problem))
        results[name] = sequences.unless_empty(array, copied)
    return results
