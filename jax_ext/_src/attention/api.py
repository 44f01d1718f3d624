"""The public attention function."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ext._src import checks, fused
from jax_ext._src.attention import arguments
from jax_ext._src.attention.operation import Attention
from jax_ext._src.operation import Arrays


def dot_product_attention(
  query: ArrayLike,
  key: ArrayLike,
  value: ArrayLike,
  bias: ArrayLike | None = None,
  mask: ArrayLike | None = None,
  *,
  scale: float | jax.Array | None = None,
  is_causal: bool = False,
  query_seq_lengths: ArrayLike | None = None,
  key_value_seq_lengths: ArrayLike | None = None,
  local_window_size: int | tuple[int, int] | None = None,
  implementation: str | None = None,
  return_residual: bool = False,
) -> Any:
  """Computes `softmax(scale * query @ key.T + bias) @ value` for each head.

  In the shapes, B is the batch, T and S count queries and keys, N and K count query heads and key
  heads, and H and V are widths. The batch axis may be left out.

  A key that the mask, causality, the window, a length or a bias of `-inf` hides from a query has no
  effect on it, whatever it holds. A query that sees no key gives zeros and has zero gradients.

  Args:
    query: `(B, T, N, H)`.
    key: `(B, S, K, H)`, where K divides N. Each key head serves N / K consecutive query heads.
    value: `(B, S, K, V)`.
    bias: added to the logits; broadcasts to `(B, N, T, S)`.
    mask: boolean, True where a query may see a key; broadcasts to `(B, N, T, S)`.
    scale: any finite number. The default is `1 / sqrt(H)`.
    is_causal: whether query `i` sees only the keys up to `i`.
    query_seq_lengths: `(B,)` integers; later queries are padding. NumPy values and lists must lie
      in `0..T`, and JAX arrays are clamped to it.
    key_value_seq_lengths: the same for keys and values, in `0..S`.
    local_window_size: `(left, right)`, or one number for both: query `i` sees the keys from
      `i - left` to `i + right`.
    implementation: `None` for the best on the platform, `"cpu"` for the fused CPU kernels, or
      `"xla"` for plain JAX. A named one that cannot serve the call raises `ValueError`.
    return_residual: whether to return the logits' log-sum-exp too.

  Returns:
    The output, `(B, T, N, V)`, in the query's type. With `return_residual`, a pair of it and the
    differentiable log-sum-exp, `(B, T, N)`, in float32 (float64 for float64 inputs).

  Example:
    >>> import jax.numpy as jnp
    >>> from jax_ext import nn
    >>> zeros = jnp.zeros((3, 1, 1))
    >>> value = jnp.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
    >>> nn.dot_product_attention(zeros, zeros, value, is_causal=True).ravel().tolist()
    [1.0, 1.5, 3.0]
  """
  operands = arguments.heads(query, key, value)
  unbatched = np.ndim(query) == 3
  query, key = operands["query"], operands["key"]
  if bias is not None:
    operands["bias"] = arguments.bias(bias, query, key)
  if mask is not None:
    operands["mask"] = arguments.mask(mask, query, key)
  if query_seq_lengths is not None:
    operands["query_lengths"] = arguments.lengths("query_seq_lengths", query_seq_lengths, query)
  if key_value_seq_lengths is not None:
    operands["key_lengths"] = arguments.lengths("key_value_seq_lengths", key_value_seq_lengths, key)
  window, traced_window = arguments.window(local_window_size, query)
  if checks.flag("is_causal", is_causal):
    window["right_window"] = 0
  static_scale, traced_scale = arguments.scale(scale, query)
  problem = Attention(
    **static_scale,
    **window,
    return_residual=checks.flag("return_residual", return_residual),
    implementation=checks.implementation(implementation),
  )
  return _dot_product_attention(problem, unbatched, operands | traced_window, traced_scale)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dot_product_attention(
  problem: Attention, unbatched: bool, operands: Arrays, traced_scale: jax.Array | None
) -> Any:
  query = operands["query"]
  if traced_scale is not None:
    operands = {**operands, "query": query.astype(traced_scale.dtype) * traced_scale}
  results = fused.run(problem, operands)
  if unbatched:
    results = {name: result[0] for name, result in results.items()}
  output = results["output"].astype(query.dtype)
  return (output, results["log_sum_exp"]) if problem.return_residual else output
