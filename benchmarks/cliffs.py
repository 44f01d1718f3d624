"""Looks for calls that are slower than plain JAX, at the far ends of every size.

Each case is timed in value, gradient, forward mode and a Hessian-vector product, with respect to
all of its floating arrays. The cost is our time over that of the fastest plain way.
"""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tqdm

from benchmarks import report, timing

Function = Callable[..., Any]
# Each has `cases()`.
FAMILIES = "activation_cliffs", "attention_cliffs", "recurrent_cliffs"
LIMIT = 1.25
_SECONDS_FOR_A_ROUND = 0.06


def _gradient(function: Function) -> Function:
  def loss(*arrays: Any) -> jax.Array:
    return sum((y * y * (1 + y)).sum() for y in jax.tree.leaves(function(*arrays)))

  return lambda *arrays: jax.grad(loss, range(len(arrays)))(*arrays)


# From a function to one of its arrays and of as many directions.
MODES: dict[str, Callable[[Function], Function]] = {
  "value": lambda f: lambda arrays, _: f(*arrays),
  "gradient": lambda f: lambda arrays, _: _gradient(f)(*arrays),
  "jvp": lambda f: lambda arrays, directions: jax.jvp(f, arrays, directions),
  "second": lambda f: lambda arrays, directions: jax.jvp(_gradient(f), arrays, directions)[1],
}


class Case(NamedTuple):
  name: str
  ours: Function
  plain: Sequence[Function]  # Ways to write it well.
  arrays: tuple[Any, ...]  # Pytrees of floats.
  modes: Sequence[str] = tuple(MODES)


def contenders(case: Case, mode: str) -> list[timing.Contender]:
  """Ours first. They are compiled, and agree."""
  arrays = tuple(case.arrays)
  directions = jax.tree.map(lambda x: jnp.cos(3 * x), arrays)
  found = [timing.jitted(MODES[mode](f), arrays, directions) for f in (case.ours, *case.plain)]
  timing.check_agreement({f"{case.name}, {mode}, way {i}": x for i, x in enumerate(found)}, 2e-3)
  return found


def seconds(ways: Sequence[timing.Contender], rounds: int) -> tuple[float, float]:
  """Ours and the best other's. All use one thread pool, so they alternate call by call."""
  times: list[list[float]] = [[] for _ in ways]
  end = time.perf_counter() + rounds * _SECONDS_FOR_A_ROUND
  while len(times[0]) < rounds or time.perf_counter() < end:
    for way, own in zip(ways, times, strict=True):
      start = time.perf_counter()
      way.run()
      own.append(time.perf_counter() - start)
  ours, *others = map(statistics.median, times)
  return ours, min(others)


def tables(rounds: int) -> Iterator[str]:
  for family in FAMILIES:
    lines, costs = [], []
    cases = importlib.import_module(f"benchmarks.{family}").cases()
    for case in tqdm.tqdm(cases, family, leave=False, disable=None):
      pairs = {mode: seconds(contenders(case, mode), rounds) for mode in case.modes}
      own = {mode: ours / plain for mode, (ours, plain) in pairs.items()}
      lines.append([case.name, *(f"{own[m]:.2f}×" if m in own else "" for m in MODES)])
      costs += own.values()
      jax.clear_caches()
    yield report.markdown([family.replace("_", " "), *MODES], lines)
    yield (
      f"Of {len(costs)} costs, {sum(cost > LIMIT for cost in costs)} exceed {LIMIT}×. The worst is "
      f"{max(costs):.2f}×, and their geometric mean {statistics.geometric_mean(costs):.2f}×."
    )
