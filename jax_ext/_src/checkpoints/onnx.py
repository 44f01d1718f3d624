"""The inputs W, R and B of ONNX's recurrent operators: directions stacked, and gates reordered."""

from typing import Any

import numpy as np

from jax_ext._src.checkpoints import flat
from jax_ext._src.checkpoints.source import STACKED, Checkpoint, Prefix, Source
from jax_ext._src.recurrent import layers
from jax_ext._src.recurrent.layers import Layers
from jax_ext._src.recurrent.layout import reordered

# Which of our gates ONNX has in each place: i, o, f, g and z, r, n.
_GATES = {layers.LSTM: (0, 3, 1, 2), layers.GRU: (1, 0, 2), layers.Elman: (0,)}
_NAMES = {"W_ih": "W", "W_hh": "R", "b_ih": "B", "b_hh": "B"}
_KEY = r"(?P<network>(.*[./_])?)(?P<name>[WRB])"


def from_onnx(
  source: Source, prefix: Prefix = None, *, linear_before_reset: int | None = None, **options: Any
) -> flat.Loaded:
  """Reads the inputs of an ONNX `LSTM`, `GRU` or `RNN` node.

  `source` is as in `from_torch`, with keys that end in `W`, `R` and `B`. To stack nodes, list them
  in `prefix`. A GRU needs its node's `linear_before_reset`, which its weights do not show: that is
  0 if the node leaves it out, and 1 in PyTorch's exports. Peepholes are refused.

  >>> layer, weights = rnn.from_onnx({"W": jnp.ones((2, 12, 5)), "R": jnp.ones((2, 12, 3))})
  >>> layer == rnn.LSTM(5, 3, bidirectional=True, bias=False), weights.shape
  (True, (192,))
  """
  checkpoint = Checkpoint(source)
  stems = [network[0]["network"] for network in checkpoint.networks(_KEY, "R", prefix)]
  first = stems[0] + "R"
  directions, rows, units = checkpoint.shape(first, 3)
  if directions not in (1, 2):
    raise ValueError(f"{first!r}: expected 1 or 2 directions on the first axis, got {directions}")
  for key in (stem + "P" for stem in stems):
    if key in checkpoint and checkpoint.take(key, (directions, 3 * units), first).any():
      raise ValueError(f"{key!r}: expected zeros, because rnn.LSTM has no peepholes, got others")
  layers_type = flat.layers_type(first, rows, units)
  if layers_type is layers.GRU:
    if linear_before_reset not in (0, 1):
      raise ValueError(
        f"linear_before_reset: expected the GRU node's 0 or 1, got {linear_before_reset}"
      )
    options["reset_after"] = bool(linear_before_reset)
  inputs = checkpoint.shape(stems[0] + "W", 3)[2]
  bias = any(stem + "B" in checkpoint for stem in stems)
  layer = layers_type(
    inputs, units, len(stems), bidirectional=directions == 2, bias=bias, **options
  )

  def read(kind: str, number: int, direction: int, shape: tuple[int, ...]) -> np.ndarray:
    is_bias = kind.startswith("b")
    stored = (directions, 2 * rows) if is_bias else (directions, *shape)
    array = checkpoint.take(stems[number] + _NAMES[kind], stored, first, stems[0] + "W")[direction]
    array = np.split(array, 2)[kind == "b_hh"] if is_bias else array
    return reordered(array, np.argsort(_GATES[layers_type]).tolist())

  return flat.gather(layer, read)


def to_onnx(layer: Layers, weights: Any, prefix: str = "") -> dict[str, np.ndarray]:
  """ONNX's W, R and B for a layer's flat weights. A stack needs a node for each of its layers.

  >>> {key: x.shape for key, x in rnn.to_onnx(rnn.LSTM(2, 3), jnp.ones(84)).items()}
  {'W': (1, 12, 2), 'R': (1, 12, 3), 'B': (1, 24)}
  """
  stored: dict[str, np.ndarray] = {}
  for number, directions in enumerate(flat.scatter(layer, weights, "ONNX", proj_size=0)):
    stem = prefix + STACKED.format(number) * (layer.num_layers > 1)
    stacked = {
      kind: np.stack([reordered(each[kind], _GATES[type(layer)]) for each in directions])
      for kind in directions[0]
    }
    stored |= {stem + "W": stacked["W_ih"], stem + "R": stacked["W_hh"]}
    if layer.bias:
      stored[stem + "B"] = np.concatenate([stacked["b_ih"], stacked["b_hh"]], 1)
  return stored
