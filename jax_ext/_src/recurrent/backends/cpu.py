"""The recurrent layers on the CPU plugin's kernels."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jax_ext._src.dense import storage
from jax_ext._src.fused.cost import Estimate
from jax_ext._src.fused.cpu import CpuBackend
from jax_ext._src.fused.operation import (
  Arrays,
  Refusal,
  Request,
  Shapes,
  primal_name,
  sum_to,
)
from jax_ext._src.fused.precision import rounds_to_bfloat16
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent.backends import cpu_cost, flat_weights
from jax_ext._src.recurrent.problem import Problem, mapped_axes, mapped_shape
from jax_ext._src.recurrent.stack_weights import Form, is_weights


def _mapped_alike(arrays: Iterable[jax.Array | jax.ShapeDtypeStruct], axes: int) -> bool:
  return len({array.shape[:axes] for array in arrays}) <= 1


def _reads_prepared(request: Request) -> bool:
  weights = [array for name, array in request.operands.items() if is_weights(name)]
  return Form.of(request.operands) is Form.PREPARED and _mapped_alike(weights, len(request.mapped))


def _reads_in_place(problem: Problem, arrays: Arrays, results: Shapes) -> bool:
  """Whether the kernels take the weights as they come, and give their gradients so too."""
  weights = problem.weights(arrays)
  if weights.form is Form.NAMED and weights.arrays.keys() != problem.layout.shapes.keys():
    return False  # A matrix comes in blocks.
  gradients = [shape for name, shape in results.items() if is_weights(primal_name(name))]
  axes = weights.mapped_axes
  return _mapped_alike(weights.arrays.values(), axes) and _mapped_alike(gradients, axes)


class Cpu(CpuBackend):
  targets = "jax_ext_rnn_forward_v1", "jax_ext_rnn_backward_v1"

  def refusals(self, request: Request) -> Iterator[Refusal]:
    if request.problem.run_length and not _reads_prepared(request):
      yield Refusal("it rounds activations only for prepared weights that it can read in place")
    yield from super().refusals(request)

  def estimate(self, request: Request) -> Estimate:
    return cpu_cost.estimate(request)

  def residuals(self, problem: Problem, operands: Shapes) -> Shapes:
    """A row for each token, as jaxlib_ext/cpu/rnn/problem.h lays it out."""
    layout = problem.layout
    planes = problem.cell.saved_planes + problem.cell.stages - 1  # With a second stage's input.
    records = layout.num_layers * (planes * layout.hidden_size + layout.output_size)
    width = layout.directions * (records + (layout.num_layers - 1) * layout.output_size)
    shape = (*operands["x"].shape[:2], width)
    return {"saved": jax.ShapeDtypeStruct(shape, compute_type(problem.dtype))}

  def scratch_bytes(self, problem: Problem, operands: Shapes, backward: bool) -> int:
    layout, (batch, steps, _) = problem.layout, operands["x"].shape
    packed = 0
    if backward or Form.of(operands) is not Form.PREPARED:
      packed = max(layout.one_layer(layer).size for layer in range(layout.num_layers))
    between = min(layout.num_layers - 1, 2) * layout.output_size
    gates = (layout.gates + 1) * layout.hidden_size if backward else 0
    elements = packed + batch * steps * layout.directions * (between + gates)
    return elements * compute_type(problem.dtype).itemsize

  def attributes(self, problem: Problem) -> dict[str, object]:
    layout = problem.layout
    optional = storage.attributes(problem.quantization, rounds=bool(problem.run_length))
    if rounds_to_bfloat16(problem.precision):
      optional["bfloat16_products"] = True
    return optional | {
      "cell": problem.cell.name,
      "layers": np.int64(layout.num_layers),
      "units": np.int64(layout.hidden_size),
      "projection": np.int64(layout.proj_size),
      "bidirectional": layout.bidirectional,
      "reverse": problem.reverse,
      "biases": layout.bias,
    }

  def forward(self, problem: Problem, operands: Arrays, results: Shapes) -> Arrays:
    if not _reads_in_place(problem, operands, results):
      operands = flat_weights.operands(problem, operands)
    if Form.of(operands) is not Form.PREPARED:
      problem = dataclasses.replace(problem, quantization=None)
    return super().forward(problem, operands, results)

  def backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    # The kernel sums only the weights' gradient over mapped axes. The others are no larger than
    # what it has saved, so they are summed here.
    mapped, axes = mapped_shape(arrays), mapped_axes(arrays)
    unsummed = dict(results)
    for name, result in results.items():
      if not is_weights(primal_name(name)):
        unsummed[name] = jax.ShapeDtypeStruct(mapped + result.shape[axes:], result.dtype)
    # Only the forward kernel reads prepared weights.
    if Form.of(arrays) is Form.PREPARED:
      arrays = flat_weights.operands(problem, arrays)
    problem = dataclasses.replace(problem, quantization=None)
    if _reads_in_place(problem, arrays, unsummed):
      gradients = super().backward(problem, arrays, unsummed)
    else:
      gradients = flat_weights.backward(super().backward, problem, arrays, unsummed)
    return {name: sum_to(gradients[name], result.shape) for name, result in results.items()}
