"""The work of a stack of recurrent layers, on the CPU kernels and in plain JAX."""

import math

import jax.numpy as jnp

from jax_ext._src.arrays import ceil_div
from jax_ext._src.fused.cost import LANES, Estimate, Work
from jax_ext._src.fused.operation import Request, primal_name
from jax_ext._src.recurrent.problem import Problem
from jax_ext._src.recurrent.stack_weights import Form, is_weights

_CACHED_WEIGHTS = 2**14  # So many can be transposed within the first-level cache.


def _sets_of_weights(request: Request[Problem]) -> int:
  """How many the kernels set up for. An outer `vmap` will map the weights' gradient."""
  own = {name: x for name, x in request.operands.items() if is_weights(name)}
  gradients = [x for name, x in request.gradients.items() if primal_name(name) in own]
  mapped = (x.shape[: len(request.mapped)] for x in (*own.values(), *gradients))
  outer = request.examples // math.prod(request.mapped) if gradients else 1
  return math.prod(jnp.broadcast_shapes(*mapped)) * outer


def _transposing(request: Request[Problem]) -> Work:
  """For the kernels, one set of a framework's weights, and their gradient on its way back."""
  if not request.problem.transposed_weights:
    return Work()
  size = request.problem.layout.size
  one_way = Work(vectors=0.4 * size + 2 * max(size - _CACHED_WEIGHTS, 0))
  return (2 if request.gradients else 1) * one_way


def _unpacking(request: Request[Problem]) -> Work:
  """For plain JAX, one set of weights that the kernels would read in place."""
  form, size = Form.of(request.operands), request.problem.layout.size
  if form is Form.PREPARED:  # The backward kernel needs them unpacked too.
    return Work() if request.gradients else Work(tasks=25, vectors=size)
  is_narrow = any(x.dtype.itemsize == 2 for name, x in request.operands.items() if is_weights(name))
  return Work(bytes=4 * size) if form is Form.FLAT or is_narrow else Work()


def estimate(request: Request[Problem]) -> Estimate:
  layout, (batch, steps, inputs) = request.problem.layout, request.example["x"].shape
  sets, rows = _sets_of_weights(request), request.examples * batch
  layers, width = layout.num_layers * layout.directions, layout.gates * layout.hidden_size
  passes = 3 if request.gradients else 1  # A backward pass is about two forward ones.
  tokens = passes * rows * steps
  read_weights = Work(bytes=4 * layout.size)

  gates = Work(vectors=4 * layout.gates * ceil_div(layout.hidden_size, LANES))
  products = Work(multiply_adds=layout.size)
  kernel = {
    "the call": passes * Work(calls=1, tasks=25),
    "setting up each set of weights": passes * sets * layers * Work(tasks=12),
    "a pass over the weights": sets * (5 if request.gradients else 1.1) * read_weights,
    "a copy of the framework's weights": sets * _transposing(request),
    "the fixed work of each step and row": layers
    * (passes * sets * steps * Work(tasks=0.8) + tokens * Work(vectors=30)),
    "arithmetic": tokens * (layers * gates + products),
  }

  # A loop reads the weights at every step and, in training, adds to their gradient.
  plain = sets * (_unpacking(request) + steps * (4 if request.gradients else 1) * read_weights)
  if steps == 1:  # There is no loop, and XLA does the arithmetic as well as the kernels.
    return Estimate(kernel, plain + kernel["arithmetic"])
  # XLA makes one tight loop of a tiny step. It is slow on short rows, and copies the inputs.
  step = Work(tasks=0.5 if rows * width <= LANES else 10) + (sets - 1) * Work(vectors=30)
  gates = Work(vectors=width + 2.3 * min(width, 4 * LANES))
  plain += passes * layers * (Work(handoffs=1) + steps * step)
  return Estimate(
    kernel, plain + tokens * (layers * gates + 1.7 * products + Work(bytes=8 * inputs))
  )
