"""The recurrent cells in plain JAX."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.lax import logistic as sigmoid
from jax.lax import tanh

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

  def __call__(self, x: jax.Array) -> jax.Array:
    formula = "...i,io->...o" if self.transposed else "...i,oi->...o"
    terms = [jnp.einsum(formula, x, block, precision=self.precision) for block in self.blocks]
    if self.bias is not None:
      pairs = zip(terms, jnp.split(self.bias, len(terms)), strict=True)
      terms = [term + jax.lax.broadcast_to_rank(share, x.ndim) for term, share in pairs]
    return jnp.concatenate(terms, -1)

  def whole(self, start: int = 0, stop: int | None = None) -> "Dense":
    """One block, for some of the outputs."""
    axis = int(self.transposed)
    block = jax.lax.slice_in_dim(jnp.concatenate(self.blocks, axis), start, stop, axis=axis)
    bias = None if self.bias is None else self.bias[start:stop]
    return dataclasses.replace(self, blocks=[block], bias=bias)


@dataclasses.dataclass(frozen=True)
class Recurrence:
  """One direction of one layer's recurrent parameters."""

  hidden: Dense  # It has a bias only if a gate scales that. Otherwise it is in the input's term.
  projection: Dense | None


# Each step takes the input's term, W_ih x plus biases, and gives the next state, the output first.


def _lstm(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  h, c = state
  i, f, g, o = map(jnp.add, jnp.split(inputs, 4, -1), jnp.split(recur.hidden(h), 4, -1))
  c = sigmoid(f) * c + sigmoid(i) * tanh(g)
  h = sigmoid(o) * tanh(c)
  return recur.projection(h) if recur.projection else h, c


def _gru(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  (h,) = state
  (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(inputs, 3, -1), jnp.split(recur.hidden(h), 3, -1)
  z = sigmoid(x_z + h_z)
  return ((1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * h,)


def _gru_reset_before(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  (h,) = state
  split = 2 * h.shape[-1]
  r, z = jnp.split(sigmoid(inputs[:, :split] + recur.hidden.whole(0, split)(h)), 2, -1)
  return ((1 - z) * tanh(inputs[:, split:] + recur.hidden.whole(split)(r * h)) + z * h,)


def _elman_tanh(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  return (tanh(inputs + recur.hidden(state[0])),)


def _elman_relu(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  return (relu(inputs + recur.hidden(state[0])),)


@dataclasses.dataclass(frozen=True)
class Cell:
  name: str  # As the kernels know it.
  gates: int = dataclasses.field(repr=False)
  states: tuple[str, ...] = dataclasses.field(repr=False)
  step: Callable[[Recurrence, State, jax.Array], State] = dataclasses.field(repr=False)
  # How many values of each unit the CPU kernel keeps at each step. It checks this.
  saved_planes: int = dataclasses.field(repr=False)


LSTM = Cell("lstm", 4, ("h", "c"), _lstm, 5)
PROJECTED_LSTM = Cell("lstm_projected", 4, ("h", "c"), _lstm, 6)
GRU = Cell("gru", 3, ("h",), _gru, 4)
GRU_RESET_BEFORE = Cell("gru_reset_before", 3, ("h",), _gru_reset_before, 4)
ELMAN = {
  "tanh": Cell("elman_tanh", 1, ("h",), _elman_tanh, 1),
  "relu": Cell("elman_relu", 1, ("h",), _elman_relu, 1),
}
