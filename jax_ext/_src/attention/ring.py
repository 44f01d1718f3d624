"""Attention over a sequence that is sharded along a mesh axis.

Each device keeps its queries while keys and values go round the ring, and merges the partial
results. The backward pass goes round again, with each piece's gradients travelling beside it, so no
device ever holds more than its share.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ext._src.attention import arguments, run, softmax
from jax_ext._src.attention.options import (
  Implementation,
  Options,
  RingKeywords,
  Window,
  WithResidual,
)
from jax_ext._src.attention.problem import AXES, Problem
from jax_ext._src.fused import sharding
from jax_ext._src.fused.operation import Arrays, without_mapped_axes
from jax_ext._src.nn.calculus import with_unit_slope
from jax_ext._src.nn.promotion import compute_type


class _Part(NamedTuple):
  """Attention over some of the keys. A log-sum-exp would lose `total` beside a huge `peak`."""

  output: jax.Array
  peak: jax.Array
  total: jax.Array  # Of the weights, relative to the peak. It is 0 where no key is seen.


def _share(problem: Problem, part: _Part, whole: _Part) -> jax.Array:
  weight = part.total * softmax.weights(problem, part.peak, whole.peak)
  return weight / jnp.where(whole.total == 0, 1, whole.total)


def _merged(problem: Problem, parts: list[_Part]) -> _Part:
  peak = functools.reduce(jnp.maximum, (part.peak for part in parts))
  totals = (part.total * softmax.weights(problem, part.peak, peak) for part in parts)
  whole = _Part(parts[0].output, peak, functools.reduce(jnp.add, totals))

  def term(part: _Part) -> jax.Array:
    # An infinite value stays, however small its weight.
    finite = jnp.isfinite(part.output)
    weighted = _share(problem, part, whole)[..., None] * jnp.where(finite, part.output, 0)
    return jnp.where(finite, weighted, part.output)

  return whole._replace(output=functools.reduce(jnp.add, map(term, parts)))


@dataclasses.dataclass(frozen=True)
class _Ring:
  """One device's view. Its pieces are operands, and all have their positions on `time_axis`."""

  axis: str
  size: int
  # Whether each device takes an early and a late half-chunk, which evens out causal work.
  balanced: bool
  time_axis: int
  named: str | None
  problem: Problem

  def _routes(self, half: int) -> list[tuple[int, int]]:
    chunks = (2 * device + half for device in range(self.size))
    return [(chunk // 2, min(chunk, 2 * self.size - 1 - chunk)) for chunk in chunks]

  def deal(self, piece: Arrays) -> list[Arrays]:
    if not self.balanced:
      return [piece]
    halves = [{n: jnp.split(x, 2, self.time_axis)[i] for n, x in piece.items()} for i in (0, 1)]
    return [jax.lax.ppermute(halves[half], self.axis, self._routes(half)) for half in (0, 1)]

  def collect(self, results: list[Arrays]) -> Arrays:
    if not self.balanced:
      return results[0]
    back = [[route[::-1] for route in self._routes(half)] for half in (0, 1)]
    halves = [jax.lax.ppermute(results[half], self.axis, back[half]) for half in (0, 1)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, self.time_axis), *halves)

  def chunk(self, turn: Any, half: int) -> jax.Array:
    """The place in the sequence of a piece that this device holds after so many turns."""
    device = (jax.lax.axis_index(self.axis) - turn) % self.size
    if not self.balanced:
      return device
    return jnp.where(device % 2 == half, device, 2 * self.size - 1 - device)

  def attend(self, turn: Any, i: int, j: int, operands: Arrays) -> _Part:
    queries, keys = (operands[name].shape[-3] for name in ("query", "key"))
    offset = self.chunk(0, i) * queries - self.chunk(turn, j) * keys
    offsets = {"query_offsets": offset.reshape((1,) * self.time_axis)}
    found = run.fused(self.named, self.problem, operands | offsets)
    peak, total = jax.lax.stop_gradient((found["row_max"], found["row_sum"]))
    # This factor is 1, and gives the total its derivatives.
    log = jnp.where(jnp.isfinite(found["log_sum_exp"]), found["log_sum_exp"], 0)
    total *= jnp.exp(_moved_by(log))
    return _Part(found["output"], jnp.where(total == 0, jnp.finfo(peak.dtype).min, peak), total)

  def circle(self, visit: Callable[[Any, Any, Any], Any], staying: Any, moving: Any) -> Any:
    """Repeats `staying, moving = visit(turn, staying, moving)`, once round the ring."""
    onward = [(device, (device + 1) % self.size) for device in range(self.size)]

    def turn(state: Any, index: Any) -> Any:
      staying, moving = visit(index, *state)
      return (staying, jax.lax.ppermute(moving, self.axis, onward)), None

    state = sharding.varying_like((staying, moving), ())
    return jax.lax.scan(turn, state, jnp.arange(self.size, dtype=jnp.int32))[0]


@with_unit_slope
def _moved_by(x: jax.Array) -> jax.Array:
  """Zeros, with the derivative of `x`."""
  return jnp.zeros_like(x)


def _floats(piece: Arrays) -> Arrays:
  names = piece.keys() & {"query", "key", "value"}
  return {name: piece[name].astype(compute_type(piece[name].dtype)) for name in sorted(names)}


def _go_round(ring: _Ring, queries: list[Arrays], keys: list[Arrays]) -> list[_Part]:
  def visit(turn: Any, results: list[_Part], keys: list[Arrays]) -> Any:
    def parts(i: int) -> list[_Part]:
      return [ring.attend(turn, i, j, queries[i] | piece) for j, piece in enumerate(keys)]

    return [_merged(ring.problem, [result, *parts(i)]) for i, result in enumerate(results)], keys

  query = queries[0]["query"]
  output = jnp.zeros_like(query, shape=(*query.shape[:-1], keys[0]["value"].shape[-1]))
  rows = jnp.zeros_like(query, shape=query.shape[:-1])
  nothing = _Part(output, rows + jnp.finfo(rows.dtype).min, rows)
  return ring.circle(visit, [nothing] * len(queries), keys)[0]


def _go_round_forward(ring: _Ring, queries: list[Arrays], keys: list[Arrays]) -> Any:
  results = _go_round(ring, queries, keys)
  return results, (queries, keys, results)


def _go_round_backward(ring: _Ring, saved: Any, cotangents: list[_Part]) -> Any:
  queries, keys, results = saved

  def gradients(turn: Any, i: int, j: int, piece: Arrays) -> Any:
    whole, (d_output, _, d_total) = results[i], cotangents[i]
    part, pullback = jax.vjp(
      lambda q, k: ring.attend(turn, i, j, queries[i] | piece | q | k),
      _floats(queries[i]),
      _floats(piece),
    )
    d_log = d_total * whole.total + (d_output * (part.output - whole.output)).sum(-1)
    d_own = _share(ring.problem, part._replace(total=jnp.ones_like(d_log)), whole) * d_log
    d_output = _share(ring.problem, part, whole)[..., None] * d_output
    return pullback(_Part(d_output, jnp.zeros_like(d_own), jnp.where(part.total == 0, 0, d_own)))

  def visit(turn: Any, d_queries: list[Arrays], moving: Any) -> Any:
    keys, d_keys, d_queries = moving[0], list(moving[1]), list(d_queries)
    for i in range(len(queries)):
      for j, piece in enumerate(keys):
        added = gradients(turn, i, j, piece)
        d_queries[i], d_keys[j] = jax.tree.map(jnp.add, (d_queries[i], d_keys[j]), added)
    return d_queries, (keys, d_keys)

  def zeros(pieces: list[Arrays]) -> list[Arrays]:
    return [jax.tree.map(jnp.zeros_like, _floats(piece)) for piece in pieces]

  def like(pieces: list[Arrays], sums: list[Arrays]) -> list[dict[str, Any]]:
    return [
      {name: total[name].astype(x.dtype) if name in total else None for name, x in piece.items()}
      for piece, total in zip(pieces, sums, strict=True)
    ]

  d_queries, (_, d_keys) = ring.circle(visit, zeros(queries), (keys, zeros(keys)))
  return like(queries, d_queries), like(keys, d_keys)


_go_round_twice = jax.custom_vjp(_go_round, nondiff_argnums=(0,))
_go_round_twice.defvjp(_go_round_forward, _go_round_backward)


def _on_device(ring: _Ring, operands: Arrays) -> Arrays:
  operands = sharding.varying_like(operands, jax.lax.axis_index(ring.axis))
  queries, keys = ({n: x for n, x in operands.items() if side in AXES[n]} for side in "ts")
  windows = {name: x for name, x in operands.items() if not AXES[name]}
  # The queries are widened, so that results round once.
  pieces = [piece | _floats(piece) | windows for piece in ring.deal(queries)]
  go_round = _go_round if ring.problem.enclosing.beyond_gradient else _go_round_twice

  def finished(part: _Part) -> Arrays:
    log_sum_exp = softmax.normaliser(ring.problem, {}, part.peak, part.total)[1]
    return {"output": part.output.astype(operands["query"].dtype), "log_sum_exp": log_sum_exp}

  return ring.collect(list(map(finished, go_round(ring, pieces, ring.deal(keys)))))


@dataclasses.dataclass(frozen=True)
class _OverMesh:
  """An engine for `run.attend_to`."""

  mesh: Any
  axis: str

  def __call__(self, named: str | None, problem: Problem, operands: Arrays) -> Arrays:
    size, rank = self.mesh.shape[self.axis], operands["query"].ndim - 3
    inside = self.axis in self.mesh.manual_axes
    shards, lengths = 1 if inside else size, {n: operands[n].shape[-3] for n in ("query", "key")}
    for name, length in lengths.items():
      if length % shards != 0:
        raise ValueError(f"{name}: expected a length that is a multiple of {size}, got {length}")
    halves = all(length % (2 * shards) == 0 for length in lengths.values())
    dtype = compute_type(operands["query"].dtype)
    own = dataclasses.replace(
      problem,
      return_residual=True,
      return_parts=True,
      dtype=dtype if dtype == operands["key"].dtype else None,
    )
    balanced = problem.right_window == 0 and size > 1 and halves
    ring = _Ring(self.axis, size, balanced, rank, named, own)

    shapes = without_mapped_axes(operands, 0)

    def name_axes(name: str) -> sharding.AxisNames:
      names, letters = problem.axis_names(name, shapes), " " * rank + AXES[name]
      pairs = zip(names, letters, strict=True)
      return tuple("time" if letter in "ts" and not inside else axis for axis, letter in pairs)

    return sharding.over_whole_mesh(
      functools.partial(_on_device, ring),
      operands,
      dataclasses.replace(problem, return_residual=True).outputs(shapes),
      name_axes,
      self.mesh,
      {} if inside else {"time": (self.axis,)},
    )


@overload
def ring_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  *,
  axis_name: str,
  mesh: jax.sharding.Mesh | None = None,
  return_residual: Literal[False] = False,
  **options: Unpack[RingKeywords],
) -> jax.Array: ...
@overload
def ring_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  *,
  axis_name: str,
  mesh: jax.sharding.Mesh | None = None,
  return_residual: Literal[True],
  **options: Unpack[RingKeywords],
) -> WithResidual: ...
@overload
def ring_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  *,
  axis_name: str,
  mesh: jax.sharding.Mesh | None = None,
  return_residual: bool,
  **options: Unpack[RingKeywords],
) -> jax.Array | WithResidual: ...
def ring_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  *,
  axis_name: str,
  mesh: jax.sharding.Mesh | None = None,
  scale: ArrayLike | None = None,
  is_causal: bool = False,
  local_window_size: Window | None = None,
  query_segment_ids: ArrayLike | None = None,
  key_value_segment_ids: ArrayLike | None = None,
  logits_soft_cap: float | None = None,
  implementation: Implementation | None = None,
  return_residual: bool = False,
) -> jax.Array | WithResidual:
  """Attention with the sequence sharded over a mesh axis.

  Pass whole ``(B, T, N, H)`` arrays, or call it inside :func:`jax.shard_map` on each device's
  consecutive part. The lengths must be multiples of the axis's size. With ``is_causal``, multiples
  of twice that give all devices equal work. The mesh's other axes split the batch and the heads.
  The arguments that are not listed here are those of :func:`dot_product_attention`.

  Args:
    axis_name: the mesh axis.
    mesh: by default the one from :func:`jax.set_mesh`, or else the query's.

  Returns:
    The output, ``(B, T, N, V)``, and with ``return_residual`` the log-sum-exp too.

  Examples:
    >>> mesh = jax.make_mesh((jax.device_count(),), ("sequence",))
    >>> x = jnp.arange(4.0 * mesh.size).reshape(1, -1, 1, 1)
    >>> with jax.set_mesh(mesh):
    ...   y = nn.ring_attention(x * 0, x, x, axis_name="sequence", is_causal=True)
    >>> [round(row[0][0], 4) for row in y.tolist()[0][:4]]
    [0.0, 0.5, 1.0, 1.5]
  """
  options, operands = Options.of(locals()), arguments.heads(query, key, value)
  current = jax.sharding.get_abstract_mesh()
  found: Any = current if current.manual_axes else mesh or current
  found = jax.typeof(operands["query"]).sharding.mesh if found.empty else found
  if axis_name not in found.axis_names:
    raise ValueError(
      f"axis_name: expected one of the mesh's axes {found.axis_names}, got {axis_name!r}"
    )
  checker = arguments.Checker(operands["query"], operands["key"].shape[-3])
  engine, added = _OverMesh(found, axis_name), max(4 - np.ndim(query), 0)
  return run.attend_to(checker, operands, options, engine=engine, added_axes=added)
