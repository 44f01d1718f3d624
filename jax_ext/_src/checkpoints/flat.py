"""Between a stack's flat weights and its separate arrays, on the host, where no type is rounded."""

from collections.abc import Callable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from jax_ext._src.recurrent import layers
from jax_ext._src.recurrent.layers import Layers, PreparedStack
from jax_ext._src.recurrent.stack_weights import Weights

# It may hold bfloat16 too, for which NumPy's annotations have no name.
HostArray = np.ndarray[tuple[int, ...], np.dtype[np.float16 | np.float32 | np.float64]]
Layer = layers.LSTM | layers.GRU | layers.Elman
Loaded = tuple[Layer, HostArray]
Direction = dict[str, np.ndarray]  # By kind, as `Layout.entries` names them.
# Gives the array of a kind, a layer and a direction, in that shape.
Reader = Callable[[str, int, int, tuple[int, ...]], np.ndarray]


def join(layer: Layer, read: Reader) -> Loaded:
  """The layer, and the flat weights that its parameters make."""
  layout = layers.layout_of(layer)
  arrays = [
    read(kind, *divmod(index, layout.directions), shape) for kind, index, shape in layout.entries()
  ]
  return layer, _concatenated(arrays)


def _concatenated(arrays: list[np.ndarray]) -> HostArray:
  types = {array.dtype for array in arrays}
  widest = np.float64 if np.dtype(np.float64) in types else np.float32
  dtype = types.pop() if len(types) == 1 else widest
  return np.concatenate([array.astype(dtype).ravel() for array in arrays])


def split_by_layer(
  layer: Layers, weights: Weights, format_name: str, **needs: object
) -> Iterator[list[Direction]]:
  """Each layer's directions. `needs` holds the only value of a field that the format can store."""
  if not isinstance(layer, Layers):
    raise TypeError(f"layer: expected an rnn.LSTM, GRU or Elman, got {type(layer).__name__}")
  if layer.bidirectional:
    needs["reverse"] = False
  for field, value in needs.items():
    if (actual := getattr(layer, field, value)) != value:
      raise ValueError(f"layer: expected {field}={value}, as {format_name} has it, got {actual}")
  layout = layers.layout_of(layer)
  if isinstance(weights, PreparedStack):
    weights = layer.pack(weights)
  if isinstance(weights, Mapping):  # Only checked by JAX, which may round float64.
    flat = _concatenated([np.asarray(weights[name]) for name in layout.named(weights)])
  else:
    flat = np.asarray(weights)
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


def summed_biases(first: np.ndarray, second: np.ndarray) -> np.ndarray:
  """Two biases as one. Adding 0 would lose the sign of -0."""
  return np.where(second == 0, first, first + second)
