"""The recurrent layers on MIOpen, which orders gates and directions in its own way."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_ext._src.fused.operation import Refusal, Request
from jax_ext._src.recurrent.backends import gpu
from jax_ext._src.recurrent.layout import Layout, reordered

# By the number of gates, our gates in MIOpen's order: i, f, o, g and z, r, n.
_GATE_ORDERS = {4: (0, 1, 3, 2), 3: (1, 0, 2), 1: (0,)}


class Miopen(gpu.Gpu):
  name = "miopen"
  platform = "rocm"
  types = ("float32", "float16")
  targets = "jax_ext_miopen_rnn_forward_v1", "jax_ext_miopen_rnn_backward_v1"

  def refusals(self, request: Request) -> Iterator[Refusal]:
    if request.problem.layout.proj_size:
      yield Refusal("it has no projection")
    yield from super().refusals(request)

  def to_vendor(self, layout: Layout, weights: jax.Array) -> jax.Array:
    """In each layer, both directions' input parameters come before their recurrent ones."""
    parameters, pieces = layout.unpack(weights), []
    for kinds in [("W_ih", "W_hh")] + [("b_ih", "b_hh")] * layout.bias:
      layers, directions = range(layout.num_layers), range(layout.directions)
      for layer, kind, direction in itertools.product(layers, kinds, directions):
        rows = parameters[kind][layer * layout.directions + direction]
        pieces.append(reordered(rows, _GATE_ORDERS[layout.gates]).ravel())
    return jnp.concatenate(pieces)
