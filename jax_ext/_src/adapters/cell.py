"""Runs one framework's cell over whole sequences, given its parameters in our order of gates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src.activations import api as activations
from jax_ext._src.recurrent import layers

_SPELLINGS = {
  "sigmoid": (jax.nn.sigmoid, jax.lax.logistic, activations.sigmoid),
  "tanh": (jax.nn.tanh, jnp.tanh, jax.lax.tanh, activations.tanh),
}


def check_function(name: str, given: Any, expected: str, *spellings: Any) -> None:
  if not any(given is each for each in (*_SPELLINGS[expected], *spellings)):
    raise ValueError(f"{name}: expected {expected}, which the fused cells apply, got {given!r}")


def check_cell(cell: Any, *allowed: type) -> None:
  """A subclass may compute anything, so it passes only if it is called as its parent is."""
  if not any(isinstance(cell, each) and type(cell).__call__ is each.__call__ for each in allowed):
    names = ", ".join(each.__name__ for each in allowed)
    raise TypeError(f"cell: expected one of {names}, got {type(cell).__name__}")


@dataclasses.dataclass(frozen=True)
class Cell:
  """An LSTM's or a GRU's parameters. Matrices have a row for each gate and unit."""

  w_ih: jax.Array
  w_hh: jax.Array
  b_ih: jax.Array | None = None
  b_hh: jax.Array | None = None  # May be shorter than the rows, and then serves the last ones.
  _: dataclasses.KW_ONLY
  reset_after: bool = True
  dtype: Any = None  # To which the parameters and the inputs are rounded first.

  @property
  def is_lstm(self) -> bool:
    return len(self.w_hh) == 4 * self.w_hh.shape[1]

  def __call__(
    self, x: jax.Array, states: Sequence[Any], lengths: Any = None, reverse: bool = False
  ) -> tuple[jax.Array, list[jax.Array]]:
    """`x` is `(batch, time, inputs)`. The states are `h` and, in an LSTM, `c`: `(batch, units)`."""
    (rows, inputs), units = self.w_ih.shape, self.w_hh.shape[1]
    biases = [jnp.zeros(0, self.w_hh.dtype) if b is None else b for b in (self.b_ih, self.b_hh)]
    pieces = self.w_ih.ravel(), self.w_hh.ravel(), *(jnp.pad(b, (rows - len(b), 0)) for b in biases)
    weights = jnp.concatenate(pieces, dtype=self.dtype)
    layer = (
      layers.LSTM(inputs, units, reverse=reverse)
      if self.is_lstm
      else layers.GRU(inputs, units, reverse=reverse, reset_after=self.reset_after)
    )
    if self.dtype is not None or not jnp.issubdtype(x.dtype, jnp.floating):
      x = x.astype(weights.dtype)
    initial = [None if state is None else state[None] for state in states]
    y, *finals = layers.run(layer, x, initial, weights, lengths, None, None)
    return y, [final[0] for final in finals]
