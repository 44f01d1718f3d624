"""Keras's weights: transposed matrices, a GRU's first two gates exchanged, and mostly one bias."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ext._src.checkpoints import flat
from jax_ext._src.checkpoints.source import STACKED, Checkpoint, Network, Prefix, Source
from jax_ext._src.recurrent import layers
from jax_ext._src.recurrent.layers import Layers
from jax_ext._src.recurrent.layout import reordered

# From Keras's order to ours, and back.
GATES = {layers.LSTM: (0, 1, 2, 3), layers.GRU: (1, 0, 2), layers.Elman: (0,)}
_NAMES = {"W_ih": "kernel", "W_hh": "recurrent_kernel", "b_ih": "bias", "b_hh": "bias"}
_SIDES = "forward_", "backward_"
_KEY = (
  r"(?P<stem>(?P<network>(.*?[./])??)((?P<side>forward_|backward_)[^./]*[./])?"
  r"((\w+_)?cell(_\d+)?[./])?)(?P<name>kernel|recurrent_kernel|bias)(?P<end>:0)?"
)


def _named(arrays: Sequence[Any]) -> dict[str, Any]:
  """What one layer's `get_weights()` gives, under the names that it leaves out."""
  if len(arrays) not in (2, 3, 4, 6):
    raise ValueError(f"source: expected one layer's 2, 3, 4 or 6 arrays, got {len(arrays)}")
  stems = [f"{side}layer/" for side in _SIDES] if len(arrays) > 3 else [""]
  names = list(_NAMES.values())[: len(arrays) // len(stems)]
  return dict(zip((stem + name for stem in stems for name in names), arrays, strict=True))


def _stems(network: Network) -> list[str]:
  """The start of each direction's keys."""
  stems = {key["side"]: key["stem"] for key in network}
  if len(stems) < len({key["stem"] for key in network}) or (None in stems and len(stems) > 1):
    keys = sorted(key.string for key in network)
    raise ValueError(f"source: expected one layer or a bidirectional pair, got {keys}")
  if None in stems:
    return [stems[None]]
  other = network[0]
  renamed = other["stem"][: other.start("side")], other["stem"][other.end("side") :]
  return [stems.get(side, side.join(renamed)) for side in _SIDES]


def from_keras(
  source: Source | Sequence[Any], prefix: Prefix = None, **options: Any
) -> flat.Loaded:
  """Reads the weights of Keras's `LSTM`, `GRU` or `SimpleRNN`, alone or in a `Bidirectional`.

  `source` is as in `from_torch`, with keys that end in `kernel`, `recurrent_kernel` and `bias`,
  such as `{w.path: w for w in model.weights}`, or the list from one layer's `get_weights()`. To
  stack layers, list them in `prefix`. A GRU's `reset_after` is read from its bias, if it has one.

  >>> layer, weights = rnn.from_keras([jnp.ones((2, 9)), jnp.ones((3, 9)), jnp.ones(9)])
  >>> layer == rnn.GRU(2, 3, reset_after=False), weights.shape
  (True, (63,))
  """
  checkpoint = Checkpoint(_named(source) if isinstance(source, (list, tuple)) else source)  # type: ignore[arg-type]
  networks = checkpoint.networks(_KEY, "recurrent_kernel", prefix)
  stems = [_stems(network) for network in networks]
  if len({len(each) for each in stems}) > 1:
    keys = [network[0].string for network in networks]
    raise ValueError(f"prefix: expected layers that are all bidirectional or none, got {keys}")

  def key(kind: str, layer: int = 0, direction: int = 0) -> str:
    return stems[layer][direction] + _NAMES[kind] + (networks[layer][0]["end"] or "")

  units, rows = checkpoint.shape(key("W_hh"), 2)
  layers_type = flat.layers_type(key("W_hh"), rows, units)
  bias = any(key("b_ih", *at) in checkpoint for at in np.ndindex(len(stems), len(stems[0])))
  if layers_type is layers.GRU and bias:
    options.setdefault("reset_after", checkpoint.rank(key("b_ih")) == 2)
  inputs = checkpoint.shape(key("W_ih"), 2)[0]
  layer = layers_type(
    inputs, units, len(stems), bidirectional=len(stems[0]) == 2, bias=bias, **options
  )

  def read(kind: str, number: int, direction: int, shape: tuple[int, ...]) -> np.ndarray:
    paired = kind.startswith("b") and _has_two_biases(layer)
    array = checkpoint.take(
      key(kind, number, direction), (2, *shape) if paired else shape[::-1], key("W_ih"), key("W_hh")
    )
    if paired:
      array = array[int(kind == "b_hh")]
    elif kind == "b_hh":
      return np.zeros_like(array)
    return reordered(array.T, GATES[layers_type])

  return flat.gather(layer, read)


def _has_two_biases(layer: Layers) -> bool:
  return getattr(layer, "reset_after", False)


def to_keras(layer: Layers, weights: Any, prefix: str = "") -> dict[str, np.ndarray]:
  """Keras's arrays for a layer's flat weights, in the order that `set_weights` takes them.

  Where Keras has one bias, that is the sum of our two.

  >>> {key: x.shape for key, x in rnn.to_keras(rnn.LSTM(2, 3), jnp.ones(84)).items()}
  {'kernel': (2, 12), 'recurrent_kernel': (3, 12), 'bias': (12,)}
  """
  stored = {}
  for number, directions in enumerate(flat.scatter(layer, weights, "Keras", proj_size=0)):
    for side, arrays in zip(_SIDES, directions, strict=False):
      stem = prefix + STACKED.format(number) * (layer.num_layers > 1)
      stem += f"{side}layer/" * layer.bidirectional
      ordered = {kind: reordered(x, GATES[type(layer)]) for kind, x in arrays.items()}
      for kind in ("W_ih", "W_hh"):
        stored[stem + _NAMES[kind]] = np.ascontiguousarray(ordered[kind].T)
      if layer.bias:
        first, second = ordered["b_ih"], ordered["b_hh"]
        total = np.where(second == 0, first, first + second)  # Adding 0 would lose the sign of -0.
        stored[stem + "bias"] = np.stack([first, second]) if _has_two_biases(layer) else total
  return stored
