"""The recurrent layers on MIOpen, which orders gates and directions in its own way."""

import itertools

import jax
import jax.numpy as jnp

from jax_ext._src.operation import Shapes
from jax_ext._src.recurrent import gpu
from jax_ext._src.recurrent.layout import Layout, reordered
from jax_ext._src.recurrent.problem import Problem

# By the number of gates, our gates in MIOpen's order: i, f, o, g and z, r, n.
_GATE_ORDERS = {4: (0, 1, 3, 2), 3: (1, 0, 2), 1: (0,)}


class Miopen(gpu.Gpu):
  name = "miopen"
  platform = "rocm"
  types = ("float32", "float16")

  def why_unsupported(self, operation: Problem, operands: Shapes) -> str | None:
    if operation.layout.proj_size:
      return "it has no projection"
    return super().why_unsupported(operation, operands)

  def to_vendor(self, layout: Layout, weights: jax.Array) -> jax.Array:
    """In each layer, both directions' input parameters come before their recurrent ones."""
    parameters, pieces = layout.unpack(weights), []
    for kinds in [("W_ih", "W_hh")] + [("b_ih", "b_hh")] * layout.bias:
      layers, directions = range(layout.num_layers), range(layout.directions)
      for layer, kind, direction in itertools.product(layers, kinds, directions):
        rows = parameters[kind][layer * layout.directions + direction]
        pieces.append(reordered(rows, _GATE_ORDERS[layout.gates]).ravel())
    return jnp.concatenate(pieces)
