"""The recurrent layers on the CPU plugin's kernels."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src import checks
from jax_ext._src.fused.cpu import CpuBackend
from jax_ext._src.fused.operation import (
  Arrays,
  OnlyWhenNamed,
  Refusal,
  Request,
  Shapes,
  primal_name,
  sum_to,
)
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent import parts, prepared
from jax_ext._src.recurrent.problem import Problem

# Where the kernels and plain JAX break even in benchmarks/recurrent_cliffs.py.
_NARROW_GATES, _NARROW_INPUTS = 12, 128
_LEAST_WORK = 2**14  # Multiply-adds that repay the set-up for one set of weights.
# In products of the weights with one row: what it costs to read them, and to transpose them.
_READING, _REARRANGING = 8, 200


def _sets_of_weights(request: Request) -> int:
  """How many the kernels set up for. An outer `vmap` will map the weights' gradient."""
  own = {name: x for name, x in request.operands.items() if parts.is_weights(name)}
  gradients = [x for name, x in request.gradients.items() if primal_name(name) in own]
  mapped = (x.shape[: len(request.mapped)] for x in (*own.values(), *gradients))
  outer = request.examples // max(math.prod(request.mapped), 1) if gradients else 1
  return math.prod(jnp.broadcast_shapes(*mapped)) * outer


def _why_plain_is_faster(request: Request) -> str | None:
  problem, layout = request.problem, request.problem.layout
  batch, steps, inputs = request.example["x"].shape
  if checks.is_symbolic(tokens := request.examples * batch * steps) or not tokens:
    return None
  sets = _sets_of_weights(request)
  little_work = tokens * layout.size < sets * _LEAST_WORK
  # Plain JAX would copy such weights, which the kernels read in place.
  copied = parts.FLAT in request.operands or any(
    x.dtype.itemsize == 2 for name, x in request.operands.items() if parts.is_weights(name)
  )
  unpacks = prepared.PANELS in request.operands and not request.gradients
  plain_step = request.gradients or little_work or problem.rearranged or not copied
  if steps == 1 and plain_step and not unpacks:
    return "a single step has no loop to fuse"
  if layout.gates * layout.hidden_size <= _NARROW_GATES and inputs <= _NARROW_INPUTS:
    return "so few units would leave most of each vector idle"
  if sets > 1 and little_work:
    return "each mapped set of weights has too little work to repay its set-up"
  products = (tokens // sets + steps * _READING) * (3 if request.gradients else 1)
  if problem.rearranged and layout.size >= _LEAST_WORK and products < _REARRANGING:
    return "so few steps would not repay a copy of the framework's weights"
  return None


class Cpu(parts.Joining, CpuBackend):
  targets = "jax_ext_rnn_forward_v1", "jax_ext_rnn_backward_v1"

  def refusals(self, request: Request) -> Iterator[Refusal]:
    if reason := _why_plain_is_faster(request):
      yield OnlyWhenNamed(reason)
    yield from super().refusals(request)

  def takes_as_given(self, problem: Problem, arrays: Arrays, results: Shapes) -> bool:
    """The kernels read whole parts in place, if all are mapped alike, as all gradients must be."""
    names, count = problem.layout.shapes, arrays["x"].ndim - 3
    if prepared.PANELS in arrays:
      return len({arrays[name].shape[:count] for name in prepared.NAMES if name in arrays}) == 1
    if not all(name in arrays for name in names):
      return super().takes_as_given(problem, arrays, results)
    gradients = (shape for name, shape in results.items() if primal_name(name) in names)
    groups = (arrays[name] for name in names), gradients
    return all(len({each.shape[:count] for each in group}) < 2 for group in groups)

  def residuals(self, problem: Problem, operands: Shapes) -> Shapes:
    layout, planes = problem.layout, problem.cell.saved_planes
    records = layout.num_layers * (planes * layout.hidden_size + layout.output_size)
    width = layout.directions * (records + (layout.num_layers - 1) * layout.output_size)
    shape = (*operands["x"].shape[:2], width)
    return {"saved": jax.ShapeDtypeStruct(shape, compute_type(problem.dtype))}

  def scratch_bytes(self, problem: Problem, operands: Shapes, backward: bool) -> int:
    layout, (batch, steps, _) = problem.layout, operands["x"].shape
    packed = max(layout.one_layer(layer).size for layer in range(layout.num_layers))
    packed *= backward or prepared.PANELS not in operands
    between = min(layout.num_layers - 1, 2) * layout.output_size
    gates = (layout.gates + 1) * layout.hidden_size if backward else 0
    elements = packed + batch * steps * layout.directions * (between + gates)
    return elements * compute_type(problem.dtype).itemsize

  def attributes(self, problem: Problem) -> dict[str, Any]:
    layout = problem.layout
    return {
      "cell": problem.cell.name,
      "layers": np.int64(layout.num_layers),
      "units": np.int64(layout.hidden_size),
      "projection": np.int64(layout.proj_size),
      "bidirectional": layout.bidirectional,
      "reverse": problem.reverse,
      "biases": layout.bias,
    }

  def backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    # The kernel sums only the weights' gradient over mapped axes. The others are no larger than
    # what it has saved.
    count = arrays["x"].ndim - 3
    mapped = jnp.broadcast_shapes(*(array.shape[:count] for array in arrays.values()))
    whole = {
      name: shape
      if parts.is_weights(primal_name(name))
      else jax.ShapeDtypeStruct(mapped + shape.shape[count:], shape.dtype)
      for name, shape in results.items()
    }
    gradients = super().backward(problem, arrays, whole)
    return {name: sum_to(gradients[name], shape.shape) for name, shape in results.items()}
