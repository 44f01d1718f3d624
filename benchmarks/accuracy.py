"""The activations' worst float32 errors beside jax.nn's, measured against mpmath."""

from collections.abc import Iterator

import jax
import tqdm

import jax_ext
from benchmarks import report
from tests.support import activation_oracle as oracle


def _text(units: float) -> str:
  return (
    "NaN or inf" if units == float("inf") else f"{units:.1f}" if units < 1e3 else f"{units:.0e}"
  )


def tables(rounds: int) -> Iterator[str]:
  points = oracle.sample_points(200 * rounds)
  lines = [
    [name]
    + [
      _text(max(oracle.errors(module, name, order, points)).scaled)
      for order in (0, 1)
      for module in (jax_ext.nn, jax.nn)
    ]
    for name in tqdm.tqdm(oracle.DEFINITIONS, "accuracy", leave=False, disable=None)
  ]
  header = [f"worst of {len(points)} points", "value", "jax.nn's", "derivative", "jax.nn's"]
  yield report.markdown(header, lines)
