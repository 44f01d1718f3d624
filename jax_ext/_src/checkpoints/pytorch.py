"""PyTorch's state dicts. Their matrices and gates are laid out as ours are."""

from typing import Any

import numpy as np

from jax_ext._src.checkpoints import flat
from jax_ext._src.checkpoints.source import Checkpoint, Prefix, Source
from jax_ext._src.recurrent.layers import Layers

_NAMES = {
  "W_ih": "weight_ih",
  "W_hh": "weight_hh",
  "b_ih": "bias_ih",
  "b_hh": "bias_hh",
  "W_hr": "weight_hr",
}
_KEY = (
  rf"(?P<network>.*)(?P<name>{'|'.join(_NAMES.values())})(_l(?P<layer>\d+)(?P<back>_reverse)?)?"
)


def _suffix(layer: int, direction: int) -> str:
  return f"_l{layer}" + "_reverse" * direction


def from_torch(source: Source, prefix: Prefix = None, **options: Any) -> flat.Loaded:
  """Reads the weights of PyTorch's `LSTM`, `GRU` or `RNN`, or of one of its cells.

  The cell, the sizes, the layers, the directions, a projection and missing biases are inferred.

  Args:
    source: a mapping of arrays or tensors, which may be nested and hold other keys too, or the path
      of a `.npz` or `.safetensors` file.
    prefix: picks one network where there are several, by any run of whole parts of its keys, such
      as `"encoder"`. A list of them stacks those networks, the first nearest the input.
    **options: fields of the layer that weights do not show, such as `nonlinearity="relu"`.

  Returns:
    An `LSTM`, `GRU` or `Elman`, and its flat weights as a NumPy array of the stored type.

  Example:
    >>> state = {"rnn.weight_ih": jnp.ones((12, 2)), "rnn.weight_hh": jnp.ones((12, 3))}
    >>> layer, weights = rnn.from_torch(state)
    >>> layer == rnn.LSTM(2, 3, bias=False), weights.shape
    (True, (60,))
  """
  checkpoint = Checkpoint(source)
  networks = checkpoint.networks(_KEY, "(weight|bias)_(ih|hh)", prefix)
  stored: list[tuple[str, int | None]] = []  # Each layer's prefix and number. A cell has no number.
  for network in networks:
    last = max(int(key["layer"] or -1) for key in network)
    if last >= 0 and (cells := [key.string for key in network if key["layer"] is None]):
      raise ValueError(f"source: expected a cell or numbered layers, got {cells[0]!r} beside those")
    # With more layers than keys, one is missing, and the first gap is found all the same.
    numbers = range(min(last, len(network)) + 1) or [None]
    stored += [(network[0]["network"], number) for number in numbers]

  def key(kind: str, layer: int = 0, direction: int = 0) -> str:
    start, number = stored[layer]
    return (
      start
      + _NAMES[kind]
      + ("_reverse" * direction if number is None else _suffix(number, direction))
    )

  keys = [each for network in networks for each in network]
  names = {each["name"] for each in keys}
  rows, units = checkpoint.shape(key("W_hh"), 2)
  if _NAMES["W_hr"] in names:
    options["proj_size"], units = checkpoint.shape(key("W_hr"), 2)
    checkpoint.take(key("W_hh"), (4 * units, options["proj_size"]), key("W_hr"))
  layer = flat.layers_type(key("W_hh"), rows, units)(
    checkpoint.shape(key("W_ih"), 2)[1],
    units,
    len(stored),
    bidirectional=any(each["back"] for each in keys),
    bias=any(name.startswith("bias") for name in names),
    **options,
  )
  return flat.gather(
    layer, lambda kind, *at: checkpoint.take(key(kind, *at[:2]), at[2], key("W_ih"), key("W_hh"))
  )


def to_torch(layer: Layers, weights: Any, prefix: str = "") -> dict[str, np.ndarray]:
  """The state dict of PyTorch's `LSTM`, `GRU` or `RNN` for a layer's flat weights, in NumPy arrays.

  >>> layer = rnn.GRU(2, 3, bias=False)
  >>> {key: x.shape for key, x in rnn.to_torch(layer, jnp.ones(45), "rnn.").items()}
  {'rnn.weight_ih_l0': (9, 2), 'rnn.weight_hh_l0': (9, 3)}
  """
  return {
    prefix + name + _suffix(number, direction): arrays[kind]
    for number, directions in enumerate(flat.scatter(layer, weights, "PyTorch", reset_after=True))
    for direction, arrays in enumerate(directions)
    for kind, name in _NAMES.items()
    if kind in arrays
  }
