"""Checks attention's arguments and brings them to the form that `Problem` describes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src import checks
from jax_ext._src.operation import KERNEL_TYPES, Arrays
from jax_ext._src.promotion import compute_type


def with_rank(array: jax.Array, rank: int) -> jax.Array:
  return array if array.ndim == rank else jax.lax.broadcast_to_rank(array, rank)


def heads(query: Any, key: Any, value: Any) -> Arrays:
  """The query, key and value, with one batch axis."""
  arrays = {}
  for name, given in (("query", query), ("key", key), ("value", value)):
    array = checks.floating_array(name, given)
    if array.ndim not in (3, 4):
      raise ValueError(f"{name}: expected shape ([batch,] length, heads, width), got {array.shape}")
    arrays[name] = with_rank(array, 4)
  query, key, value = arrays.values()
  for name in ("key", "value"):
    if arrays[name].dtype != query.dtype:
      raise ValueError(f"{name}: expected the query's type {query.dtype}, got {arrays[name].dtype}")
  expected_key = (*query.shape[:-3], *key.shape[-3:-1], query.shape[-1])
  checks.has_shape("key", key, expected_key, "the query's batch and width")
  expected_value = (*key.shape[:-1], value.shape[-1])
  checks.has_shape("value", value, expected_value, "the key's batch, length and heads")
  query_heads, key_heads = query.shape[-2], key.shape[-2]
  if (query_heads % key_heads if key_heads != 0 else query_heads) != 0:
    raise ValueError(
      f"query: expected a multiple of the key's {key_heads} heads, got {query_heads} heads"
    )
  return arrays


def _pairwise(name: str, array: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
  *batch, queries, query_heads, _ = query.shape
  logits = (*batch, query_heads, queries, key.shape[-3])
  checks.broadcasts_to(name, array, logits, "batch, heads, queries, keys")
  return with_rank(array, len(logits))


def mask(given: Any, query: jax.Array, key: jax.Array) -> jax.Array:
  return _pairwise("mask", checks.boolean_array("mask", given), query, key)


def bias(given: Any, query: jax.Array, key: jax.Array) -> jax.Array:
  array = checks.as_array("bias", given)
  if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
    hint = "; pass a boolean array as `mask`" if array.dtype == bool else ""
    raise ValueError(f"bias: expected real numbers, got {array.dtype}{hint}")
  dtype = compute_type(query.dtype)
  if array.dtype not in KERNEL_TYPES or compute_type(array.dtype) != dtype:
    array = array.astype(dtype)
  return _pairwise("bias", array, query, key)


def lengths(name: str, given: Any, sequences: jax.Array) -> jax.Array:
  *batch, length, _, _ = sequences.shape
  array = checks.lengths(name, given, length)
  if array.ndim == 0 and batch == [1]:
    return array[None]
  checks.has_shape(name, array, batch, "one length for each batch row")
  return array


def window(given: Any, query: jax.Array) -> tuple[dict[str, Any], Arrays]:
  """The static sides of `local_window_size`, and the traced sides as operands."""
  name = "local_window_size"
  static: dict[str, int | None] = {"left_window": None, "right_window": None}
  traced: Arrays = {}
  if given is None:
    return static, traced
  is_pair = isinstance(given, (tuple, list)) or np.ndim(given) > 0
  if is_pair and len(given) != 2:
    raise ValueError(f"{name}: expected an integer or a (left, right) pair, got {given!r}")
  for side, size in zip(static, given if is_pair else (given, given), strict=True):
    if isinstance(size, jax.core.Tracer):
      checks.has_shape(name, size, (), "one size for each side")
      array = checks.saturating_int32(checks.integer_array(name, size))
      traced[side + "s"] = with_rank(array, query.ndim - 3)
    elif (size := checks.integer(name, size, minimum=0)) < checks.INT32_MAX:
      static[side] = size
  return static, traced


def scale(given: Any, query: jax.Array) -> tuple[dict[str, Any], jax.Array | None]:
  """A static scale as `scale` and `gain`. One that is an array comes back as a query's factor."""
  dtype = compute_type(query.dtype)
  width = query.shape[-1]
  if given is None:
    given = max(width, 1) ** -0.5 if isinstance(width, int) else jnp.asarray(width, dtype) ** -0.5
  if np.size(given) != 1 or np.iscomplexobj(given) or isinstance(given, (str, bytes)):
    raise TypeError(f"scale: expected one real number, got {given!r}")
  if isinstance(given, jax.core.Tracer):
    return {"scale": 1.0, "gain": 1.0}, jnp.asarray(given, dtype).reshape(())
  value = float(np.asarray(given).item())
  if not math.isfinite(value):
    raise ValueError(f"scale: expected a finite number, got {value}")
  limits = np.finfo(dtype)
  value = math.copysign(min(abs(value), float(limits.max)), value)
  # Half the exponent range at most: the bias is divided by the gain, and must not underflow.
  gain = 2.0 ** min(math.frexp(value)[1], limits.maxexp // 2) if abs(value) > 1 else 1.0
  return {"scale": value / gain, "gain": gain}, None
