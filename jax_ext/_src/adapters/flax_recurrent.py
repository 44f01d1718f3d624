"""Flax's two `RNN` layers, with the same cells and parameters, on the fused kernels."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jax_ext._src.adapters.cell import Cell, check_cell, check_function
from jax_ext._src.recurrent import scan

_SWITCHES = "return_carry", "time_major", "reverse", "keep_order"


def _check(cell: Any, library: Any) -> None:
  check_cell(cell, library.LSTMCell, library.OptimizedLSTMCell, library.GRUCell)
  check_function("cell.gate_fn", cell.gate_fn, "sigmoid")
  check_function("cell.activation_fn", cell.activation_fn, "tanh")


def _joined(parameters: Mapping[str, Any], dtype: Any) -> Cell:
  """From a cell's dense layers by name: one for each gate and side, or one for each side."""

  def side(letter: str, kind: str) -> Any:
    gates = "rzn" if f"{letter}r" in parameters else "ifgo"
    names = [f"dense_{letter}"] if "dense_i" in parameters else [letter + gate for gate in gates]
    arrays = [parameters[name][kind].T for name in names if kind in parameters[name]]
    return jnp.concatenate(arrays) if arrays else None

  return Cell(*(side(letter, kind) for kind in ("kernel", "bias") for letter in "ih"), dtype=dtype)


class _Call:
  """One call to a layer, whose switches default to the layer's own."""

  def __init__(self, layer: Any, inputs: jax.Array, *switches: bool | None) -> None:
    self.return_carry, self.time_major, self.reverse, self.keep_order = (
      getattr(layer, name) if given is None else given
      for name, given in zip(_SWITCHES, switches, strict=True)
    )
    if inputs.ndim < 2:
      raise ValueError(f"inputs: expected shape (*batch, time, features), got {inputs.shape}")
    self.x = jnp.moveaxis(inputs, 0, -2) if self.time_major else inputs
    self.step_shape = (*self.x.shape[:-2], self.x.shape[-1])

  def run(self, cell: Cell, carry: Any, lengths: Any) -> Any:
    *batch, steps, _ = self.x.shape

    def rows(array: Any, trailing: int) -> jax.Array:
      kept = jnp.shape(array)[jnp.ndim(array) - trailing :]
      return jnp.broadcast_to(array, (*batch, *kept)).reshape(math.prod(batch), *kept)

    x = rows(self.x, 2)
    if lengths is not None:
      lengths = scan.checked_lengths("seq_lengths", rows(jnp.asarray(lengths), 0), len(x), steps)
    states = [rows(state, 1) for state in (carry[::-1] if cell.is_lstm else [carry])]
    if self.reverse and self.keep_order and lengths is None:
      y, finals = cell(x, states, reverse=True)
    else:
      x = scan.backwards(x, lengths) if self.reverse else x
      y, finals = cell(x, states)  # As in Flax, the outputs run on through the padding.
      y = scan.backwards(y, lengths) if self.reverse and self.keep_order else y
    y = y.reshape(*batch, *y.shape[1:])
    y = jnp.moveaxis(y, -2, 0) if self.time_major else y
    if not self.return_carry:
      return y
    if lengths is not None:
      _, finals = cell(x, states, lengths)
    finals = [final.reshape(*batch, final.shape[-1]) for final in finals]
    return tuple(finals[::-1]) if cell.is_lstm else finals[0], y


class LinenRNN(linen.RNN):
  """`flax.linen.RNN` for an `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, on the fused kernels.

  It has the same arguments, parameters and results: `(*batch, time, inputs)` gives
  `(*batch, time, features)`. It works inside `linen.Bidirectional`.

  >>> layer = jax_ext.flax.LinenRNN(linen.LSTMCell(5))
  >>> layer.init_with_output(jax.random.key(0), jnp.ones((4, 7, 3)))[0].shape
  (4, 7, 5)
  """

  def __call__(
    self,
    inputs: jax.Array,
    *,
    initial_carry: Any = None,
    init_key: jax.Array | None = None,
    seq_lengths: Any = None,
    return_carry: bool | None = None,
    time_major: bool | None = None,
    reverse: bool | None = None,
    keep_order: bool | None = None,
  ) -> Any:
    _check(self.cell, linen)
    if "params" in self.variable_axes:
      raise ValueError("variable_axes: expected the same parameters at each step, got 'params'")
    cell: Any = self.cell
    call = _Call(self, inputs, return_carry, time_major, reverse, keep_order)
    if initial_carry is None:
      key = jax.random.key(0) if init_key is None else init_key
      initial_carry = cell.initialize_carry(key, call.step_shape)
    # A cell makes its parameters, or checks them, when it is called. The result is not computed.
    cell(initial_carry, jnp.zeros(call.step_shape, inputs.dtype))
    parameters = linen.meta.unbox(cell.variables["params"])
    return call.run(_joined(parameters, cell.dtype), initial_carry, seq_lengths)


class NnxRNN(nnx.RNN):
  """`flax.nnx.RNN` for an `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, on the fused kernels.

  It has the same arguments, state and results: `(*batch, time, inputs)` gives
  `(*batch, time, features)`. It works inside `nnx.Bidirectional`.

  >>> layer = jax_ext.flax.NnxRNN(nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)))
  >>> layer(jnp.ones((4, 7, 3))).shape
  (4, 7, 5)
  """

  def __call__(
    self,
    inputs: jax.Array,
    *,
    initial_carry: Any = None,
    seq_lengths: Any = None,
    return_carry: bool | None = None,
    time_major: bool | None = None,
    reverse: bool | None = None,
    keep_order: bool | None = None,
    rngs: Any = None,
  ) -> Any:
    _check(self.cell, nnx)
    cell: Any = self.cell
    if cell.promote_dtype is not nnx.nn.dtypes.promote_dtype:
      raise ValueError(f"cell.promote_dtype: expected Flax's own, got {cell.promote_dtype!r}")
    call = _Call(self, inputs, return_carry, time_major, reverse, keep_order)
    if initial_carry is None:
      rngs = self.rngs if rngs is None else rngs
      stream = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs
      initial_carry = cell.initialize_carry(call.step_shape, stream)
    parameters = {
      name.removesuffix("_"): _dense_parameters(name, dense)
      for name, dense in vars(cell).items()
      if isinstance(dense, nnx.Module) and not isinstance(dense, nnx.RngStream)
    }
    return call.run(_joined(parameters, cell.dtype), initial_carry, seq_lengths)


def _dense_parameters(name: str, dense: Any) -> dict[str, jax.Array]:
  if type(dense) is not nnx.Linear:  # Such as one with a low-rank update, which would be left out.
    raise TypeError(f"cell.{name}: expected an nnx.Linear, got {type(dense).__name__}")
  return {"kernel": dense.kernel[...]} | ({"bias": dense.bias[...]} if dense.use_bias else {})
