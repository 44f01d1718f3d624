"""What the simplest loops reach in a typical try. The limits are the best tries of such loops."""

import statistics
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from benchmarks import machine, report
from jaxlib_ext import _cpu


def tables(rounds: int) -> Iterator[str]:
  cache = np.asarray(jnp.ones((machine.CORES, 2**25 // machine.CORES), jnp.int32))
  multiply_adds = machine.peak_flops() / 2
  loops = {
    "multiply-adds on registers": (
      lambda: machine.rates(lambda _: _cpu.spin_multiply_adds(10_000_000)),
      multiply_adds,
    ),
    "the microkernel, on operands in the first-level cache": (
      lambda: machine.rates(lambda _: _cpu.spin_products(20_000)),
      multiply_adds,
    ),
    "reading a JAX array of 128 MiB in order": (
      lambda: machine.read_rates(cache),
      machine.read_bandwidth(),
    ),
  }
  lines = [
    [name, f"{statistics.median(x for _ in range(rounds) for x in measure()) / limit:.0%}"]
    for name, (measure, limit) in loops.items()
  ]
  yield report.markdown(["on all cores, median", "of limit"], lines)
