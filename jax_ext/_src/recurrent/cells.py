"""The recurrent cells in plain JAX."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ext._src.activations.algebraic import relu
from jax_ext._src.activations.logistic import sigmoid, tanh

State = tuple[jax.Array, ...]
Product = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Recurrence:
  """One direction of one layer's recurrent parameters."""

  w_hh: jax.Array
  b_hh: jax.Array
  w_hr: jax.Array | None
  product: Product  # x @ w.T

  def __call__(self, h: jax.Array, rows: slice = slice(None)) -> jax.Array:
    return self.product(h, self.w_hh[rows]) + self.b_hh[None, rows]


# Each step takes the input's term, W_ih x + b_ih, and gives the next state, the output first.


def _lstm(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  h, c = state
  i, f, g, o = jnp.split(inputs + recur(h), 4, -1)
  c = sigmoid(f) * c + sigmoid(i) * tanh(g)
  h = sigmoid(o) * tanh(c)
  return h if recur.w_hr is None else recur.product(h, recur.w_hr), c


def _gru(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  (h,) = state
  (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(inputs, 3, -1), jnp.split(recur(h), 3, -1)
  z = sigmoid(x_z + h_z)
  return ((1 - z) * tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * h,)


def _gru_reset_before(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  (h,) = state
  split = 2 * h.shape[-1]
  r, z = jnp.split(sigmoid(inputs[:, :split] + recur(h, slice(split))), 2, -1)
  return ((1 - z) * tanh(inputs[:, split:] + recur(r * h, slice(split, None))) + z * h,)


def _elman_tanh(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  return (tanh(inputs + recur(state[0])),)


def _elman_relu(recur: Recurrence, state: State, inputs: jax.Array) -> State:
  return (relu(inputs + recur(state[0])),)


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
