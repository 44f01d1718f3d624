"""What each function and its gradient cost under `jit`, as a multiple of jax.nn's."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import tqdm

import jax_ext
from benchmarks import report, timing
from tests.support.activation_oracle import DEFINITIONS, function_in

REDUCTIONS = ("softmax", "log_softmax", "logsumexp", "logmeanexp", "standardize")


def _contender(module: Any, name: str, gradient: bool) -> timing.Contender:
  random = np.random.default_rng(0)
  if name == "one_hot":
    return timing.jitted(lambda x: module.one_hot(x, 1000), random.integers(1000, size=1000))
  function: Callable[..., jax.Array] = function_in(module, name)
  if name in REDUCTIONS:
    function = functools.partial(function, axis=-1)
  x = 2 * random.standard_normal((1000, 1000), np.float32)
  x = np.abs(x) + 0.1 if name == "log1mexp" else x
  if not gradient:
    return timing.jitted(function, x)
  cotangent = random.standard_normal(jax.eval_shape(function, x).shape, np.float32)
  return timing.jitted(lambda x, cotangent: jax.vjp(function, x)[1](cotangent), x, cotangent)


def _cells(name: str, gradient: bool, rounds: int) -> list[str]:
  if gradient and name == "one_hot":
    return ["", ""]
  pair = {"ours": _contender(jax_ext.nn, name, gradient), "jax": _contender(jax.nn, name, gradient)}
  timing.check_agreement(pair, 1e-4)
  # Both use one thread pool, so they can alternate call by call and meet the same noise.
  seconds: dict[str, list[float]] = {"ours": [], "jax": []}
  for _ in range(40 * rounds):
    for who, contender in pair.items():
      start = time.perf_counter()
      contender.run()
      seconds[who].append(time.perf_counter() - start)
  ours, theirs = map(statistics.median, seconds.values())
  return [report.milliseconds(ours), f"{ours / theirs:.2f}×"]


def tables(rounds: int) -> Iterator[str]:
  names = [*DEFINITIONS, "glu", *REDUCTIONS, "one_hot"]
  lines = [
    [name, *_cells(name, False, rounds), *_cells(name, True, rounds)]
    for name in tqdm.tqdm(names, "activations", leave=False, disable=None)
  ]
  header = ["a million float32 elements", "value, ms", "cost", "gradient, ms", "cost"]
  yield report.markdown(header, lines)
