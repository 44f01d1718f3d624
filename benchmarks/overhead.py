"""Calls so small that their fixed cost is nearly all, beside plain JAX."""

import functools
from collections.abc import Iterator

import jax

from benchmarks import attention_peers, recurrent_peers, report, timing
from jax_ext import nn


def _attention(queries: int, keys: int, heads: int, width: int) -> list[timing.Contender]:
  inputs = attention_peers.Shape("", 1, queries, keys, heads, heads, width).inputs()
  return [attention_peers.in_jax(m.dot_product_attention, inputs, False) for m in (nn, jax.nn)]


def _step(cell: str, inputs: int, hidden: int) -> list[timing.Contender]:
  problem = recurrent_peers.Problem(cell, recurrent_peers.Shape("", 1, 1, inputs, hidden, 1, 1))
  return [way(problem, False) for way in (recurrent_peers.in_jax_ext, recurrent_peers.in_scan)]


def tables(rounds: int) -> Iterator[str]:
  calls = {
    "attention, 4 tokens, 1 head of 8": functools.partial(_attention, 4, 4, 1, 8),
    "attention, 1 query, 32 keys, 4 heads of 32": functools.partial(_attention, 1, 32, 4, 32),
    "one LSTM step, 8 → 16": functools.partial(_step, "LSTM", 8, 16),
    "one LSTM step, 64 → 128": functools.partial(_step, "LSTM", 64, 128),
    "one GRU step, 64 → 128": functools.partial(_step, "GRU", 64, 128),
  }
  lines = []
  for name, make in calls.items():
    ours, plain = timing.race(dict(zip(("ours", "plain"), make(), strict=True)), rounds).values()
    lines.append([name, f"{ours * 1e6:.1f}", f"{plain * 1e6:.1f}", f"{plain / ours:.2f}×"])
  yield report.markdown(["under `jit`, µs", "jax_ext", "plain JAX", "speed-up"], lines)
