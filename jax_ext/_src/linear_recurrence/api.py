"""Recurrences that are linear in their state, and the short convolution that comes before them."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.arrays import is_multiple
from jax_ext._src.fused import primitives, sharding
from jax_ext._src.fused.operation import Arrays, Operation
from jax_ext._src.fused.precision import in_force
from jax_ext._src.linear_recurrence import arguments, convolution, reference
from jax_ext._src.linear_recurrence.backends import chunked, cpu
from jax_ext._src.linear_recurrence.problem import (
  Attention,
  Convolution,
  Diagonal,
  Problem,
  Selective,
)
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent import scan

Implementation = Literal["xla", "cpu", "chunked"]
Result = tuple[jax.Array, jax.Array]  # The output and the final state.


def _recurrence(name: str, kernel: type[cpu.Cpu]) -> Operation:
  backends = kernel(name), chunked.Chunked()
  return Operation(name, reference.loop, backends, package="linear_recurrence")


ATTENTION = _recurrence("linear_attention", cpu.Attention)
SELECTIVE = _recurrence("selective_scan", cpu.Selective)
DIAGONAL = _recurrence("linear_scan", cpu.Diagonal)
CONVOLUTION = Operation(
  "causal_conv",
  convolution.convolve,
  (cpu.Convolution("causal_conv"),),
  package="linear_recurrence",
)


def _run(
  operation: Operation, implementation: str | None, problem: Problem, operands: Arrays
) -> Result:
  def as_operand(name: str, array: jax.Array) -> jax.Array:
    """The kernels widen 16-bit sequences as they read them."""
    if name in ("lengths", "resets"):
      return array
    readable = compute_type(array.dtype) == problem.wide and array.dtype.itemsize > 1
    return array.astype(array.dtype if readable and name not in ("state", "a") else problem.wide)

  operands = {name: as_operand(name, array) for name, array in operands.items()}
  results = primitives.run(operation, implementation, problem, operands)
  return results["y"].astype(problem.dtype), results["final"]


def linear_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  log_decay: ArrayLike | None = None,
  beta: ArrayLike | None = None,
  *,
  scale: float | jax.Array | None = None,
  state: ArrayLike | None = None,
  lengths: ArrayLike | None = None,
  resets: ArrayLike | None = None,
  implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
  r"""Causal attention with a matrix for a state, which may decay and follow the delta rule.

  .. math::
    \hat S &= \mathrm{diag}(e^{g_t}) \, S_{t-1} \\
    u_t &= \beta_t (v_t - \hat S^\top k_t), \text{ or } v_t \text{ without } \beta \\
    S_t &= \hat S + k_t u_t^\top \\
    y_t &= \mathrm{scale} \cdot S_t^\top q_t

  In the shapes, B is the batch, T the time, H and G count heads and key heads, and K and V are
  widths.

  Args:
    query: ``(B, T, G, K)``. Each query and key head serves H / G consecutive value heads.
    key: ``(B, T, G, K)``.
    value: ``(B, T, H, V)``.
    log_decay: :math:`g`, usually at most 0: ``(B, T, H)``, or ``(B, T, H, K)`` for one in each
      channel. ``-inf`` forgets exactly, whatever the state held.
    beta: ``(B, T, H)``, the rates of the delta rule.
    scale: a finite number, perhaps traced. The default is ``1 / sqrt(K)``.
    state: ``(B, H, K, V)``, or None for zeros.
    lengths: ``(B,)`` integers. Past its length a sequence keeps its state and outputs zeros, and
      its inputs may hold anything. NumPy values and lists must lie in ``0..T``, and JAX arrays are
      clamped to it.
    resets: ``(B, T)`` booleans. Where one is true, the state is zeroed before the step.
    implementation: None for the best on the platform, ``"cpu"`` for the fused CPU kernels,
      ``"chunked"`` for many steps at once in plain JAX, or ``"xla"`` for the plain loop. One that
      cannot serve raises ``ValueError``.

  Returns:
    The output, ``(B, T, H, V)``, in the common type of the first three arguments; and the final
    state, in float32 or float64.

  Examples:
    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> y, state = nn.linear_attention(ones, ones, ones, jnp.array([[[0.0], [0.0], [-jnp.inf]]]))
    >>> y.ravel().tolist(), state.shape
    ([1.0, 2.0, 1.0], (1, 1, 1, 1))
  """
  query = arguments.with_axes("query", query, "batch, time, key heads, width")
  value = arguments.with_axes("value", value, "batch, time, heads, width")
  key = arguments.shaped("key", key, query.shape, "the query's")
  (batch, steps, key_heads, width), (heads, value_width) = query.shape, value.shape[2:]
  checks.has_shape("value", value, (batch, steps, heads, value_width), "the query's batch and time")
  if not is_multiple(heads, key_heads):
    raise ValueError(f"value: expected a multiple of the key's {key_heads} heads, got {heads}")
  operands = {"query": query, "key": key, "value": value}
  if log_decay is not None:
    log_decay = checks.floating_array("log_decay", log_decay)
    shape = (batch, steps, heads, width)[: 4 if log_decay.ndim > 3 else 3]
    operands["log_decay"] = arguments.shaped(
      "log_decay", log_decay, shape, "batch, time, heads and perhaps the key's width"
    )
  if beta is not None:
    operands["beta"] = arguments.shaped("beta", beta, value.shape[:3], "batch, time, heads")
  if state is not None:
    shape = batch, heads, width, value_width
    operands["state"] = arguments.shaped(
      "state", state, shape, "batch, heads, key width, value width"
    )
  dtype = arguments.output_type((query, key, value), operands.values())
  operands |= arguments.lengths_and_resets("query", query, lengths, resets)
  if scale is None and checks.is_symbolic(width):
    scale = jnp.asarray(width, compute_type(dtype)) ** -0.5
  elif scale is None:
    scale = max(width, 1) ** -0.5
  traced = None
  if isinstance(scale, jax.core.Tracer):
    traced, scale = arguments.shaped("scale", scale, (), "one number"), 1.0
  if not math.isfinite(scale := checks.real_number("scale", scale)):
    raise ValueError(f"scale: expected a finite number, got {scale}")
  problem = Attention(dtype=dtype, precision=in_force(None), scale=scale)
  return _linear_attention(ATTENTION.implementation(implementation), problem, operands, traced)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_attention(
  implementation: str | None, problem: Attention, operands: Arrays, scale: jax.Array | None
) -> Result:
  if scale is not None:
    query = operands["query"].astype(problem.wide)
    if "lengths" in operands:  # The scale's gradient would take in NaN from the padding.
      query = scan.select_rows(scan.valid_steps(operands["lengths"], query.shape[1]), query)
    operands = operands | {"query": query * scale.astype(problem.wide)}
  if "log_decay" in operands and operands["log_decay"].ndim == 3:
    operands = operands | {"log_decay": operands["log_decay"][..., None]}
  return _run(ATTENTION, implementation, problem, operands)


def selective_scan(
  x: ArrayLike,
  delta: ArrayLike,
  a: ArrayLike,
  b: ArrayLike,
  c: ArrayLike,
  *,
  state: ArrayLike | None = None,
  lengths: ArrayLike | None = None,
  resets: ArrayLike | None = None,
  implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
  r"""Mamba's state-space layer, with D channels of N states each.

  .. math::
    h_t[d, n] &= e^{\Delta_t[d] A[d, n]} \, h_{t-1}[d, n] + \Delta_t[d] \, B_t[n] \, x_t[d] \\
    y_t[d] &= \sum_n C_t[n] \, h_t[d, n]

  Args:
    x: ``(B, T, D)``.
    delta: ``(B, T, D)``, the step sizes, after any bias and softplus.
    a: ``(D, N)``, usually negative.
    b: ``(B, T, N)``.
    c: ``(B, T, N)``.
    state: ``(B, D, N)``, or None for zeros.
    lengths, resets, implementation: as in :func:`jax_ext.nn.linear_attention`.

  Returns:
    ``y``, in the shape and type of ``x``; and the final state, in float32 or float64.

  Examples:
    >>> ones = jnp.ones((1, 3, 1))
    >>> rnn.selective_scan(ones, ones, jnp.zeros((1, 1)), ones, ones)[0].ravel().tolist()
    [1.0, 2.0, 3.0]
  """
  x = arguments.with_axes("x", x, "batch, time, channels")
  a = arguments.with_axes("a", a, "channels, states")
  (batch, steps, channels), width = x.shape, a.shape[1]
  checks.has_shape("a", a, (channels, width), "the channels of x, states")
  operands = {"x": x, "delta": arguments.shaped("delta", delta, x.shape, "that of x"), "a": a}
  for name, given in (("b", b), ("c", c)):
    operands[name] = arguments.shaped(name, given, (batch, steps, width), "batch, time, states")
  if state is not None:
    operands["state"] = arguments.shaped(
      "state", state, (batch, *a.shape), "batch, channels, states"
    )
  problem = Selective(dtype=arguments.output_type([x], operands.values()), precision=in_force(None))
  operands |= arguments.lengths_and_resets("x", x, lengths, resets)
  return _selective_scan(SELECTIVE.implementation(implementation), problem, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _selective_scan(implementation: str | None, problem: Selective, operands: Arrays) -> Result:
  # -inf would make NaN of a step size of 0, and of the step size's gradient.
  a, least = operands["a"].astype(problem.wide), float(jnp.finfo(problem.wide).min) / 2
  return _run(
    SELECTIVE, implementation, problem, operands | {"a": jnp.where(a < least, least, a)[None]}
  )


def linear_scan(
  a: ArrayLike,
  b: ArrayLike,
  *,
  reverse: bool = False,
  state: ArrayLike | None = None,
  lengths: ArrayLike | None = None,
  resets: ArrayLike | None = None,
  implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Every :math:`h_t = a_t h_{t-1} + b_t`, element by element, in real or complex numbers.

  Args:
    a: broadcasts to the shape of ``b``. It may be zero or negative.
    b: ``(B, T, ...)``.
    reverse: whether to run each sequence from its last valid step to its first.
    state: ``(B, ...)``, or None for zeros.
    resets: ``(B, T)`` booleans. True at step t starts a new episode there: whichever of steps t - 1
      and t runs second gets a state of zeros.
    lengths, implementation: as in :func:`jax_ext.nn.linear_attention`.

  Returns:
    Every ``h``, in the shape of ``b`` and the common type of ``a`` and ``b``; and the final state,
    in at least 32 bits.

  Examples:
    >>> rewards = jnp.array([[0.0, 1.0, 4.0]])
    >>> rnn.linear_scan(0.5, rewards, reverse=True)[0].tolist()
    [[1.5, 3.0, 4.0]]
  """
  given = {"a": a, "b": b} | ({} if state is None else {"state": state})
  operands = {name: checks.as_array(name, array) for name, array in given.items()}
  for name, array in operands.items():
    if not jnp.issubdtype(array.dtype, jnp.inexact) and not (name == "a" and array.weak_type):
      raise ValueError(f"{name}: expected a floating-point or complex array, got {array.dtype}")
  if len(shape := operands["b"].shape) < 2:
    raise ValueError(f"b: expected shape (batch, time, ...), got {shape}")
  checks.broadcasts_to("a", operands["a"], shape, "that of b")
  if state is not None:
    checks.has_shape("state", operands["state"], (shape[0], *shape[2:]), "that of b, without time")
  dtype = arguments.output_type((operands["a"], operands["b"]), operands.values())
  problem = Diagonal(dtype=dtype, reverse=checks.flag("reverse", reverse))
  operands |= arguments.lengths_and_resets("b", operands["b"], lengths, resets)
  return _linear_scan(DIAGONAL.implementation(implementation), problem, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_scan(implementation: str | None, problem: Diagonal, operands: Arrays) -> Result:
  b = operands["b"].astype(problem.dtype)
  a = jax.lax.broadcast_to_rank(operands["a"].astype(problem.wide), b.ndim)
  batch, steps, *features = b.shape
  # The features become one axis of channels. It can stay sharded only along the one that leads.
  order = sorted(range(len(features)), key=lambda axis: -sharding.shards_along(b, 2 + axis))
  ordered = [features[axis] for axis in order]

  def as_channels(array: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    rank = len(leading)
    array = jnp.broadcast_to(array, (*leading, *features))
    array = array.transpose(*range(rank), *(rank + axis for axis in order))
    array = sharding.gathered(array, range(rank + 1, array.ndim))
    return array.reshape(*leading, math.prod(features))

  def as_features(array: jax.Array) -> jax.Array:
    rank = array.ndim - 1
    array = array.reshape(*array.shape[:-1], *ordered)
    return array.transpose(*range(rank), *(rank + order.index(axis) for axis in sorted(order)))

  # Padding is hidden in each sequence's own factors.
  rows = batch if "lengths" in operands and a.shape[1] == steps else a.shape[0]
  flat = {"a": as_channels(a, (rows, a.shape[1])), "b": as_channels(b, (batch, steps))}
  if "state" in operands:
    flat["state"] = as_channels(operands["state"], (batch,))
  y, final = _run(DIAGONAL, implementation, problem, operands | flat)
  return as_features(y), as_features(final)


def causal_conv(
  x: ArrayLike,
  weights: ArrayLike,
  bias: ArrayLike | None = None,
  *,
  state: ArrayLike | None = None,
  lengths: ArrayLike | None = None,
  resets: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
  r"""Convolves each channel with its own W weights, of which the last meets the present step.

  .. math::
    y_t = \mathrm{bias} + \sum_j w_j \, x_{t - W + 1 + j}

  Args:
    x: ``(B, T, D)``.
    weights: ``(W, D)``. From a depthwise ``Conv1d`` of PyTorch, that is ``weight[:, 0].T``.
    bias: ``(D,)``, or None.
    state: ``(B, W - 1, D)``, the inputs before the first step, oldest first; or None for zeros.
    lengths, resets: as in :func:`jax_ext.nn.linear_attention`. No step sees across a reset.

  Returns:
    ``y``, in the shape of ``x`` and the common type of the first three arguments; and the next
    state, which is the last W - 1 inputs within each length, in float32 or float64.

  Examples:
    >>> y, state = rnn.causal_conv(jnp.array([[[1.0], [2.0], [4.0]]]), jnp.array([[10.0], [1.0]]))
    >>> y.ravel().tolist(), state.ravel().tolist()
    ([1.0, 12.0, 24.0], [4.0])
  """
  x = arguments.with_axes("x", x, "batch, time, channels")
  weights = arguments.with_axes("weights", weights, "taps, channels")
  (batch, _, channels), taps = x.shape, max(len(weights), 1)
  arrays = {
    "x": x,
    "weights": arguments.shaped("weights", weights, (taps, channels), "taps, channels"),
  }
  if bias is not None:
    arrays["bias"] = arguments.shaped("bias", bias, (channels,), "channels")
  inputs = list(arrays.values())
  if state is not None:
    arrays["state"] = arguments.shaped(
      "state", state, (batch, taps - 1, channels), "batch, taps - 1, channels"
    )
  problem = Convolution(dtype=arguments.output_type(inputs, arrays.values()))
  arrays |= arguments.lengths_and_resets("x", x, lengths, resets)
  return _causal_conv(CONVOLUTION.implementation(None), problem, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _causal_conv(implementation: str | None, problem: Convolution, operands: Arrays) -> Result:
  shared = {name: operands[name][None] for name in ("weights", "bias") if name in operands}
  return _run(CONVOLUTION, implementation, problem, operands | shared)
