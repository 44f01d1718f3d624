"""How long a 24-layer transformer's training step takes to trace, lower and compile."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import tqdm

import jax_ext
from benchmarks import report

LAYERS, WIDTH, HEADS = 24, 256, 4


def _seconds(nn: Any) -> tuple[float, float]:
  def loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
    for weights in layers:
      normed = nn.standardize(x)
      heads = ((normed @ weights[i]).reshape(*x.shape[:2], HEADS, -1) for i in range(3))
      x += nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ weights[3]
      x += nn.gelu(nn.standardize(x) @ weights[4]) @ weights[5]
    return nn.log_softmax(x)[..., 0].mean()

  weights = [jax.ShapeDtypeStruct((6, WIDTH, WIDTH), jnp.float32)] * LAYERS
  jax.clear_caches()
  start = time.perf_counter()
  lowered = jax.jit(jax.grad(loss)).lower(
    weights, jax.ShapeDtypeStruct((2, 512, WIDTH), jnp.float32)
  )
  middle = time.perf_counter()
  lowered.compile()
  return middle - start, time.perf_counter() - middle


def tables(rounds: int) -> Iterator[str]:
  libraries = {"jax_ext": jax_ext.nn, "jax.nn": jax.nn}
  progress = tqdm.trange(min(rounds, 3), desc="compilation", leave=False, disable=None)
  runs = [{name: _seconds(nn) for name, nn in libraries.items()} for _ in progress]
  lines = []
  for name in libraries:
    tracing, compiling = map(statistics.median, zip(*(run[name] for run in runs), strict=True))
    lines.append(
      [name, *(f"{seconds:.2f}" for seconds in (tracing, compiling, tracing + compiling))]
    )
  yield report.markdown([f"{LAYERS} layers, seconds", "trace and lower", "compile", "total"], lines)
