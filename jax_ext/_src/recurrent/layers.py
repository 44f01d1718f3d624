"""The short form: frozen descriptions of a stack, which make its weights and run it."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.recurrent import cells, stack
from jax_ext._src.recurrent.layout import Layout


@dataclasses.dataclass(frozen=True)
class Layers(abc.ABC):
  input_size: int
  hidden_size: int
  num_layers: int = 1
  _: dataclasses.KW_ONLY
  bidirectional: bool = False
  dropout: float = 0.0
  bias: bool = True
  reverse: bool = False
  precision: Any = None
  implementation: str | None = None

  def __post_init__(self) -> None:
    layout_of(self)

  @abc.abstractmethod
  def _cell(self) -> cells.Cell: ...

  @property
  def num_params(self) -> int:
    """The length of the flat weights."""
    return layout_of(self).size

  def init(self, key: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """Flat weights, uniform within `1 / sqrt(hidden_size)` of 0."""
    return layout_of(self).init(key, dtype)

  def __call__(
    self,
    weights: jax.Array,
    x: ArrayLike,
    state: Any = None,
    lengths: ArrayLike | None = None,
    *,
    resets: ArrayLike | None = None,
    dropout_key: jax.Array | None = None,
  ) -> tuple[jax.Array, Any]:
    """Returns the output and the final state. The arguments are those of `rnn.lstm`."""
    paired = len(self._cell().states) == 2
    if paired and state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
      raise TypeError(f"state: expected a pair (h, c) or None, got {type(state).__name__}")
    states = (state or (None, None)) if paired else (state,)
    y, *finals = run(self, x, states, weights, lengths, resets, dropout_key, "lengths")
    return y, tuple(finals) if paired else finals[0]


def layout_of(layers: Layers) -> Layout:
  sizes = layers.input_size, layers.hidden_size, layers.num_layers, layers.bidirectional
  return Layout.checked(layers._cell().gates, *sizes, getattr(layers, "proj_size", 0), layers.bias)


def run(
  layers: Layers,
  x: Any,
  states: Any,
  weights: Any,
  lengths: Any,
  resets: Any,
  dropout_key: Any,
  lengths_name: str = "seq_lengths",
) -> Any:
  return stack.run(
    layers._cell(),
    layout_of(layers),
    x,
    states,
    weights,
    lengths,
    lengths_name=lengths_name,
    dropout=layers.dropout,
    dropout_key=dropout_key,
    resets=resets,
    reverse=layers.reverse,
    precision=layers.precision,
    implementation=layers.implementation,
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTM(Layers):
  """A stack of LSTM layers, whose state is the pair `(h, c)`. The fields are as in `rnn.lstm`.

  >>> layer = rnn.LSTM(3, 5, num_layers=2)
  >>> y, (h, c) = layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)))
  >>> y.shape, h.shape
  ((4, 7, 5), (2, 4, 5))
  """

  proj_size: int = 0

  def _cell(self) -> cells.Cell:
    return cells.PROJECTED_LSTM if self.proj_size else cells.LSTM


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRU(Layers):
  """A stack of GRU layers, whose state is `h`. The fields are as in `rnn.gru`.

  >>> layer = rnn.GRU(3, 5, bidirectional=True)
  >>> y, h = layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)), lengths=[7, 2, 0, 5])
  >>> y.shape, h.shape
  ((4, 7, 10), (2, 4, 5))
  """

  reset_after: bool = True

  def _cell(self) -> cells.Cell:
    return cells.GRU if checks.flag("reset_after", self.reset_after) else cells.GRU_RESET_BEFORE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elman(Layers):
  """A stack of Elman layers, whose state is `h`. The fields are as in `rnn.elman`.

  >>> layer = rnn.Elman(3, 5, nonlinearity="relu")
  >>> layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)))[0].shape
  (4, 7, 5)
  """

  nonlinearity: str = "tanh"

  def _cell(self) -> cells.Cell:
    return cells.ELMAN[checks.choice("nonlinearity", self.nonlinearity, tuple(cells.ELMAN))]
