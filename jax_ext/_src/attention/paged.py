"""The public function for attention over a cache of pages."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.attention import arguments, dispatch


def paged_attention(
  query: ArrayLike,
  key_pages: ArrayLike,
  value_pages: ArrayLike,
  page_table: ArrayLike,
  key_value_seq_lengths: ArrayLike,
  *,
  scale: float | jax.Array | None = None,
  is_causal: bool = True,
  query_offset: ArrayLike | None = None,
  query_seq_lengths: ArrayLike | None = None,
  key_value_starts: ArrayLike | None = None,
  local_window_size: int | tuple[int, int] | None = None,
  logits_soft_cap: float | None = None,
  alibi_slopes: ArrayLike | None = None,
  sinks: ArrayLike | None = None,
  implementation: str | None = None,
  return_residual: bool = False,
) -> Any:
  """`dot_product_attention` over keys and values that lie in a pool of pages. It has no gradient.

  Args:
    query: `(B, T, N, H)`.
    key_pages: `(pages, page_size, K, H)`.
    value_pages: `(pages, page_size, K, V)`.
    page_table: `(B, M)` integers: the pages that hold each row's keys, in order. An entry that is
      not a page of the pool, such as -1, hides those keys.
    key_value_seq_lengths: `(B,)`, how many keys each row has. Later slots may hold anything.
    is_causal: unlike in `dot_product_attention`, true by default.
    query_offset: by default, each row's last query is at its last key.

  The other arguments and the result are those of `dot_product_attention`.

  Example:
    >>> values = jnp.arange(6.0).reshape(3, 2, 1, 1)  # Pages [0, 1], [2, 3] and [4, 5].
    >>> query = jnp.zeros((1, 1, 1, 1))
    >>> nn.paged_attention(query, values, values, [[2, 0]], [3]).item()
    3.0
  """
  query = checks.floating_array("query", query)
  if query.ndim != 4:
    raise ValueError(f"query: expected shape (batch, length, heads, width), got {query.shape}")
  pools = {}
  for name, given in (("key_pages", key_pages), ("value_pages", value_pages)):
    pools[name] = pool = checks.floating_array(name, given)
    if pool.ndim != 4 or 0 in pool.shape[:2]:
      raise ValueError(f"{name}: expected shape (pages, page_size, heads, width), got {pool.shape}")
  arguments.check_heads(query, **pools, batch=None)
  table = checks.saturating_int32(checks.integer_array("page_table", page_table))
  if table.ndim != 2 or table.shape[0] != query.shape[0]:
    raise ValueError(
      f"page_table: expected shape ({query.shape[0]}, pages for a row), got {table.shape}"
    )

  page_size = pools["key_pages"].shape[1]
  checker = arguments.Checker(query, table.shape[1] * page_size)
  lengths = checker.lengths("key_value_seq_lengths", key_value_seq_lengths, checker.keys)
  if query_offset is None:
    queries: Any = query.shape[1]
    if query_seq_lengths is not None:
      queries = checker.lengths("query_seq_lengths", query_seq_lengths, queries).clip(0, queries)
    query_offset = lengths.clip(0, checker.keys) - queries

  operands = {
    "query": query,
    "key": pools["key_pages"],
    "value": pools["value_pages"],
    "page_table": table,
  }
  return dispatch.attend(
    checker,
    operands,
    page_size=page_size,
    scale=scale,
    is_causal=is_causal,
    query_offset=query_offset,
    query_seq_lengths=query_seq_lengths,
    key_value_seq_lengths=lengths,
    key_value_starts=key_value_starts,
    local_window_size=local_window_size,
    logits_soft_cap=logits_soft_cap,
    alibi_slopes=alibi_slopes,
    sinks=sinks,
    implementation=implementation,
    return_residual=return_residual,
  )
