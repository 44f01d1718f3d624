"""Simulates a call on more threads than the machine has.

The kernels divide their work for that many, but run every task on one thread and time it. The
schedule is then replayed by the rules of `Team`, with the costs below. Everything outside the
tasks, such as JAX's dispatch and XLA's own operations, counts as serial.

Every task ran on the same core. So the replay misses the gain from more cores' caches, and the cost
of moving data between them.
"""

import contextlib
import heapq
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.timing import Contender
from jaxlib_ext import _cpu

# In seconds.
ASKING = 1.5e-6  # The caller's time, for each worker that it asks the pool for.
WAKING = 10e-6  # From then until the worker starts.
BARRIER, BARRIER_FOR_EACH = 0.5e-6, 0.1e-6  # The end of a phase, and more for each worker.
BANDWIDTH = 200e9  # In bytes a second, for all threads together.
COSTS = (
  f"Asking for a worker takes {ASKING * 1e6:g} µs, and it starts {WAKING * 1e6:g} µs later. A "
  f"barrier takes {BARRIER * 1e6:g} µs and {BARRIER_FOR_EACH * 1e6:g} µs for each thread. The "
  f"kernels' operands and results pass once through a memory of {BANDWIDTH / 1e9:g} GB/s."
)


class Run(NamedTuple):
  workers: int
  seconds: np.ndarray  # (phases, tasks)
  prerequisites: Sequence[tuple[int, int]]  # Of each task, if they run in order.
  groups: int = 1  # Each has an equal share of the tasks, and phases of its own.


class Schedule(NamedTuple):
  runs: Sequence[Run]
  serial_seconds: float
  bytes: int


@contextlib.contextmanager
def pool_of(threads: int) -> Iterator[None]:
  _cpu.assume_pool_size(threads)
  try:
    yield
  finally:
    _cpu.assume_pool_size(0)


def record_once(contender: Contender, threads: int) -> Schedule:
  with pool_of(threads):
    _cpu.start_recording()
    try:
      start = time.perf_counter()
      contender.run()
      seconds = time.perf_counter() - start
    finally:
      moved, recorded = _cpu.stop_recording()
  runs = [
    Run(workers, np.reshape(times, (phases, -1)), prerequisites, groups)
    for workers, phases, times, prerequisites, groups in recorded
  ]
  return Schedule(runs, seconds - sum(run.seconds.sum() for run in runs), moved)


def least(repeats: Sequence[Schedule]) -> Schedule:
  """Each task's least time. An interruption of one task would otherwise hold up its whole phase."""
  runs = [
    own[0]._replace(seconds=np.min([run.seconds for run in own], 0))
    for own in zip(*(each.runs for each in repeats), strict=True)
  ]
  return Schedule(runs, min(each.serial_seconds for each in repeats), repeats[0].bytes)


def _phase(free: list[float], seconds: Sequence[float]) -> float:
  """When it ends. Each worker takes its own tasks, and then those of the next that has any."""
  workers, end = len(free), 0.0
  queues = [deque(seconds[worker::workers]) for worker in range(workers)]
  waiting = sorted((when, worker) for worker, when in enumerate(free))
  for _ in seconds:
    when, worker = waiting[0]
    queue = next(own for turn in range(workers) if (own := queues[(worker + turn) % workers]))
    when += queue.popleft()
    heapq.heapreplace(waiting, (when, worker))
    end = max(end, when)
  return end


def _in_order(free: list[float], run: Run) -> float:
  ends: list[float] = []
  heapq.heapify(free)
  for seconds, earlier in zip(run.seconds[0], run.prerequisites, strict=True):
    ends.append(max([free[0], *(ends[task] + BARRIER for task in earlier if task >= 0)]) + seconds)
    heapq.heapreplace(free, ends[-1])
  return max(ends)


def _groups(run: Run) -> list[Run]:
  workers = max(run.workers // run.groups, 1)
  return [Run(workers, seconds, ()) for seconds in np.split(run.seconds, run.groups, 1)]


def _run(run: Run) -> float:
  if run.groups > 1:  # A leader for each runs it as one task.
    seconds = np.array([list(map(_run, _groups(run)))])
    return _run(Run(min(run.workers, run.groups), seconds, ()))
  if run.workers == 1:
    return float(run.seconds.sum())
  free = [(run.workers - 1) * ASKING, *(ASKING * each + WAKING for each in range(1, run.workers))]
  barrier = BARRIER + BARRIER_FOR_EACH * run.workers
  if run.prerequisites:
    return _in_order(free, run) + barrier
  end = 0.0
  for seconds in run.seconds.tolist():
    end = _phase([max(end, when) for when in free], seconds) + barrier
  return end


def replay(schedule: Schedule) -> float:
  """The call's seconds."""
  in_kernels = max(sum(map(_run, schedule.runs)), schedule.bytes / BANDWIDTH)
  return schedule.serial_seconds + in_kernels


def bound(schedule: Schedule) -> float:
  """The seconds with a thread for every task: the longest chain of steps, and what is serial."""
  phased = (run for run in schedule.runs if not run.prerequisites)
  ordered = (run for run in schedule.runs if run.prerequisites)
  longest = sum(
    max(group.seconds.max(1).sum() for group in _groups(run)) + BARRIER * len(run.seconds)
    for run in phased
  )
  longest += sum(_in_order([0.0] * run.seconds.size, run) for run in ordered)
  return schedule.serial_seconds + longest
