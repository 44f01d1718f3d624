"""What attention's options cost, each beside the nearest call without it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import tqdm

from benchmarks import report, timing
from benchmarks.attention_peers import Shape, in_jax
from jax_ext import nn

Pair = tuple[timing.Contender, timing.Contender]


def _call(inputs: list[np.ndarray], training: bool, **options: Any) -> timing.Contender:
  return in_jax(functools.partial(nn.dot_product_attention, **options), inputs, training)


def _packed(training: bool) -> Pair:
  apart = Shape("", 8, 512, 512, 12, 12, 64).inputs()
  ids = np.arange(4096)[None] // 512
  segments = {"query_segment_ids": ids, "key_value_segment_ids": ids}
  packed = _call([x.reshape(1, 4096, 12, 64) for x in apart], training, is_causal=True, **segments)
  pair = (
    timing.Contender(packed.run, lambda r: [x.reshape(apart[0].shape) for x in jax.tree.leaves(r)]),
    _call(apart, training, is_causal=True),
  )
  timing.check_agreement(dict(zip(("packed", "apart"), pair, strict=True)), 1e-5)
  return pair


def _cache() -> Pair:
  def step(query: Any, key: Any, value: Any, offset: Any) -> jax.Array:
    return nn.dot_product_attention(query, key, value, is_causal=True, query_offset=offset)

  inputs = jax.device_put(Shape("", 4, 1, 4096, 32, 8, 128).inputs()[:3])
  return timing.jitted(step, *inputs, 511), timing.jitted(step, *inputs, 4095)


def _pages() -> Pair:
  query, *cache, _ = Shape("", 4, 1, 4096, 32, 8, 128).inputs()
  table = np.random.default_rng(0).permutation(1024).reshape(4, 256)
  pools = [x.reshape(1024, 16, 8, 128)[np.argsort(table.ravel())] for x in cache]
  pair = (
    timing.jitted(nn.paged_attention, query, *pools, table, np.full(4, 4096)),
    timing.jitted(nn.dot_product_attention, query, *cache),
  )
  timing.check_agreement(dict(zip(("paged", "contiguous"), pair, strict=True)), 1e-5)
  return pair


def _training_with(**options: Any) -> Pair:
  inputs = Shape("", 1, 1024, 1024, 12, 12, 64).inputs()
  return _call(inputs, True, is_causal=True, **options), _call(inputs, True, is_causal=True)


def _relative(batch: int, length: int) -> Pair:
  """The table is differentiated too."""
  *heads, cotangent = Shape("", batch, length, length, 8, 8, 64).inputs()
  table = np.random.default_rng(0).standard_normal((8, 257), np.float32)

  def step(arrays: Any, cotangent: Any) -> Any:
    y, pullback = jax.vjp(lambda x: nn.dot_product_attention(*x[:3], relative_bias=x[3]), arrays)
    return y, pullback(cotangent)

  return tuple(timing.jitted(step, [*heads, each], cotangent) for each in (table, None))


def tables(rounds: int) -> Iterator[str]:
  per_head = np.linspace(0.01, 0.5, 12)
  rows = {
    "8 documents packed in 4,096 tokens, over 8 apart: forward": lambda: _packed(False),
    "the same, training step": lambda: _packed(True),
    "decode with the cache one-eighth full, over full": _cache,
    "decode from shuffled pages of 16, over contiguous": _pages,
    "gpt2 training step with dropout": lambda: _training_with(
      dropout_rate=0.1, dropout_key=jax.random.key(0)
    ),
    "with a soft cap": lambda: _training_with(logits_soft_cap=30.0),
    "with ALiBi and sinks": lambda: _training_with(alibi_slopes=per_head, sinks=per_head),
    "training step with T5's bias, 8 heads: 8 × 128 tokens": lambda: _relative(8, 128),
    "the same, 2 × 512": lambda: _relative(2, 512),
    "the same, 1 × 4,096": lambda: _relative(1, 4096),
    'gpt2 training step with `implementation="blockwise"`': lambda: _training_with(
      implementation="blockwise"
    ),
  }
  lines = []
  for name, make in tqdm.tqdm(rows.items(), "options", leave=False, disable=None):
    seconds = timing.race(dict(zip(("with", "without"), make(), strict=True)), rounds, None)
    ratio = seconds["with"] / seconds["without"]
    lines.append([name, *map(report.milliseconds, seconds.values()), f"{ratio:.2f}×"])
  yield report.markdown(["option", "with, ms", "without, ms", "cost"], lines)
