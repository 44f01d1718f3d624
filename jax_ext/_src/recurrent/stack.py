"""Checks a recurrent call's arguments and runs it. Every public form comes through here."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src import checks, fused
from jax_ext._src.operation import Arrays
from jax_ext._src.partitioning import whole_along_first_axis
from jax_ext._src.precision import in_force
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent import scan
from jax_ext._src.recurrent.cells import Cell
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.operation import Recurrent
from jax_ext._src.vendor import VendorBackend

_VENDORS = {backend.name for backend in Recurrent.backends if isinstance(backend, VendorBackend)}


def run(
  cell: Cell,
  layout: Layout,
  x: Any,
  states: Sequence[Any],
  weights: Any,
  lengths: Any,
  *,
  lengths_name: str,
  dropout: Any,
  dropout_key: Any,
  resets: Any,
  reverse: Any,
  precision: Any,
  implementation: Any,
) -> tuple[jax.Array, ...]:
  """Returns the output and then each final state."""
  x = checks.floating_array("x", x)
  if x.ndim != 3 or x.shape[2] != layout.input_size:
    raise ValueError(f"x: expected shape (batch, time, {layout.input_size}), got {x.shape}")
  batch, steps, _ = x.shape
  checks.countable("x", steps)
  operands = {"x": x, "weights": layout.flat(weights)}
  for state, given in zip(cell.states, states, strict=True):
    if given is not None:
      name, shape = f"{state}_0", layout.state_shape(state, batch)
      operands[name] = checks.floating_array(name, given)
      checks.has_shape(name, operands[name], shape, "layers * directions, batch, width")
  problem = Recurrent(
    cell=cell,
    layout=layout,
    reverse=checks.flag("reverse", reverse),
    dtype=jnp.result_type(*operands.values()),
    precision=in_force(precision),
    implementation=Recurrent.named(implementation),
  )
  if lengths is not None:
    operands["lengths"] = scan.checked_lengths(lengths_name, lengths, batch, steps)
  if resets is not None:
    operands["resets"] = scan.checked_resets(resets, batch, steps)
  rate = checks.dropout("dropout", dropout, dropout_key)
  key = checks.random_key("dropout_key", dropout_key) if rate else None
  return _recurrent_layers(problem, rate, operands, key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _recurrent_layers(
  problem: Recurrent, rate: float, operands: Arrays, key: jax.Array | None
) -> tuple[jax.Array, ...]:
  wide = compute_type(problem.dtype)
  operands = {
    name: array.astype(wide)
    if jnp.issubdtype(array.dtype, jnp.floating) and compute_type(array.dtype) != wide
    else array
    for name, array in operands.items()
  }
  if key is None or problem.layout.num_layers == 1:
    results = fused.run(problem, operands)
  else:
    results = _with_dropout(problem, rate, operands, key)
  names = ("y", *(f"{state}_n" for state in problem.cell.states))
  return tuple(results[name].astype(problem.dtype) for name in names)


def _with_dropout(problem: Recurrent, rate: float, operands: Arrays, key: jax.Array) -> Arrays:
  """Runs one layer at a time and drops in JAX, so that a key means the same on every back end."""
  layout, x = problem.layout, operands["x"]
  parameters = layout.unpack(whole_along_first_axis(operands["weights"]))
  # A vendor's library rounds between layers anyway, and is faster in the narrow type.
  between = problem.dtype if problem.implementation in _VENDORS else compute_type(problem.dtype)
  finals = []
  for layer in range(layout.num_layers):
    if layer > 0:
      kept = jax.random.bernoulli(jax.random.fold_in(key, layer), jnp.float32(1 - rate), x.shape)
      x = jnp.where(kept, x / (1 - rate), 0)
    own = slice(layer * layout.directions, (layer + 1) * layout.directions)
    states: Arrays = {
      name: whole_along_first_axis(operands[name])[own]
      for name in ("h_0", "c_0")
      if name in operands
    }
    one = dataclasses.replace(problem, layout=layout.one_layer(layer), dtype=between)
    weights = layout.layer_weights(parameters, layer)
    results = fused.run(one, {**operands, **states, "x": x, "weights": weights})
    x = results.pop("y")
    finals.append(results)
  return {"y": x, **jax.tree.map(lambda *states: jnp.concatenate(states), *finals)}
