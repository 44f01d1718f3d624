"""A stack's weights, prepared for inference: a stored format, the same on every device.

The matrices come in the order of the flat weights. Each is transposed and packed as `storage` says,
and all are joined, so that a call has few arrays whatever the number of layers.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ext._src import checks
from jax_ext._src.dense import storage
from jax_ext._src.dense.pytrees import Label, Prepared, Version1, Version2, stored_pytree
from jax_ext._src.dense.quantization import Quantization
from jax_ext._src.fused.operation import Arrays
from jax_ext._src.recurrent.cells import Cell
from jax_ext._src.recurrent.layout import Layout

NAMES = *storage.NAMES, "biases"  # As a call's operands.


class PreparedStack(Prepared):
  """What a prepared stack has, in either version of the format."""

  biases: jax.Array | None
  layers: str  # What they were prepared for.

  def _purpose(self) -> str:
    return self.layers

  def __repr__(self) -> str:
    return f"{type(self).__name__}({self.layers}; {self.given_type} in {self._storage()})"


@stored_pytree("jax_ext.rnn")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PreparedLayers(Version1, PreparedStack):
  """A stack's weights as its ``prepare`` stores them. It is a pytree, and valid on any device.

  Examples:
    >>> layer = rnn.GRU(3, 5)
    >>> weights = layer.prepare(layer.init(jax.random.key(0)), jnp.int8)
    >>> layer.step(weights, jnp.ones((1, 3)))[0].shape, layer.unpack(weights)["weight_hh_l0"].shape
    ((1, 5), (15, 5))
  """

  _ARRAYS = "panels_v1", "scales", "biases"

  panels_v1: jax.Array  # A checkpoint keeps only the arrays' names, so this one has the version.
  scales: jax.Array | None
  biases: jax.Array | None
  layers: str
  given_type: str
  version: int = 1
  label: Label = Label()


@stored_pytree("jax_ext.rnn")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedLayers(Version2, PreparedStack):
  """Like :class:`PreparedLayers`, for 4 bits, groups and rounded activations.

  Examples:
    >>> layer = rnn.LSTM(3, 5)
    >>> weights = layer.prepare(layer.init(jax.random.key(0)), jnp.int8, activations=jnp.int8)
    >>> layer(weights, jnp.ones((1, 7, 3)))[0].shape
    (1, 7, 5)
  """

  _ARRAYS = "panels_v2", "scales", "zero_points", "biases"

  panels_v2: jax.Array
  scales: jax.Array
  zero_points: jax.Array | None
  biases: jax.Array | None
  layers: str
  given_type: str
  bits: int
  group_size: int | None
  activations: str | None
  version: int = 2
  label: Label = Label()


def _describe(cell: Cell, layout: Layout) -> str:
  """Stored weights hold this text, so it must not change."""
  return (
    f"{cell.name}, inputs {layout.input_size}, units {layout.hidden_size}, "
    f"layers {layout.num_layers}, directions {layout.directions}, "
    f"projection {layout.proj_size}, biases {int(layout.bias)}"
  )


class _Matrix(NamedTuple):
  inputs: int
  outputs: int
  panels: tuple[int, ...]  # The shapes that it would have alone.
  scales: tuple[int, ...]

  def shape(self, name: str) -> tuple[int, ...]:
    return self.panels if name == "panels" else self.scales

  def rows(self, name: str) -> int:
    """How many it takes of one of the joined arrays."""
    return math.prod(self.shape(name)[:-1])


def _matrices(layout: Layout, quantization: Quantization | None) -> list[_Matrix]:
  matrices = []
  for outputs, inputs in (shape for shape in layout.shapes.values() if len(shape) == 2):
    matrices.append(_Matrix(inputs, outputs, *storage.shapes(inputs, outputs, quantization)))
  return matrices


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pack(layout: Layout, asked: storage.Storage, flat: jax.Array) -> tuple[Arrays, jax.Array]:
  """The arrays by their `NAMES`, and whether the storage can hold every value."""
  named = layout.named(flat.astype(storage.exact_type(flat.dtype))).values()
  packed, fits = zip(*(storage.pack(x.T, asked) for x in named if x.ndim == 2), strict=True)
  arrays = {
    name: jnp.concatenate([jax.lax.collapse(each[name], 0, each[name].ndim - 1) for each in packed])
    for name in packed[0]
  }
  if layout.bias:
    arrays["biases"] = jnp.concatenate([x for x in named if x.ndim == 1])
  return arrays, jnp.stack(fits).all()


def prepare(
  cell: Cell, layout: Layout, flat: jax.Array, asked: storage.Storage
) -> PreparedLayers | QuantizedLayers:
  arrays, fits = _pack(layout, asked._replace(activations=None), flat)
  storage.check_fits("weights", fits, asked.dtype)
  rest = arrays.get("biases"), _describe(cell, layout), flat.dtype.name
  if asked.quantization is None:
    return PreparedLayers(arrays["panels"], arrays.get("scales"), *rest)
  settings = asked.quantization.bits, asked.quantization.group_size, asked.activations
  stored = arrays["panels"], arrays["scales"], arrays.get("zero_points")
  return QuantizedLayers(*stored, *rest, *settings)


def operands(cell: Cell, layout: Layout, weights: PreparedStack) -> Arrays:
  """The arrays by their `NAMES`, checked against the stack that they are to serve."""
  storage.check_version(weights)
  if weights.layers != (own := _describe(cell, layout)):
    raise ValueError(
      f"weights: expected ones prepared for ({own}), got ones for ({weights.layers})"
    )
  matrices = _matrices(layout, weights._quantization())
  panels, scales = (
    (sum(each.rows(name) for each in matrices), matrices[0].shape(name)[-1])
    for name in ("panels", "scales")
  )
  arrays = storage.operands(weights, panels, scales)
  if layout.bias:
    arrays["biases"] = checks.floating_array("weights", weights.biases)
    count = sum(shape[0] for shape in layout.shapes.values() if len(shape) == 1)
    checks.has_shape("weights", arrays["biases"], (count,), "the biases")
  return arrays


def flat(
  layout: Layout,
  arrays: Mapping[str, jax.Array],
  quantization: Quantization | None,
  dtype: DTypeLike,
) -> jax.Array:
  """The rounded weights, in `dtype` or, from integers, at least float32. Mapped axes may lead."""
  matrices, mapped = _matrices(layout, quantization), arrays["panels"].ndim - 2
  sizes = jnp.broadcast_shapes(*(arrays[name].shape[:mapped] for name in NAMES if name in arrays))
  split = {
    name: jax.lax.split(arrays[name], [each.rows(name) for each in matrices], mapped)
    for name in storage.NAMES
    if name in arrays
  }
  pieces = []
  for index, matrix in enumerate(matrices):
    own = {
      name: parts[index].reshape(*parts[index].shape[:mapped], *matrix.shape(name))
      for name, parts in split.items()
    }
    unpacked = storage.Matrix(own, quantization, matrix.inputs, matrix.outputs).unpack(dtype)
    pieces.append(jax.lax.collapse(unpacked.mT, mapped))
  if layout.bias:
    pieces.append(arrays["biases"].astype(pieces[0].dtype))
  return jnp.concatenate([jnp.broadcast_to(x, (*sizes, x.shape[-1])) for x in pieces], -1)
