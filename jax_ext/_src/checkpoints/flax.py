"""Flax's cells: dense layers, one for each gate and side or one for each side, and fewer biases."""

from collections.abc import Container, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax_ext._src import checks
from jax_ext._src.checkpoints import flat
from jax_ext._src.checkpoints.fields import Fields
from jax_ext._src.checkpoints.source import (
  SIDES,
  STACKED,
  Checkpoint,
  Contents,
  Prefix,
  Source,
  directions_of,
  flattened,
  opened,
)
from jax_ext._src.recurrent import layers
from jax_ext._src.recurrent.layers import Layers

Style = Literal["linen", "nnx", "nnx_optimized"]
Tree = dict[str, "Tree | flat.HostArray"]

_GATES = {layers.LSTM: "ifgo", layers.GRU: "rzn", layers.Elman: [""]}
_KEY = (
  r"(?P<stem>(?P<network>(.*?[./])??)((?P<side>forward_|backward_)rnn[./]cell[./])?)"
  r"(?P<name>dense_[ih]|[ih][ifgorzn]?|if_)[./](kernel|bias)"
)


def _dense_names(gates: Sequence[str], side: str, style: Style) -> list[str]:
  """Those that multiply the inputs, on side "i", or the state, on side "h", in our order."""
  if style != "linen" and (style == "nnx_optimized" or len(gates) != 4):
    return [f"dense_{side}"]
  return [side + gate + "_" * (style == "nnx" and side + gate == "if") for gate in gates]


def _dense_layers(cell: Container[str], side: str) -> list[str]:
  """The names on one side of a cell that has the dense layers `cell`."""
  if "dense_i" in cell or "dense_h" in cell:
    return [f"dense_{side}"]
  gates = next((g for g in _GATES.values() if any(f"h{each}" in cell for each in g)), "ifgo")
  return _dense_names(gates, side, "nnx" if "if_" in cell else "linen")


def _has_bias(gates: int, name: str) -> bool:
  return name.removeprefix("dense_")[0] == ("h" if gates == 4 else "i") or name == "hn"


def _unboxed(value: Any) -> Any:
  """The array in an NNX variable, or in Linen's box for partitioning."""
  return (
    jax.tree.leaves(value)[0]
    if hasattr(value, "unbox") or hasattr(value, "get_metadata")
    else value
  )


