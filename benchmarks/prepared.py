"""Recurrent layers on prepared weights: in float32 beside the peers, and in fewer bits."""

import itertools
from collections.abc import Iterator

import tqdm

from benchmarks import machine, recurrent, recurrent_peers, report, sweep, timing
from benchmarks.recurrent_peers import Problem, Shape
from benchmarks.timing import OURS

# Their recurrent matrices take 4 to 64 MiB in float32.
LARGE = [
  (cell, Shape(f"{cell} {batch} × 50, 256 → {units}", batch, 50, 256, units, 1, 1))
  for cell, batch, units in (
    *(("LSTM", 1, 512), ("LSTM", 1, 1024), ("GRU", 2, 1024), ("LSTM", 3, 1024)),
    *(("LSTM", 4, 1500), ("GRU", 1, 2048), ("LSTM", 4, 2048)),
  )
]


def _contenders(problem: Problem) -> dict[str, timing.Contender]:
  ours = recurrent_peers.in_jax_ext(problem, False, "float32")
  return recurrent_peers.contenders(problem, False) | {OURS: ours}


def measure(cell: str, shape: Shape, rounds: int) -> report.Row:
  problem = Problem(cell, shape)
  seconds = timing.race(_contenders(problem), rounds)
  return report.Row(shape.name, seconds, problem.flops(False) / machine.peak_flops())


def narrow(cell: str, shape: Shape, rounds: int) -> list[str]:
  problem = Problem(cell, shape)
  timing.check_agreement(exact := _contenders(problem), 1e-4)
  rounded = {
    name: recurrent_peers.in_jax_ext(problem, False, name) for name in ("bfloat16", "int8")
  }
  if cell == "LSTM":
    rounded["theirs"] = recurrent_peers.in_onnx(problem, int8=True)
  seconds = timing.race(exact | rounded, rounds, 0.05)
  row = report.Row(shape.name, {name: seconds[name] for name in exact})
  peer = row.best_of(row.fastest_peer)
  return [
    shape.name,
    f"{report.milliseconds(peer)}, {row.fastest_peer}",
    *(
      f"{peer / seconds[name]:.2f}×" if name in seconds else ""
      for name in (OURS, "bfloat16", "int8", "theirs")
    ),
  ]


def tables(rounds: int) -> Iterator[str]:
  for cell in ("LSTM", "GRU"):
    title = f"{cell}, prepared in float32"
    shapes = tqdm.tqdm(recurrent.SHAPES, title, leave=False, disable=None)
    yield str(report.Comparison(title, [measure(cell, shape, rounds) for shape in shapes]))
  shapes = itertools.islice(sweep.recurrent_shapes(sweep.SEEDS[False]), sweep.COUNT)
  rows = [measure(*each, rounds) for each in tqdm.tqdm(shapes, "sweep", leave=False, disable=None)]
  yield str(report.Comparison("the sweep, prepared in float32", rows))
  header = [
    "large layers",
    "fastest float32 peer, ms",
    "float32",
    "bfloat16",
    "int8",
    "ONNX Runtime's int8",
  ]
  lines = [narrow(*each, rounds) for each in tqdm.tqdm(LARGE, "large", leave=False, disable=None)]
  yield report.markdown(header, lines)
