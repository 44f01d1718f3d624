"""Runs any cell over a batch of sequences."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.fused.sharding import varying_like

State = TypeVar("State")
Output = TypeVar("Output")


def checked_lengths(name: str, lengths: Any, batch: int, steps: int) -> jax.Array:
  array = checks.lengths(name, lengths, steps)
  checks.has_shape(name, array, (batch,), "one length for each sequence")
  return array


def checked_resets(resets: Any, batch: int, steps: int) -> jax.Array:
  array = checks.boolean_array("resets", resets)
  checks.has_shape("resets", array, (batch, steps), "batch, time")
  return array


def checked_timing(
  called: str, lengths: Any, resets: Any, batch: int, steps: int
) -> dict[str, jax.Array]:
  """Whichever of the two are given, as operands. `called` is the caller's name for `lengths`."""
  arrays = {}
  if lengths is not None:
    arrays["lengths"] = checked_lengths(called, lengths, batch, steps)
  if resets is not None:
    arrays["resets"] = checked_resets(resets, batch, steps)
  return arrays


def select_rows(rows: jax.Array, chosen: Any, other: Any = None) -> Any:
  """A pytree with `chosen` where the leading axes' `rows` is true, and elsewhere `other` or 0."""

  def select(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(rows, range(rows.ndim, a.ndim)), a, b)

  return jax.tree.map(
    select, chosen, jax.tree.map(jnp.zeros_like, chosen) if other is None else other
  )


def _leading_sizes(name: str, tree: Any, meaning: str, expected: tuple[int, ...]) -> None:
  for path, leaf in jax.tree.leaves_with_path(tree):
    if leaf.shape[: len(expected)] != expected:
      where = name + jax.tree_util.keystr(path)
      raise ValueError(
        f"{where}: expected a shape that starts {expected} ({meaning}), got {leaf.shape}"
      )


def scan_cell(
  cell: Callable[[Any, State, Any], tuple[State, Output]],
  params: Any,
  state: State,
  inputs: Any,
  lengths: ArrayLike | None = None,
  *,
  resets: ArrayLike | None = None,
  reverse: bool = False,
  remat: bool = False,
) -> tuple[Output, State]:
  """Runs ``state, output = cell(params, state, input)`` along time.

  Args:
    cell: takes and gives pytrees of arrays of shape ``(batch, ...)``.
    params: passed to the cell as it is.
    state: the initial state, a pytree of ``(batch, ...)`` arrays.
    inputs: a pytree of ``(batch, time, ...)`` arrays.
    lengths: ``(batch,)`` integers. Past its length a sequence keeps its state and outputs zeros.
      The cell sees zeros there in place of the inputs, which may hold anything.
    resets: ``(batch, time)`` booleans. True at step t starts a new episode there: whichever of
      steps t - 1 and t runs second gets a state of zeros.
    reverse: whether to run each sequence from its last valid step to its first.
    remat: whether to recompute each step in the backward pass, and keep only the states.

  Returns:
    The outputs, a pytree of ``(batch, time, ...)`` arrays, and the final state.

  Examples:
    >>> def running_sum(params, total, x):
    ...   return total + x, total + x
    >>> outputs, total = rnn.scan_cell(running_sum, None, jnp.zeros(1), jnp.ones((1, 4)), [3])
    >>> outputs.tolist(), total.tolist()
    ([[1.0, 2.0, 3.0, 0.0]], [3.0])
  """
  state, inputs = jax.tree.map(jnp.asarray, (state, inputs))
  shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
  if not shapes or len(shapes[0]) < 2:
    raise ValueError(f"inputs: expected arrays of shape (batch, time, ...), got shapes {shapes}")
  batch, steps = shapes[0][:2]
  _leading_sizes("inputs", inputs, "batch, time", (batch, steps))
  _leading_sizes("state", state, "batch", (batch,))
  reverse = checks.flag("reverse", reverse)

  valid = None
  if lengths is not None:
    valid = valid_steps(checked_lengths("lengths", lengths, batch, steps), steps)
    inputs = select_rows(valid, inputs)
  if resets is not None:
    resets = checked_resets(resets, batch, steps)

  def step(state: Any, x: Any) -> tuple[Any, Any]:
    state, output = cell(params, state, x)
    _leading_sizes("cell's output", output, "batch", (batch,))
    return state, output

  def swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)

  inputs, valid, resets = swap_batch_and_time((inputs, valid, resets))
  state = varying_like(state, params)
  remat = checks.flag("remat", remat)
  outputs, state = along_time(step, state, inputs, valid, resets, reverse, remat)
  return swap_batch_and_time(outputs), state


def along_time(
  cell: Callable[[Any, Any], tuple[Any, Any]],
  state: Any,
  inputs: Any,
  valid: jax.Array | None,
  resets: Any,
  reverse: bool,
  remat: bool = False,
  scan: Callable[..., Any] = jax.lax.scan,
) -> tuple[Any, Any]:
  """`scan_cell` on checked arrays that start with time, and then the batch."""
  if resets is not None:
    resets = resets if valid is None else resets & valid
    resets = jnp.pad(resets, ((0, 1), (0, 0)))[1:] if reverse else resets

  def step(state: Any, now: Any) -> tuple[Any, Any]:
    x, valid, reset = now
    seen = state if reset is None else select_rows(~reset, state)
    if valid is None:
      return cell(seen, x)
    # In the padding the cell's cotangents are 0, but a state of NaN would make NaN of them.
    new_state, output = cell(select_rows(valid, seen, jax.lax.stop_gradient(seen)), x)
    return select_rows(valid, new_state, state), select_rows(valid, output)

  series = inputs, valid, resets
  body = jax.checkpoint(step, prevent_cse=False) if remat else step
  state, outputs = scan(body, varying_like(state, series), series, reverse=reverse)
  return outputs, state


def once(step: Any, state: Any, series: Any, reverse: bool) -> tuple[Any, Any]:
  """A scan of one step, which XLA can fuse with what is around it."""
  state, output = step(state, jax.tree.map(lambda array: array[0], series))
  return state, output[None]


def valid_steps(lengths: jax.Array, steps: int) -> jax.Array:
  return jnp.arange(steps, dtype=jnp.int32)[None, :] < lengths[:, None]


def backwards(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
  """Reverses each sequence's valid steps, and its padding apart from them."""
  if lengths is None:
    return x[:, ::-1]
  order = (lengths[:, None] - 1 - jnp.arange(x.shape[1], dtype=lengths.dtype)[None]) % x.shape[1]
  return jnp.take_along_axis(x, order[..., None], 1)
