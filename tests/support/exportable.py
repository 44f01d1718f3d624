"""Programs for `jax.export`, one for each operation. Each gives a result and its gradients.

The artefacts in exported/ stand for users' stored programs, and are never remade. A new target or
buffer gets a new program here, and its artefact from `python -m tests.support.exportable`.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext import nn, rnn

FOLDER = pathlib.Path(__file__).parents[1] / "exported"


def _attention(x, bias, per_head):
  ids = jnp.broadcast_to(jnp.arange(x.shape[1]) // 7, x.shape[:2])
  return nn.dot_product_attention(
    x,
    x[:, :, :1],
    jnp.cos(x[:, :, 1:]),
    bias,
    jnp.arange(x.shape[1]) != 3,
    is_causal=True,
    local_window_size=(5, 0),
    query_offset=1,
    key_value_seq_lengths=jnp.arange(x.shape[0]) + 8,
    query_segment_ids=ids,
    key_value_segment_ids=ids,
    logits_soft_cap=3.0,
    alibi_slopes=per_head,
    sinks=per_head,
    dropout_rate=0.25,
    dropout_key=jax.random.key(0),
  )


def _recurrent(layer):
  def run(x, weights):
    resets = jnp.broadcast_to(jnp.arange(x.shape[1]) == 4, x.shape[:2])
    return layer(weights, x, lengths=jnp.arange(x.shape[0]) + 6, resets=resets)[0]

  return run, ("b, t, 3", str(layer.num_params))


def _with_gradients(function, shapes):
  def program(*arrays):
    output, pullback = jax.vjp(function, *arrays)
    return output, pullback(jnp.sin(output))

  return program, shapes


def _paged(query, pages):
  table = jnp.broadcast_to(jnp.array([2, 0, -1]), (query.shape[0], 3))
  return nn.paged_attention(query, pages, jnp.cos(pages), table, jnp.arange(query.shape[0]) + 6)


def _linear(x, small):
  """Each linear recurrence in turn, and then attention with a relative bias."""
  timing = {"lengths": jnp.arange(x.shape[0]) + 6, "resets": x[..., 0] > 0.5}
  x = rnn.causal_conv(x, small, small[0], **timing)[0]
  x = rnn.selective_scan(x, x * x, -(small**2), x, x, **timing)[0]
  x = rnn.linear_scan(small[1], x, reverse=True, **timing)[0][:, :, None]
  x = nn.linear_attention(x, x, x, -(x**2), x[..., 0] ** 2, **timing)[0]
  return nn.dot_product_attention(x, x, x, relative_bias=small[:1])


def _prepared(x, weights):
  layer = rnn.GRU(3, 5)
  y = layer(layer.prepare(weights, "bfloat16"), x)[0]
  return nn.linear(y, nn.prepare_weights(weights.reshape(5, 30), "float16"), weights[:30])


def _quantized(x, weights):
  layer = rnn.GRU(3, 5)
  rounding = nn.prepare_weights(weights.reshape(3, 50), "int8", activations="int8")
  return layer(layer.prepare(weights, "int4"), x)[0], nn.linear(x, rounding)


def _cache_write(cache, rows):
  table = jnp.broadcast_to(jnp.array([2, -1, 0]), (1, 3))
  return nn.update_cache(cache, rows, 4), nn.update_pages(
    jnp.zeros((3, 1, 2, 4)), rows[:1], table, 1
  )


def _own_cell(x, weights):
  def cell(weights, h, x):
    h = jnp.tanh(nn.standardize(jnp.concatenate([x, h], -1) @ weights) * weights[0])
    return h, nn.softmax(h)

  state, lengths = jnp.zeros((x.shape[0], 48)), jnp.arange(x.shape[0]) + 6
  return rnn.scan_cell(cell, weights, state, x, lengths, reverse=True)[0]


PROGRAMS = {
  "scan_cell": _with_gradients(_own_cell, ("b, t, 32", "80, 48")),
  "kv_cache": (_cache_write, ("b, t, 2, 4", "b, 2, 2, 4")),
  "linear": _with_gradients(_linear, ("b, t, 3", "3, 3")),
  "prepared": (_prepared, ("b, t, 3", "150")),
  "quantized": (_quantized, ("b, t, 3", "150")),
  "attention": _with_gradients(_attention, ("b, t, 2, 4", "t, t", "2")),
  "paged_attention": (_paged, ("b, 1, 2, 4", "3, 4, 1, 4")),
  "lstm": _with_gradients(*_recurrent(rnn.LSTM(3, 4, 2, bidirectional=True, proj_size=2))),
  "gru": _with_gradients(*_recurrent(rnn.GRU(3, 4, 2))),
  "elman": _with_gradients(*_recurrent(rnn.Elman(3, 4, reverse=True, bias=False))),
}


def export(name):
  program, shapes = PROGRAMS[name]
  scope = jax.export.SymbolicScope()
  types = [
    jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), np.float32) for s in shapes
  ]
  return jax.export.export(jax.jit(program), disabled_checks=jax_ext.export_checks())(*types)


def inputs(name, batch, length):
  random, sizes = np.random.default_rng(0), {"b": batch, "t": length}
  shapes = [
    [int(sizes.get(size, size)) for size in shape.split(", ")] for shape in PROGRAMS[name][1]
  ]
  return [random.uniform(-0.7, 0.7, shape).astype(np.float32) for shape in shapes]


if __name__ == "__main__":
  jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths in the artefacts.
  for name in PROGRAMS:
    if not (path := FOLDER / f"{name}.bin").exists():
      path.write_bytes(export(name).serialize())
