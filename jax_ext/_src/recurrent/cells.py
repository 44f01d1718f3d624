"""The recurrent cells: each one's step in plain JAX, and the traits that back ends go by."""

import dataclasses
import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.lax import logistic as sigmoid
from jax.lax import tanh

from jax_ext._src.dense import rounding
from jax_ext._src.nn.activations.algebraic import relu

State = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Dense:
  """`x @ w.T + b`, where `w` is whole or has a block for each gate.

  XLA drops the join of the blocks' products, because the cells split it again at once.
  """

  blocks: Sequence[jax.Array]
  bias: jax.Array | None
  transposed: bool  # Whether the blocks are `(inputs, outputs)`.
  precision: jax.lax.PrecisionLike
  run_length: int | None = None  # That of `rounding.rounded`, if `x` is rounded.

  def __call__(self, x: jax.Array) -> jax.Array:
    if self.run_length:
      x = rounding.rounded(x, self.run_length)
    formula = "...i,io->...o" if self.transposed else "...i,oi->...o"
    terms = [jnp.einsum(formula, x, block, precision=self.precision) for block in self.blocks]
    if self.bias is not None:
      pairs = zip(terms, jnp.split(self.bias, len(terms)), strict=True)
      terms = [term + jax.lax.broadcast_to_rank(share, x.ndim) for term, share in pairs]
    return jnp.concatenate(terms, -1)

  def joined(self, start: int = 0, stop: int | None = None) -> "Dense":
    """With the blocks joined into one, and only the outputs from `start` to `stop`."""
    axis = int(self.transposed)
    block = jax.lax.slice_in_dim(jnp.concatenate(self.blocks, axis), start, stop, axis=axis)
    bias = None if self.bias is None else self.bias[start:stop]
    return dataclasses.replace(self, blocks=[block], bias=bias)


@dataclasses.dataclass(frozen=True)
class RecurrentWeights:
  """One direction of one layer's recurrent parameters."""

  hidden: Dense  # It has a bias only if a gate scales that. Otherwise it is in the input's term.
  projection: Dense | None


# Each step takes the input's term, W_ih x plus biases, and gives the next state, the output first.


def _lstm(weights: RecurrentWeights, state: State, inputs: jax.Array) -> State:
  h, c = state
  i, f, g, o = map(jnp.add, jnp.split(inputs, 4, -1), jnp.split(weights.hidden(h), 4, -1))
  c = sigmoid(f) * c + sigmoid(i) * tanh(g)
  h = sigmoid(o) * tanh(c)
  if weights.projection:
    h = weights.projection(h)
  return h, c


def _gru(weights: RecurrentWeights, state: State, inputs: jax.Array) -> State:
  (h,) = state
  x_r, x_z, x_n = jnp.split(inputs, 3, -1)
  h_r, h_z, h_n = jnp.split(weights.hidden(h), 3, -1)
  z = sigmoid(x_z + h_z)
  return ((1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * h,)


def _gru_reset_before(weights: RecurrentWeights, state: State, inputs: jax.Array) -> State:
  (h,) = state
  split = 2 * h.shape[-1]
  r, z = jnp.split(sigmoid(inputs[:, :split] + weights.hidden.joined(0, split)(h)), 2, -1)
  return ((1 - z) * tanh(inputs[:, split:] + weights.hidden.joined(split)(r * h)) + z * h,)


def _elman_tanh(weights: RecurrentWeights, state: State, inputs: jax.Array) -> State:
  return (tanh(inputs + weights.hidden(state[0])),)


def _elman_relu(weights: RecurrentWeights, state: State, inputs: jax.Array) -> State:
  return (relu(inputs + weights.hidden(state[0])),)


class SecondStage(enum.Enum):
  """A second matrix product within a step, which must wait for the result of the first."""

  NONE = enum.auto()
  LAST_GATE = enum.auto()  # With the last gate's rows of W_hh.
  PROJECTION = enum.auto()  # With W_hr.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cell:
  """All that Python knows of a cell. There is one instance for each.

  The fields from `gates` on are those of `CellTraits` in jaxlib_ext/rnn/cells/traits.h. They shape
  the kernels' arrays, so the kernels fail with an error if the two descriptions disagree.
  """

  name: str  # Exported programs and prepared weights hold it.
  description: str  # What a back end that lacks it says that it has none of.
  step: Callable[[RecurrentWeights, State, jax.Array], State]
  native_type: str  # Its struct in jaxlib_ext/rnn/cells.
  gates: int
  saved_planes: int  # How many values of each unit a step saves for the backward pass.
  has_memory: bool = False  # Whether it has the state `c` beside `h`.
  second_stage: SecondStage = SecondStage.NONE
  # Whether a gate scales the last gate's recurrent term, bias included, but not its input term.
  splits_last_gate: bool = False

  def __repr__(self) -> str:
    return f"Cell(name={self.name!r})"

  @property
  def states(self) -> tuple[str, ...]:
    return ("h", "c") if self.has_memory else ("h",)

  @property
  def stages(self) -> int:
    """How many matrix products a step does, one after the other."""
    return 1 if self.second_stage is SecondStage.NONE else 2

  @property
  def gates_by_stage(self) -> tuple[int, ...]:
    """How many gates each product with rows of W_hh gives."""
    return (self.gates - 1, 1) if self.second_stage is SecondStage.LAST_GATE else (self.gates,)


LSTM = Cell(
  name="lstm",
  description="LSTM",
  step=_lstm,
  native_type="Lstm",
  gates=4,
  saved_planes=5,
  has_memory=True,
)
PROJECTED_LSTM = dataclasses.replace(
  LSTM,
  name="lstm_projected",
  description="projection",
  native_type="ProjectedLstm",
  second_stage=SecondStage.PROJECTION,
)
GRU = Cell(
  name="gru",
  description="GRU",
  step=_gru,
  native_type="Gru",
  gates=3,
  saved_planes=4,
  splits_last_gate=True,
)
GRU_RESET_BEFORE = Cell(
  name="gru_reset_before",
  description="GRU with reset_after=False",
  step=_gru_reset_before,
  native_type="GruResetBefore",
  gates=3,
  saved_planes=3,
  second_stage=SecondStage.LAST_GATE,
)
ELMAN_TANH = Cell(
  name="elman_tanh",
  description="Elman cell with tanh",
  step=_elman_tanh,
  native_type="Elman<false>",
  gates=1,
  saved_planes=1,
)
ELMAN_RELU = dataclasses.replace(
  ELMAN_TANH,
  name="elman_relu",
  description="Elman cell with relu",
  step=_elman_relu,
  native_type="Elman<true>",
)