def from_flax(
  source: Source, prefix: Prefix = None, *, ignore: str | Sequence[str] = (), **options: Any
) -> flat.Loaded:
  """Reads the parameters of Flax's LSTM, optimized LSTM, GRU or simple cell, in Linen or NNX.

  Parameters show neither activations nor ``residual``, so Flax's defaults are assumed. An LSTM's
  state here is ``(h, c)``, where Flax's carry is ``(c, h)``.

  Args:
    source: Linen's variables or ``nnx.state(module)``, of a cell, a ``Bidirectional`` or any model
      that holds one; or a file of them, as in :func:`from_torch`.
    prefix: picks a cell, as in :func:`from_torch`. A list stacks several.
    ignore: as in :func:`from_torch`.
    **options: as in :func:`from_torch`.

  Returns:
    The layer and its flat weights, as from :func:`from_torch`.

  Examples:
    >>> inputs = {"kernel": jnp.ones((2, 9)), "bias": jnp.ones(9)}
    >>> layer, weights = rnn.from_flax({"dense_i": inputs, "dense_h": {"kernel": jnp.ones((3, 9))}})
    >>> layer == rnn.GRU(2, 3), weights.shape
    (True, (63,))
  """
  stored = flattened(opened(source, "from_flax"))
  values = {key.removesuffix(".value"): _unboxed(x) for key, x in stored.items()}  # As in Orbax.
  checkpoint = Checkpoint(Contents(values), ignore)
  networks = checkpoint.networks(_KEY, "dense_h|h[ifgorzn]?", prefix)
  stems = directions_of(networks)

  def denses(side: str, layer: int = 0, direction: int = 0) -> list[tuple[str, str]]:
    """Each one's name, and the start of its keys."""
    first, stem = networks[layer][0], stems[layer][direction]
    names = _dense_layers({key["name"] for key in networks[layer]}, side)
    return [(name, stem + name + first.string[first.end("name")]) for name in names]

  sized_by = [denses(side)[0][1] + "kernel" for side in "ih"]
  units, columns = checkpoint.shape(sized_by[1], 2)
  rows = columns * len(denses("h"))
  layer = Fields(options).layer(
    sized_by[1],
    rows,
    input_size=checkpoint.shape(sized_by[0], 2)[0],
    hidden_size=units,
    num_layers=len(stems),
    bidirectional=len(stems[0]) == 2,
    bias=True,
    **({"reset_after": True} if rows == 3 * units else {}),
  )

  def read(kind: str, number: int, direction: int, shape: tuple[int, ...]) -> np.ndarray:
    parts, named = [], denses(kind[2], number, direction)
    own = (rows // len(named), *shape[1:])[::-1]
    for name, start in named:
      key = start + ("kernel" if kind.startswith("W") else "bias")
      if kind.startswith("W") or key in checkpoint or _has_bias(rows // units, name):
        parts.append(checkpoint.take(key, own, *sized_by).T)
      else:
        parts.append(np.zeros(own, checkpoint.array(start + "kernel").dtype))
    return np.concatenate(parts)

  loaded = flat.gather(layer, read)
  for stem in (stem for each in stems for stem in each):
    checkpoint.refuse_unused(stem, "", but=r"^rngs[./]")
  return loaded


def _cell(arrays: flat.Direction, gates: Sequence[str], style: Style) -> Tree:
  rows, units = arrays["W_hh"].shape
  zeros = np.zeros(rows, arrays["W_hh"].dtype)
  b_ih, b_hh = arrays.get("b_ih", zeros), arrays.get("b_hh", zeros)
  # A GRU's last recurrent bias is inside the reset gate's product, so it cannot join the other.
  apart = np.arange(rows) >= (2 * units if len(gates) == 3 else rows)
  if style != "linen" and b_hh[apart].any():
    raise ValueError(
      "weights: expected zeros in the last third of b_hh, for which nnx.GRUCell has no bias, got "
      "others. Linen's GRUCell has one"
    )
  biases = {
    "i": flat.total(b_ih, np.where(apart, zeros, b_hh)),
    "h": flat.total(b_hh, b_ih) if len(gates) == 4 else b_hh,
  }
  cell: Tree = {}
  for side in "ih":
    names = _dense_names(gates, side, style)
    kernels, parts = (np.split(x, len(names)) for x in (arrays[f"W_{side}h"], biases[side]))
    for name, kernel, bias in zip(names, kernels, parts, strict=True):
      dense: Tree = {"kernel": np.ascontiguousarray(kernel.T)}
      cell[name] = dense | ({"bias": bias} if _has_bias(len(gates), name) else {})
  return cell


def to_flax(layer: Layers, weights: Any, style: Style = "linen") -> Tree:
  """Lays out weights for Flax's cells. Where a cell has one bias, that is the sum of our two.

  Args:
    layer, weights: as in :func:`to_torch`.
    style: ``"linen"`` for any of Linen's cells, ``"nnx_optimized"`` for ``nnx.OptimizedLSTMCell``,
      or ``"nnx"`` for NNX's others.

  Returns:
    A cell's ``"params"``, or what ``nnx.update`` takes, as NumPy arrays. A bidirectional layer
    gives those of a ``Bidirectional``, and a stack has each layer's under ``layer_0`` and so on.

  Examples:
    >>> jax.tree.map(jnp.shape, rnn.to_flax(rnn.LSTM(2, 3), jnp.ones(84), "nnx_optimized"))
    {'dense_h': {'bias': (12,), 'kernel': (3, 12)}, 'dense_i': {'kernel': (2, 12)}}
  """
  checks.choice("style", style, ("linen", "nnx", "nnx_optimized"))
  stack: dict[str, Tree] = {}
  needs = {"proj_size": 0, "reset_after": True}
  for number, directions in enumerate(flat.scatter(layer, weights, "Flax", **needs)):
    cells = [_cell(arrays, _GATES[type(layer)], style) for arrays in directions]
    pair: Tree = {f"{side}rnn": {"cell": x} for side, x in zip(SIDES, cells, strict=False)}
    stack[STACKED.format(number).rstrip("/")] = pair if layer.bidirectional else cells[0]
  return dict(stack) if layer.num_layers > 1 else stack.popitem()[1]
