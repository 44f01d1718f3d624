"""Simulated efficiency on 8, 16 and 64 threads, and a check of the simulation on those here."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks import machine, replay, report, timing
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.timing import Contender
from benchmarks.workloads import Workload, attention, dense, linear_recurrence, recurrent, stage
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.linear_recurrence import LinearRecurrence

_SIMULATED = 8, 16, 64
_LEAST_SECONDS = 0.02  # On one thread. A shorter call is mostly fixed costs on sixteen.
_FEW_HEADS = (
  Attention("one head, 4,096 tokens", 1, 4096, 4096, 1, 1, 64, causal=True),
  LinearRecurrence("delta", 1, 8192, (2, 128, 128)),
)
_SMALL = (
  Attention("attention, 64 tokens", 1, 64, 64, 8, 8, 32),
  Attention("attention, 256 tokens", 1, 256, 256, 4, 4, 64),
  recurrent.NAMED[0],
  recurrent.NAMED[1],
  dense.Dense(1, 576, 1536),
  dense.Dense(64, 576, 1536),
  linear_recurrence.ONE_STEP[0],
)


def _named() -> list[Attention | recurrent.Recurrent | LinearRecurrence]:
  layers = [
    replace(shape, cell=cell, name=f"{cell} {shape.name}")
    for cell in recurrent.CELLS
    for shape in recurrent.NAMED
    if shape.steps > 1
  ]
  return [*attention.NAMED, *layers, *linear_recurrence.NAMED, *_FEW_HEADS]


def _schedules(
  contender: Contender, counts: Sequence[int], settings: Settings
) -> dict[int, replay.Schedule]:
  rounds = [[replay.record_once(contender, n) for n in counts] for _ in range(settings.rounds)]
  return dict(zip(counts, map(replay.least, zip(*rounds, strict=True)), strict=True))


def _real_seconds(contender: Contender, threads: int, settings: Settings) -> float:
  """The least, as the replay takes each task's least."""
  with replay.pool_of(threads):
    return min(timing.alternate([contender], settings.rounds, 0)[0])


def _small_line(workload: Workload, settings: Settings) -> list[str]:
  contender = workload.ours()
  contender.run()
  schedules = _schedules(
    contender, (1, 2, *_SIMULATED), replace(settings, rounds=4 * settings.rounds)
  )
  return [workload.name, *(f"{replay.replay(each) * 1e6:.0f}" for each in schedules.values())]


def tables(settings: Settings) -> Iterator[str]:
  real_counts = sorted({1, min(2, machine.CORES)})
  lines = []
  errors: dict[int, list[float]] = {threads: [] for threads in real_counts}
  for shape in progress(settings.pick(_named(), attention.TINY[:1]), "many cores"):
    for training in (False, True) if getattr(shape, "queries", 2) > 1 else (False,):
      contender = replace(shape, training=training).ours()
      contender.run()
      real = {threads: _real_seconds(contender, threads, settings) for threads in real_counts}
      if real[1] < _LEAST_SECONDS and not settings.tiny:
        continue
      schedules = _schedules(contender, (*real_counts, *_SIMULATED), settings)
      seconds = {threads: replay.replay(each) for threads, each in schedules.items()}
      for threads in real_counts:
        errors[threads].append(seconds[threads] / real[threads])
      efficiencies = (f"{seconds[1] / seconds[n] / n:.0%}" for n in _SIMULATED)
      bound = f"{seconds[1] / replay.bound(schedules[max(_SIMULATED)]):.0f}×"
      name = f"{shape.name}, {stage(training)}"
      lines.append([name, report.milliseconds(seconds[1]), *efficiencies, bound])
  yield f"These figures are **simulated**. {replay.COSTS}"
  header = ["simulated efficiency", "ms on one thread", *(f"{n} threads" for n in _SIMULATED)]
  yield report.markdown([*header, "bound on the speed-up"], lines)

  lines = [
    [str(threads), *(f"{pick(own):.2f}×" for pick in (min, statistics.median, max))]
    for threads, own in errors.items()
  ]
  yield report.markdown(
    ["replayed time over real time, by threads", "least", "median", "most"], lines
  )

  lines = [_small_line(shape, settings) for shape in settings.pick(_SMALL, dense.TINY)]
  yield report.markdown(
    ["small calls, simulated µs, by threads", *map(str, (1, 2, *_SIMULATED))], lines
  )
