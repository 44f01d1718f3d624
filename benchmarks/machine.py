"""Measures the limits of this machine: multiply-adds and memory bandwidth, on all its cores."""

import concurrent.futures
import functools
import os
import pathlib
import platform
import re
import time
from collections.abc import Callable

import numpy as np

import jax_ext  # noqa: F401  It applies JAX_EXT_CPU_ISA.
from jaxlib_ext import _cpu

_ALLOWED = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
CORES = len(_ALLOWED) or os.cpu_count() or 1


def rates(work: Callable[[int], int]) -> list[float]:
  """How much `work(core)` gets done in a second when every core runs it, in several tries."""
  found = []

  def pinned(core: int) -> int:
    if _ALLOWED:  # Left to itself, Linux may keep all these short bursts on one core.
      os.sched_setaffinity(0, [_ALLOWED[core]])
    return work(core)

  with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
    for _ in range(30):
      start = time.perf_counter()
      done = sum(pool.map(pinned, range(CORES)))
      found.append(done / (time.perf_counter() - start))
  return found


@functools.cache
def peak_flops() -> float:
  best = 0.0
  for _ in range(10):  # A virtual machine's cores may share one real core for seconds on end.
    best = max(best, *rates(lambda _: _cpu.spin_multiply_adds(10_000_000)))
    time.sleep(1)
  return 2 * best


def read_rates(parts: np.ndarray) -> list[float]:
  """Bytes a second, with each core reading its part in order."""

  def read(core: int) -> int:
    parts[core].max()
    return parts[core].nbytes

  return rates(read)


@functools.cache
def read_bandwidth() -> float:
  return max(read_rates(np.ones((CORES, 2**28 // CORES), np.int32)))


def name() -> str:
  details = pathlib.Path("/proc/cpuinfo")
  model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
  return f"{model[1] if model else platform.machine()}, {CORES} cores, {_cpu.instruction_set()}"


def describe() -> str:
  peak, bandwidth = peak_flops() / 1e9, read_bandwidth() / 1e9
  return f"{name()}; peak {peak:.0f} GFLOP/s in float32, reads {bandwidth:.0f} GB/s"
