"""A user's program. It is never run: `ci/packages.sh` has mypy check it against an installed copy.

Each ignored line must be an error, or mypy reports the comment as unused.
"""

from typing import assert_type

import jax
import jax.numpy as jnp

import jax_ext
from jax_ext import nn, rnn
from jax_ext.nn import *  # noqa: F403

Pair = tuple[jax.Array, jax.Array]
Parts = dict[int, jax.Array]
x, key = jnp.ones((2, 3, 4, 8)), jax.random.key(0)

assert_type(relu(x), jax.Array)  # noqa: F405
assert_type(nn.standardize(nn.gelu(x), algorithm="fast"), jax.Array)
assert_type(nn.logsumexp(x, axis=1), jax.Array)
assert_type(nn.logsumexp(x, return_sign=True), Pair)
assert_type(nn.initializers.glorot_normal(in_axis=0), jax_ext.initializers.Initializer)
assert_type(jax_ext.initializers.variance_scaling(1.0, "fan_in", "uniform")(key, (2, 3)), jax.Array)
nn.standardize(x, algorithm="quick")  # type: ignore[arg-type]
jax_ext.initializers.he_normal(axis=0)  # type: ignore[call-arg]

assert_type(nn.dot_product_attention(x, x, x, is_causal=True, implementation="cpu"), jax.Array)
assert_type(part := nn.dot_product_attention(x, x, x, sinks=x, return_residual=True), Pair)
assert_type(nn.dot_product_attention(x, x, x, return_residual=bool(x.size)), jax.Array | Pair)
assert_type(nn.merge_attention(part, part), Pair)
assert_type(nn.paged_attention(x, x, x, x, x), jax.Array)
assert_type(nn.ring_attention(x, x, x, axis_name="s", return_residual=True), Pair)
nn.dot_product_attention(x, x, x, implementation="cudn")  # type: ignore[call-overload]
nn.dot_product_attention(x, x, x, causal=True)  # type: ignore[call-overload]


def cell(params: None, h: jax.Array, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
  return h + x, {"h": h}


weights = rnn.LSTM(2, 3).init(key)
assert_type(rnn.LSTM(2, 3)(weights, x), tuple[jax.Array, Pair])
assert_type(rnn.GRU(2, 3, implementation="xla")(weights, x, x), Pair)
assert_type(rnn.gru(x, None, weights, None, 2, 3, 1, 0.0, False), Pair)
assert_type(rnn.scan_cell(cell, None, x, x), tuple[dict[str, jax.Array], jax.Array])
assert_type(rnn.unpack_gru_weights(weights, 2, 3, 1, False), tuple[Parts, Parts, Parts, Parts])
layer, loaded = rnn.from_torch("model.npz")
assert_type(layer, rnn.LSTM | rnn.GRU | rnn.Elman)
assert_type(layer(loaded, x)[0], jax.Array)
rnn.GRU(2, 3, implementation="pallas")  # type: ignore[arg-type]
assert_type(nn.linear(x, nn.prepare_weights(x, jnp.int8)), jax.Array)
assert_type(rnn.GRU(2, 3).step(rnn.GRU(2, 3).prepare(weights), x), Pair)
assert_type(nn.linear_attention(x, x, x, implementation="chunked"), Pair)
rnn.linear_scan(x, x, implementation="blockwise")  # type: ignore[arg-type]

assert_type(jax_ext.explain(nn.relu, x).calls[0].backend, str)
jax_ext.default_implementation("fast")  # type: ignore[arg-type]
