"""The linear recurrences on the CPU plugin's kernels."""

import math
import os
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from jax_ext._src import checks
from jax_ext._src.arrays import ceil_div
from jax_ext._src.fused.cost import LANES, Estimate, Work
from jax_ext._src.fused.cpu import CpuBackend
from jax_ext._src.fused.operation import (
  Arrays,
  Refusal,
  Request,
  Shapes,
  leading_shape,
  sum_to,
  widened,
)
from jax_ext._src.linear_recurrence import problem as problems
from jax_ext._src.linear_recurrence.problem import Problem

_CHUNK, _STRIP = 16, 64  # The kernels' steps between checkpoints, and their columns at a time.
# The backward pass is cut into about this many tasks. That sets the order of its sums, so it does
# not follow the threads.
_ENOUGH_TASKS = 16

ProblemT = TypeVar("ProblemT", bound=Problem)


def _loop(request: Request) -> Work:
  """A single step has none, so XLA fuses it with what is around it."""
  return Work(handoffs=request.problem.steps(request.example) > 1)


class Cpu(CpuBackend[ProblemT]):
  partial_gradients: tuple[str, ...] = ()  # Each task gives its own term of these.

  def __init__(self, operation: str) -> None:
    self.targets = tuple(f"jax_ext_{operation}_{each}_v1" for each in ("forward", "backward"))

  def refusals(self, request: Request) -> Iterator[Refusal]:
    if (dtype := request.problem.dtype).kind != "c":
      yield from self.type_refusals("the output", dtype)
    yield from super().refusals(request)

  def estimate(self, request: Request) -> Estimate:
    """For a matrix of states. Plain JAX makes several passes over it, and the kernel one."""
    problem, operands = request.problem, request.example
    flops = request.examples * problem.flops(operands, backward=False)
    kernel = {"the call": Work(calls=1, tasks=15), "arithmetic": Work(vectors=flops / 32)}
    return Estimate(kernel, _loop(request) + Work(vectors=0.8 * flops))

  def scratch_bytes(self, problem: Problem, operands: Shapes, backward: bool) -> int:
    shape = problem.state_shape(operands)
    keeps_states = backward and bool(self.partial_gradients)
    states = problem.steps(operands) // _CHUNK + _CHUNK if keeps_states else 1
    rows = shape[2] if self.partial_gradients else _CHUNK
    return (os.cpu_count() or 1) * states * rows * _STRIP * problem.wide.itemsize

  def tasks(self, arrays: Arrays, wanted: int) -> int:
    """For each example."""
    return 1

  def backward(self, problem: ProblemT, arrays: Arrays, results: Shapes) -> Arrays:
    rank = problem.mapped_rank(arrays) + 1  # With the batch.
    batch = leading_shape(arrays, rank)
    examples = 1 if checks.is_symbolic(size := math.prod(batch)) else max(size, 1)
    tasks = self.tasks(arrays, ceil_div(_ENOUGH_TASKS, examples))

    def asked(name: str, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
      own = like.shape[rank:]
      return jax.ShapeDtypeStruct(
        (*batch, *((own[0], tasks, own[-1]) if name in self.partial_gradients else own)), like.dtype
      )

    if "y" in arrays:  # It is a residual, and stands in for that operand.
      arrays = {name: array for name, array in arrays.items() if name != problem.LIKE_Y}
    found = super().backward(problem, arrays, {name: asked(name, x) for name, x in results.items()})
    for name in (name for name in self.partial_gradients if name in results):
      *own, width = results[name].shape[rank:]
      groups = math.prod(own[1:])
      terms = found[name].reshape(*batch, *own, tasks // groups if groups else 0, width)
      found[name] = terms.sum(-2)
    return {name: sum_to(found[name], like.shape) for name, like in results.items()}


class Attention(Cpu[problems.Attention]):
  partial_gradients = "d_query", "d_key"

  def attributes(self, problem: problems.Attention) -> dict[str, object]:
    return {"scale": np.float64(problem.scale)}

  def tasks(self, arrays: Arrays, wanted: int) -> int:
    key_heads, heads = arrays["key"].shape[-2], arrays["value"].shape[-2]
    if checks.is_symbolic(heads) or not heads:
      return heads
    counts = range(key_heads, heads, key_heads)
    return next((count for count in counts if count >= wanted and heads % count == 0), heads)


class Selective(Cpu[problems.Selective]):
  partial_gradients = "d_b", "d_c"

  def estimate(self, request: Request) -> Estimate:
    kernel, plain = super().estimate(request)
    elements = request.examples * math.prod(request.problem.state_shape(request.example))
    return Estimate({**kernel, "transposing the state": Work(vectors=3.2 * elements)}, plain)

  def tasks(self, arrays: Arrays, wanted: int) -> int:
    channels = arrays["x"].shape[-1]
    return 1 if checks.is_symbolic(channels) else min(wanted, ceil_div(channels, _STRIP))


class Convolution(Cpu[problems.Convolution]):
  def estimate(self, request: Request) -> Estimate:
    """The sums cost the same. Beyond one step, plain JAX first joins the state to the input."""
    x = request.example["x"]
    joining = Work(handoffs=1, bytes=request.examples * x.size * request.problem.wide.itemsize)
    return Estimate({"the call": Work(calls=1, tasks=3)}, joining if x.shape[1] > 1 else Work())


class Diagonal(Cpu[problems.Diagonal]):
  def estimate(self, request: Request) -> Estimate:
    batch, steps, channels = request.example["b"].shape
    rows = request.examples * batch
    whole_vectors = rows * steps * Work(vectors=2.6 * ceil_div(channels, LANES))
    kernel = {
      "the call": Work(calls=1),
      "setting up each sequence": Work(tasks=rows),
      "a whole vector for few channels": whole_vectors,
    }
    # XLA's loop copies each step's slices in and out.
    plain = whole_vectors if steps == 1 else Work(vectors=2 * rows * steps * channels)
    return Estimate(kernel, _loop(request) + plain)

  def attributes(self, problem: problems.Diagonal) -> dict[str, object]:
    return {"reverse": problem.reverse}

  def residuals(self, problem: Problem, operands: Shapes) -> Shapes:
    return {"y": widened(problem.outputs(operands)["y"])}
