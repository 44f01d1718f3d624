"""Attention with the arguments that Flax's layers pass to their `attention_fn`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen.dtypes import promote_dtype

from jax_ext._src import checks
from jax_ext._src.attention import dispatch


def attention_fn(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  bias: jax.Array | None = None,
  mask: jax.Array | None = None,
  broadcast_dropout: bool = True,
  dropout_rng: jax.Array | None = None,
  dropout_rate: float = 0.0,
  deterministic: bool = False,
  dtype: Any = None,
  precision: Any = None,
  module: Any = None,
  force_fp32_for_softmax: bool = False,
  einsum_dot_general: Any = None,
  qk_attn_weights_einsum: Any = None,
  attn_weights_value_einsum: Any = None,
  *,
  is_causal: bool = False,
  implementation: str | None = None,
) -> jax.Array:
  """Fused attention for the `attention_fn` of Linen's and NNX's `MultiHeadAttention`.

  The arguments mean what they do in Flax's `dot_product_attention`. `query` is `(*batch, T, N, H)`,
  `key` and `value` are `(*batch, S, K, H)`, and the result is like the query. `mask` may be of any
  type, and broadcasts to `(*batch, N, T, S)`.

  A query that sees no key gives zeros, and a key drops other weights than it does in Flax. The
  softmax is always in float32 or wider. Sowing the weights, with `module`, forms the T × S array
  beside the fused call. Custom einsums cannot be fused, and raise `ValueError`.

  >>> layer = linen.MultiHeadAttention(num_heads=2, attention_fn=jax_ext.flax.attention_fn)
  >>> layer.init_with_output(jax.random.key(0), jnp.ones((4, 7, 6)))[0].shape
  (4, 7, 6)
  """
  del force_fp32_for_softmax
  for name, einsum in (
    ("einsum_dot_general", einsum_dot_general),
    ("qk_attn_weights_einsum", qk_attn_weights_einsum),
    ("attn_weights_value_einsum", attn_weights_value_einsum),
  ):
    if einsum is not None:
      raise ValueError(f"{name}: expected None, because the products are fused, got {einsum!r}")
  query, key, value = promote_dtype(query, key, value, dtype=dtype)
  mask = None if mask is None else checks.as_array("mask", mask).astype(bool)
  if module is not None:
    _sow_weights(module, query, key, bias, mask, is_causal, precision)
  return dispatch.attend_to_arrays(
    query,
    key,
    value,
    bias=bias,
    mask=mask,
    is_causal=is_causal,
    dropout_rate=0.0
    if dropout_rate == 0 or checks.flag("deterministic", deterministic)
    else dropout_rate,
    dropout_key=dropout_rng,
    shared_dropout=checks.flag("broadcast_dropout", broadcast_dropout),
    precision=precision,
    implementation=implementation,
  )


def _sow_weights(
  module: Any, query: Any, key: Any, bias: Any, mask: Any, is_causal: bool, precision: Any
) -> None:
  if is_causal:
    causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
    mask = causal if mask is None else mask & jax.lax.broadcast_to_rank(causal, mask.ndim)
  library: Any = nnx.nn.attention if isinstance(module, nnx.Module) else linen
  library.dot_product_attention_weights(query, key, bias, mask, precision=precision, module=module)
