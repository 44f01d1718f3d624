"""XLA's cuDNN attention calls in plain JAX, for machines with no GPU.

It reads what XLA would read, refuses what cuDNN refuses, rounds the weights as cuDNN does, and
gives NaN wherever cuDNN promises nothing.
"""

import json
import re
from unittest import mock

import jax
import jax.numpy as jnp

from jax_ext._src.attention import cudnn

_ffi_call = jax.ffi.ffi_call


def _wide(array):
  return array.astype(jnp.float32)


def _run(fields, has_bias, backward, results, arguments):
  query, key, value, *rest = arguments
  log_sum_exp, d_output = (rest.pop(0), rest.pop(0)) if backward else (None, None)
  bias = rest.pop(0) if has_bias else None
  output = rest.pop(0) if backward else None
  (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
  window, masks = fields["sliding_window_length"], fields["mask_type"].split("_")

  assert len(rest) == 2 * ("PADDING" in masks)
  assert fields["intermediate_tensor_shape"]["dimensions"] == [batch, heads, queries, keys]
  assert key.shape == value.shape == (batch, keys, key_heads, width) and width % 8 == 0
  assert {x.dtype for x in (key, value, bias, output, d_output) if x is not None} == {query.dtype}
  assert fields["fmha_scale"] > 0 and not (backward and queries == keys == 1)
  assert not window or ("CAUSAL" in masks and queries <= keys)
  if has_bias:
    assert bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads)
    assert bias.shape[2:] == (queries, keys) and queries % 2 == keys % 2 == 0

  t, s = jnp.arange(queries)[None, None, :, None], jnp.arange(keys)[None, None, None, :]
  ends = [x[:, None, None, None] for x in rest] or [queries, keys]
  real_queries, real_keys = t < ends[0], s < ends[1]
  visible = real_queries & real_keys & (s <= t if "CAUSAL" in masks else True)
  visible &= s > t - window if window else True
  q, k, v = (_wide(x).repeat(heads // x.shape[2], 2).swapaxes(1, 2) for x in (query, key, value))
  logits = q @ k.mT * fields["fmha_scale"] + (_wide(bias) if has_bias else 0)
  # An empty row among the real ones, or an empty sequence, spoils what it touches.
  spoiled = (real_queries & ~visible.any(-1, keepdims=True)) | (ends[0] < 1) | (ends[1] < 1)
  logits = jnp.where(spoiled, jnp.nan, jnp.where(visible, logits, -jnp.inf))

  def rounded(x):
    return _wide(x.astype(query.dtype))

  if not backward:
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    found = [rounded(jnp.exp(logits - total)) @ v, total]
    found = [jnp.where(real_queries, x, jnp.nan) for x in found]
    return [found[0], found[1][..., 0]][: len(results) - 1]

  d_o, o = (_wide(x).swapaxes(1, 2) for x in (d_output, output))
  weights = jnp.exp(logits - log_sum_exp[..., None])
  d_logits = weights * (d_o @ v.mT - (d_o * o).sum(-1, keepdims=True))
  d_products = rounded(d_logits) * fields["fmha_scale"]

  def per_key_head(x):
    return jnp.where(real_keys.mT, x.reshape(batch, key_heads, -1, keys, width).sum(2), jnp.nan)

  found = [jnp.where(real_queries, d_products @ k, jnp.nan), per_key_head(d_products.mT @ q)]
  found.append(per_key_head(rounded(weights).mT @ d_o))
  if len(results) == 5:
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1]
    found.append(jnp.where(visible, d_logits, jnp.nan).sum(shared, keepdims=True))
  return found


def _call(target, results, **options):
  if not (name := re.fullmatch(r"__cudnn\$fmha(ScaleBias)?Softmax(Backward)?", target)):
    return _ffi_call(target, results, **options)
  fields = json.loads(options["legacy_backend_config"])["cudnn_fmha_backend_config"]

  def call(*arguments):
    found = _run(fields, bool(name[1]), bool(name[2]), results, arguments)
    assert [x.shape for x in found] == [x.shape for x in results[:-1]]
    return [x.astype(shape.dtype) for x, shape in zip(found, results, strict=False)] + [None]

  return call


def serve_cudnn_on_the_cpu(test):
  test.enter_context(mock.patch.object(cudnn.Cudnn, "runs_on", return_value=True))
  test.enter_context(mock.patch.object(jax.ffi, "ffi_call", _call))
