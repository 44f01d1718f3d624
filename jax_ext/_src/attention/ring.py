"""Attention over a sequence that is sharded along a mesh axis.

Each device keeps its queries while keys and values go round the ring, and merges the partial
results. The backward pass goes round again, with each piece's gradients travelling beside it, so no
device ever holds more than its share.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.attention import arguments
from jax_ext._src.attention.api import dot_product_attention
from jax_ext._src.attention.merge import merge_attention
from jax_ext._src.partitioning import varying_like
from jax_ext._src.promotion import compute_type

Piece = dict[str, jax.Array]  # Some positions' arguments of `dot_product_attention`, by name.
Result = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Ring:
  axis: str
  size: int
  # Whether each device takes an early and a late half-chunk, which evens out causal work.
  balanced: bool
  options: tuple[tuple[str, Any], ...]

  def holder(self, chunk: int) -> int:
    return min(chunk, 2 * self.size - 1 - chunk)

  def _routes(self, half: int) -> list[tuple[int, int]]:
    return [(device, self.holder(2 * device + half)) for device in range(self.size)]

  def deal(self, piece: Piece) -> list[Piece]:
    if not self.balanced:
      return [piece]
    halves = [{name: jnp.split(x, 2, 1)[half] for name, x in piece.items()} for half in (0, 1)]
    return [jax.lax.ppermute(halves[half], self.axis, self._routes(half)) for half in (0, 1)]

  def collect(self, results: list[Result]) -> Result:
    if not self.balanced:
      return results[0]
    back = [[route[::-1] for route in self._routes(half)] for half in (0, 1)]
    halves = [jax.lax.ppermute(results[half], self.axis, back[half]) for half in (0, 1)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *halves)

  def chunk(self, turn: Any, half: int) -> jax.Array:
    """The place in the sequence of a piece that this device holds after so many turns."""
    device = (jax.lax.axis_index(self.axis) - turn) % self.size
    if not self.balanced:
      return device
    return jnp.where(device % 2 == half, device, 2 * self.size - 1 - device)

  def attend(self, turn: Any, i: int, j: int, queries: Piece, keys: Piece) -> Result:
    offset = (
      self.chunk(0, i) * queries["query"].shape[1] - self.chunk(turn, j) * keys["key"].shape[1]
    )
    given: dict[str, Any] = {**queries, **keys, **dict(self.options)}
    return dot_product_attention(**given, query_offset=offset, return_residual=True)

  def circle(self, visit: Callable[[Any, Any, Any], Any], staying: Any, moving: Any) -> Any:
    """Repeats `staying, moving = visit(turn, staying, moving)`, once round the ring."""
    onward = [(device, (device + 1) % self.size) for device in range(self.size)]

    def turn(index: Any, state: Any) -> Any:
      staying, moving = visit(index, *state)
      return staying, jax.lax.ppermute(moving, self.axis, onward)

    return jax.lax.fori_loop(
      jnp.int32(0), jnp.int32(self.size), turn, varying_like((staying, moving), ())
    )


def _floats(piece: Piece) -> Piece:
  return {name: x.astype(compute_type(x.dtype)) for name, x in piece.items() if "ids" not in name}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _go_round(ring: _Ring, queries: list[Piece], keys: list[Piece]) -> list[Result]:
  def visit(turn: Any, results: list[Result], keys: list[Piece]) -> Any:
    return [
      merge_attention(
        result, *(ring.attend(turn, i, j, queries[i], piece) for j, piece in enumerate(keys))
      )
      for i, result in enumerate(results)
    ], keys

  query = queries[0]["query"]
  output = jnp.zeros_like(query, shape=(*query.shape[:-1], keys[0]["value"].shape[-1]))
  nothing = output, jnp.full_like(query[..., 0], -jnp.inf)
  return ring.circle(visit, [nothing] * len(queries), keys)[0]


def _go_round_forward(ring: _Ring, queries: list[Piece], keys: list[Piece]) -> Any:
  results = _go_round(ring, queries, keys)
  return results, (queries, keys, results)


def _go_round_backward(ring: _Ring, saved: Any, cotangents: list[Result]) -> Any:
  queries, keys, results = saved

  def gradients(turn: Any, i: int, j: int, piece: Piece) -> Any:
    (output, log_sum_exp), (d_output, d_log_sum_exp) = results[i], cotangents[i]
    (part, part_log), pullback = jax.vjp(
      lambda q, k: ring.attend(turn, i, j, queries[i] | q, piece | k),
      _floats(queries[i]),
      _floats(piece),
    )
    seen = part_log != -jnp.inf
    share = jnp.where(seen, jnp.exp(part_log - log_sum_exp), 0)
    d_log = jnp.where(seen, share * (d_log_sum_exp + (d_output * (part - output)).sum(-1)), 0)
    return pullback((share[..., None] * d_output, d_log))

  def visit(turn: Any, d_queries: list[Piece], moving: Any) -> Any:
    keys, d_keys, d_queries = moving[0], list(moving[1]), list(d_queries)
    for i in range(len(queries)):
      for j, piece in enumerate(keys):
        added = gradients(turn, i, j, piece)
        d_queries[i], d_keys[j] = jax.tree.map(jnp.add, (d_queries[i], d_keys[j]), added)
    return d_queries, (keys, d_keys)

  def zeros(pieces: list[Piece]) -> list[Piece]:
    return [jax.tree.map(jnp.zeros_like, _floats(piece)) for piece in pieces]

  def like(pieces: list[Piece], sums: list[Piece]) -> list[dict[str, Any]]:
    return [
      {name: total[name].astype(x.dtype) if name in total else None for name, x in piece.items()}
      for piece, total in zip(pieces, sums, strict=True)
    ]

  d_queries, (_, d_keys) = ring.circle(visit, zeros(queries), (keys, zeros(keys)))
  return like(queries, d_queries), like(keys, d_keys)


_go_round.defvjp(_go_round_forward, _go_round_backward)


def _on_device(ring: _Ring, queries: Piece, keys: Piece) -> Result:
  queries, keys = varying_like((queries, keys), jax.lax.axis_index(ring.axis))
  dtype = queries["query"].dtype
  pieces = [piece | _floats(piece) for piece in ring.deal(queries)]  # So that results round once.
  results = _go_round(ring, pieces, ring.deal(keys))
  return ring.collect([(output.astype(dtype), log_sum_exp) for output, log_sum_exp in results])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ring_attention(ring: _Ring, mesh: Any, queries: Piece, keys: Piece) -> Result:
  if ring.axis in mesh.explicit_axes:

    def along_ring(array: jax.Array) -> jax.Array:
      spec = [None if entry == ring.axis else entry for entry in jax.typeof(array).sharding.spec]
      return jax.sharding.reshard(
        array, jax.NamedSharding(mesh, jax.P(spec[0], ring.axis, *spec[2:]))
      )

    queries, keys = jax.tree.map(along_ring, (queries, keys))
  spec = jax.P(None, ring.axis)
  on_device = functools.partial(_on_device, ring)
  return jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={ring.axis})(
    queries, keys
  )


def ring_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  *,
  axis_name: str,
  mesh: jax.sharding.Mesh | None = None,
  scale: float | None = None,
  is_causal: bool = False,
  local_window_size: int | tuple[int, int] | None = None,
  query_segment_ids: ArrayLike | None = None,
  key_value_segment_ids: ArrayLike | None = None,
  logits_soft_cap: float | None = None,
  implementation: str | None = None,
  return_residual: bool = False,
) -> Any:
  """`dot_product_attention` with the sequence sharded over a mesh axis. Reverse mode only.

  Pass whole `(B, T, N, H)` arrays, or call it inside `shard_map` on each device's consecutive part.
  The lengths must be multiples of the axis's size, and of twice that with `is_causal`.

  Args:
    axis_name: the mesh axis.
    mesh: by default the one from `jax.set_mesh`, or else the query's.

  The other arguments and the result are those of `dot_product_attention`.

  Example:
    >>> mesh = jax.make_mesh((jax.device_count(),), ("sequence",))
    >>> x = jnp.arange(4.0 * mesh.size).reshape(1, -1, 1, 1)
    >>> with jax.set_mesh(mesh):
    ...   y = nn.ring_attention(x * 0, x, x, axis_name="sequence", is_causal=True)
    >>> [round(row[0][0], 4) for row in y.tolist()[0][:4]]
    [0.0, 0.5, 1.0, 1.5]
  """
  if jnp.ndim(query) != 4:
    raise ValueError(f"query: expected shape (batch, length, heads, width), got {jnp.shape(query)}")
  keys = arguments.heads(query, key, value)
  queries = {"query": keys.pop("query")}
  checker = arguments.Checker(queries["query"], keys["key"].shape[1])
  if query_segment_ids is not None or key_value_segment_ids is not None:
    ids = checker.segments(query_segment_ids, key_value_segment_ids)
    queries["query_segment_ids"], keys["key_value_segment_ids"] = ids.values()

  current = jax.sharding.get_abstract_mesh()
  inside = axis_name in current.manual_axes
  found: Any = current if inside else mesh or current
  found = jax.typeof(queries["query"]).sharding.mesh if found.empty else found
  if axis_name not in found.axis_names:
    raise ValueError(
      f"axis_name: expected one of the mesh's axes {found.axis_names}, got {axis_name!r}"
    )
  options = {
    "scale": scale,
    "is_causal": checks.flag("is_causal", is_causal),
    "local_window_size": tuple(local_window_size)
    if isinstance(local_window_size, list)
    else local_window_size,
    "logits_soft_cap": logits_soft_cap,
    "implementation": implementation,
  }
  for name, option in options.items():
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(option)):
      raise TypeError(f"{name}: expected a static value, got {option!r}")
  size = found.shape[axis_name]
  ring = _Ring(axis_name, size, bool(is_causal) and size > 1, tuple(options.items()))
  multiple = (1 if inside else size) * (2 if ring.balanced else 1)
  for name, length in (("query", checker.queries), ("key", checker.keys)):
    if length % multiple != 0:
      raise ValueError(f"{name}: expected a length that is a multiple of {multiple}, got {length}")
  results = (
    _on_device(ring, queries, keys) if inside else _ring_attention(ring, found, queries, keys)
  )
  return results if checks.flag("return_residual", return_residual) else results[0]
