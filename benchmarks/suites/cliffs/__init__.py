"""Looks for calls that are slower than plain JAX, at the far ends of every size.

Each case is timed in value, gradient, forward mode and a Hessian-vector product, with respect to
all of its floating arrays. The cost is our time over that of the fastest plain way.
"""

import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks import report, timing
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.suites.cliffs import activations, attention, recurrent
from benchmarks.suites.cliffs.case import MODES, Case

FAMILIES = {"activation": activations, "attention": attention, "recurrent": recurrent}
_LIMIT = 1.25
_CLEARLY_UNDER = 1.1  # After a first look, only higher costs are timed at length.
_SECONDS_FOR_A_LOOK, _SECONDS_FOR_A_ROUND = 0.02, 0.06


def _cost(ways: Sequence[timing.Contender], settings: Settings) -> float:
  def measured(calls: int, seconds: float) -> float:
    ours, *others = map(statistics.median, timing.alternate(ways, calls, seconds))
    return ours / min(others)

  if settings.tiny:
    return measured(1, 0)
  if (cost := measured(4, _SECONDS_FOR_A_LOOK)) <= _CLEARLY_UNDER:
    return cost
  return measured(2 * settings.rounds, settings.rounds * _SECONDS_FOR_A_ROUND)


def _costs(case: Case, modes: Sequence[str], settings: Settings) -> dict[str, float]:
  directions = jax.tree.map(lambda x: np.cos(3 * np.asarray(x)), case.arrays)
  point = jax.device_put((case.arrays, directions))

  def checked_ways(mode: str) -> list[timing.Contender]:
    ways = {
      f"{case.name}, {mode}, way {index}": timing.jitted(
        functools.partial(MODES[mode], function), *point
      )
      for index, function in enumerate((case.ours, *case.plain))
    }
    timing.check_agreement(ways, 2e-3)
    return list(ways.values())

  # Compiling takes most of the time, so the modes compile side by side, before any is timed.
  with ThreadPoolExecutor(os.cpu_count()) as pool:
    ready = list(pool.map(checked_ways, modes))
  return {mode: _cost(ways, settings) for mode, ways in zip(modes, ready, strict=True)}


def tables(settings: Settings) -> Iterator[str]:
  for name, family in FAMILIES.items():
    lines, costs = [], []
    for index, case in enumerate(progress(family.cases(settings), name)):
      # A tiny run's cases take the modes in turn.
      modes = settings.pick(case.modes, [case.modes[index % len(case.modes)]])
      own = _costs(case, modes, settings)
      lines.append([case.name, *(f"{own[mode]:.2f}×" if mode in own else "" for mode in MODES)])
      costs += own.values()
      if not settings.tiny:
        jax.clear_caches()  # Thousands of programs would fill the memory.
    yield report.markdown([f"{name} cliffs", *MODES], lines)
    yield (
      f"Of {len(costs)} costs, {sum(cost > _LIMIT for cost in costs)} exceed {_LIMIT}×. The worst "
      f"is {max(costs):.2f}×, and their geometric mean {statistics.geometric_mean(costs):.2f}×."
    )
