"""The activations and reductions in `cliffs`, beside jax.nn's."""

import functools
from collections.abc import Iterator
from types import ModuleType

import jax
import numpy as np

import jax_ext
from benchmarks.settings import Settings
from benchmarks.suites.activations import REDUCTIONS
from benchmarks.suites.cliffs.case import Case
from tests.support.activation_oracle import DEFINITIONS, function_in

# A shape and the axis to reduce.
SLICES = (
  ((500_000, 2), -1),
  ((100_000, 10), -1),
  ((1000, 1000), -1),
  ((2, 500_000), 0),
  ((4, 250_000), -1),
)


def _along(shape: tuple[int, int], axis: int) -> str:
  return f"along {shape[axis]:,} of {shape[0]:,} × {shape[1]:,}"


def _weighted(module: ModuleType, axis: int, a: jax.Array, b: jax.Array) -> jax.Array:
  return module.logsumexp(a, axis, b)


def cases(settings: Settings) -> Iterator[Case]:
  random = np.random.default_rng(0)
  for name in settings.pick((*DEFINITIONS, "glu"), ("log1mexp",)):
    x = 2 * random.standard_normal(settings.pick((500, 1000), (5, 10)), np.float32)
    x = np.abs(x) + 0.1 if name == "log1mexp" else x
    yield Case(name, function_in(jax_ext.nn, name), [function_in(jax.nn, name)], (x,))
  for name in settings.pick(REDUCTIONS, ("standardize",)):
    for shape, axis in settings.pick(SLICES, (((5, 10), -1),)):
      # The variance of two elements is so uneven that only the stable form gets it right.
      stable = {"algorithm": "stable"} if name == "standardize" and shape[axis] == 2 else {}
      ours, theirs = (getattr(module, name) for module in (jax_ext.nn, jax.nn))
      yield Case(
        f"{name} {_along(shape, axis)}",
        functools.partial(ours, axis=axis),
        [functools.partial(theirs, axis=axis, **stable)],
        (2 * random.standard_normal(shape, np.float32),),
      )
  for shape, axis in settings.pick(SLICES, (((5, 10), -1),)):
    arrays = 2 * random.standard_normal(shape, np.float32), random.random(shape, np.float32) + 0.1
    ours, theirs = (functools.partial(_weighted, module, axis) for module in (jax_ext.nn, jax.nn))
    yield Case(f"weighted logsumexp {_along(shape, axis)}", ours, [theirs], arrays)
