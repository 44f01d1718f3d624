"""Keras's own attention, LSTM and GRU layers on our kernels, where the results are the same."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import keras

from jax_ext._src.adapters.cell import check_gain
from jax_ext._src.adapters.hooks import Route
from jax_ext._src.attention.api import dot_product_attention

# A subclass with its own may compute other weights, or read them.
_ATTENTION_METHODS = "call", "_compute_attention", "_masked_softmax"


@functools.cache
def _softmax_zeroes_empty_rows() -> bool:
  """As ours does. Older versions of Keras spread the weight over the hidden keys."""
  with jax.ensure_compile_time_eval():
    softmax = keras.layers.Softmax(name="softmax", dtype="float32")
    return not softmax.call(jnp.zeros(2), jnp.zeros(2, bool)).any()


def _attend(
  kind: type,
  layer: Any,
  query: Any,
  key: Any,
  value: Any,
  attention_mask: Any = None,
  training: Any = None,
  return_attention_scores: bool = False,
  use_causal_mask: bool = False,
) -> Any:
  if return_attention_scores or getattr(layer, "_return_attention_scores", False):
    raise ValueError("the scores are returned")
  if not layer.dropout and query.ndim == 4:
    return NotImplemented  # Keras calls JAX's function, unless the device has a kernel of its own.
  if layer.dropout and training:
    raise ValueError("dropout is on, and ours would drop other weights")
  parts = type(layer._softmax), type(layer._dropout_layer)
  if parts != (keras.layers.Softmax, keras.layers.Dropout) or any(
    getattr(type(layer), name) is not getattr(kind, name) for name in _ATTENTION_METHODS
  ):
    raise TypeError(f"{type(layer).__name__} changes how the weights are computed or used")
  axes = getattr(layer, "attention_axes", (1,))
  if not axes or max(axes) >= query.ndim - 2 or (use_causal_mask and query.ndim != 4):
    raise ValueError(f"attention_axes is {axes} for a query of {query.ndim} axes")

  # The axes that attend are moved to just before the heads, and merged.
  start = query.ndim - 2 - len(axes)
  places = tuple(range(start, query.ndim - 2))
  moved = [jnp.moveaxis(x, axes, places) for x in (query, key, value)]
  mask = attention_mask
  if mask is not None:
    if not _softmax_zeroes_empty_rows():
      raise ValueError(f"Keras {keras.__version__} does not give zeros where no key is seen")
    mask = _merged_mask(jnp.asarray(mask), start + 1, *(x.shape[start:-2] for x in moved[:2]))
  query, key, value = (jax.lax.collapse(x, start, -2) for x in moved)
  output = dot_product_attention(query, key, value, mask=mask, is_causal=use_causal_mask)
  output = output.reshape(*moved[0].shape[:-1], value.shape[-1])
  return jnp.moveaxis(output, places, axes), None


def _merged_mask(
  mask: jax.Array, leading: int, queries: tuple[int, ...], keys: tuple[int, ...]
) -> jax.Array:
  """Keras adds the missing axes just before those of the queries."""
  pairs = len(queries) + len(keys)
  while mask.ndim < leading + pairs:
    mask = jnp.expand_dims(mask, -pairs - 1)
  mask = mask if mask.dtype == bool else mask > 0.5
  if pairs == 2:
    return mask
  mask = jnp.broadcast_to(mask, mask.shape[:leading] + queries + keys)
  return jax.lax.collapse(jax.lax.collapse(mask, -len(keys)), leading, -1)


def _recur(kind: type, layer: Any, sequences: Any, *arguments: Any, **options: Any) -> Any:
  # Not at the top, because importing that module may be what imports Keras, and so this file.
  from jax_ext._src.adapters.keras import check_activations, inner_loop

  if kind is keras.layers.RNN and isinstance(layer, (keras.layers.LSTM, keras.layers.GRU)):
    return NotImplemented  # Its own route has passed it over.
  cell = layer.cell
  if type(cell) not in (keras.layers.LSTMCell, keras.layers.GRUCell):
    raise TypeError(f"cell: expected an LSTMCell or a GRUCell, got {type(cell).__name__}")
  if cell.compute_dtype != layer.compute_dtype or cell.activity_regularizer is not None:
    raise ValueError("the cell has a type or an activity regularizer of its own")
  if getattr(layer, "use_cudnn", None) is True:
    raise ValueError("use_cudnn=True asks for Keras's call to cuDNN")
  check_activations(cell)
  check_gain(sequences, cell.units)
  return inner_loop(layer, sequences, *arguments, **options)


def routes() -> list[Route]:
  if keras.backend.backend() != "jax":
    return []
  return [
    Route(f"keras.layers.{name}", functools.partial(ours, kind), kind, method)
    for ours, method, names in (
      (_attend, "_compute_attention", ("MultiHeadAttention", "GroupQueryAttention")),
      (_recur, "inner_loop", ("LSTM", "GRU", "RNN")),
    )
    for name in names
    for kind in [getattr(keras.layers, name)]
  ]
