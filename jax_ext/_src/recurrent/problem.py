"""The settings of one call to a stack of recurrent layers, as every back end receives them."""

import dataclasses
from typing import Any

import numpy as np

from jax_ext._src.recurrent.cells import Cell
from jax_ext._src.recurrent.layout import Layout

STATES = ("h_0", "c_0", "h_n", "c_n")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
  """Everything about a call but its arrays, which go by these names:

  | name | shape | |
  |---|---|---|
  | `x` | `(B, T, input_size)` | |
  | `weights` | `(layout.size,)` | |
  | `h_0`, `c_0` | `layout.state_shape` | optional |
  | `lengths` | `(B,)`, int32 | optional; any values |
  | `resets` | `(B, T)`, boolean | optional |
  | `y` | `(B, T, directions * output_size)` | |
  | `h_n`, `c_n` | `layout.state_shape` | one for each of the cell's states |
  """

  cell: Cell
  layout: Layout
  reverse: bool  # Whether the first direction runs from the end.
  dtype: np.dtype  # Of the outputs.
  precision: Any
  implementation: str | None
