"""Between a stack's flat weights and its separate arrays, on the host, where no type is rounded."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext._src.recurrent import layers
from jax_ext._src.recurrent.layers import Layers

Loaded = tuple[Any, np.ndarray]  # An `LSTM`, `GRU` or `Elman`, and its flat weights.
Direction = dict[str, np.ndarray]  # By kind, as `Layout.entries` names them.
# Gives the array of a kind, a layer and a direction, in that shape.
Reader = Callable[[str, int, int, tuple[int, ...]], np.ndarray]

_BY_GATES: dict[int, type[Layers]] = {4: layers.LSTM, 3: layers.GRU, 1: layers.Elman}


def layers_type(key: str, rows: int, units: int) -> Any:
  """The class whose recurrent matrix, at `key`, has these sizes."""
  if units == 0 or rows % units or rows // units not in _BY_GATES:
    raise ValueError(f"{key!r}: expected 1, 3 or 4 gates of {units} units, got {rows} in all")
  return _BY_GATES[rows // units]


def gather(layer: Layers, read: Reader) -> Loaded:
  layout = layers.layout_of(layer)
  arrays = [
    read(kind, *divmod(index, layout.directions), shape) for kind, index, shape in layout.entries()
  ]
  types = {array.dtype for array in arrays}
  widest = np.float64 if np.dtype(np.float64) in types else np.float32
  dtype = types.pop() if len(types) == 1 else widest
  return layer, np.concatenate([array.astype(dtype).ravel() for array in arrays])


def scatter(
  layer: Layers, weights: Any, format_name: str, **needs: Any
) -> Iterator[list[Direction]]:
  """Each layer's directions. `needs` holds the only value of a field that the format can store."""
  if not isinstance(layer, Layers):
    raise TypeError(f"layer: expected an rnn.LSTM, GRU or Elman, got {type(layer).__name__}")
  for field, value in (needs | ({"reverse": False} if layer.bidirectional else {})).items():
    if (actual := getattr(layer, field, value)) != value:
      raise ValueError(f"layer: expected {field}={value}, as {format_name} has it, got {actual}")
  layout, flat = layers.layout_of(layer), np.asarray(weights)
  if flat.shape != (layout.size,) or not jnp.issubdtype(flat.dtype, jnp.floating):
    raise ValueError(
      f"weights: expected floats of shape {(layout.size,)}, got {flat.dtype} of shape {flat.shape}"
    )
  parameters = layout.by_kind(np.split(flat.copy(), np.cumsum(layout.sizes)[:-1]))
  for first in range(0, layout.num_layers * layout.directions, layout.directions):
    yield [
      {kind: arrays[index] for kind, arrays in parameters.items() if arrays}
      for index in range(first, first + layout.directions)
    ]
