"""Measures how the CPU kernels' speed follows the number of threads on this machine."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_ext._src import plugin
from jax_ext._src.attention.api import dot_product_attention
from jax_ext._src.linear_recurrence.api import linear_attention
from jax_ext._src.recurrent.layers import LSTM

_ROUNDS = 5


class _Case(NamedTuple):
  name: str
  function: Callable[..., jax.Array]
  shapes: Sequence[tuple[int, ...]]


def _cases(length: int) -> Iterator[_Case]:
  causal = functools.partial(dot_product_attention, is_causal=True, implementation="cpu")
  yield _Case("causal attention, 12 heads", causal, [(1, length, 12, 64)] * 3)
  yield _Case("causal attention, 1 head", causal, [(1, 4 * length, 1, 64)] * 3)
  layer = LSTM(256, 512, 2, implementation="cpu")
  shapes = (layer.num_params,), (32, length // 16, 256)
  yield _Case("LSTM, 2 layers of 512", lambda weights, x: layer(weights, x)[0], shapes)

  def delta_rule(query: jax.Array, key: jax.Array, value: jax.Array, beta: jax.Array) -> jax.Array:
    return linear_attention(query, key, value, beta=beta, implementation="cpu")[0]

  yield _Case("delta rule, 16 heads", delta_rule, [(1, length, 16, 128)] * 3 + [(1, length, 16)])


def _thread_counts() -> list[int]:
  cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
  return sorted({cores, *(2**power for power in range(cores.bit_length()))})


def _seconds(call: Callable[[], object], thread_counts: Sequence[int]) -> list[float]:
  """The counts take turns, so that they meet the same noise."""
  times: dict[int, list[float]] = {threads: [] for threads in thread_counts}
  try:
    for _ in range(1 + _ROUNDS):
      for threads, own in times.items():
        plugin.modules["cpu"].assume_pool_size(threads)
        start = time.perf_counter()
        jax.block_until_ready(call())
        own.append(time.perf_counter() - start)
  finally:
    plugin.modules["cpu"].assume_pool_size(0)
  return [statistics.median(own[1:]) for own in times.values()]  # The first round warms up.


def _training_step(function: Callable[..., jax.Array], *arrays: jax.Array) -> object:
  y, pullback = jax.vjp(function, *arrays)
  return pullback(y)


def run(length: int) -> int:
  """Prints a table, and returns the exit status."""
  if missing := plugin.why_missing("cpu"):
    print(f"FAILED: {missing}")
    return 1
  counts, random = _thread_counts(), np.random.default_rng(0)
  print("| work | pass | ms on 1 thread |", *(f"speed-up on {count} |" for count in counts[1:]))
  print("|---|---|", "--:|" * len(counts), sep="")
  for name, function, shapes in _cases(length):
    arrays = [random.uniform(-0.04, 0.04, shape).astype(np.float32) for shape in shapes]
    on_cpu = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
    training = functools.partial(_training_step, function)
    for stage, own in ("forward", jax.jit(function)), ("training", jax.jit(training)):
      alone, *shared = _seconds(functools.partial(own, *on_cpu), counts)
      speed_ups = (f"{alone / seconds:.1f}× |" for seconds in shared)
      print(f"| {name} | {stage} | {alone * 1e3:.1f} |", *speed_ups, flush=True)
  return 0
