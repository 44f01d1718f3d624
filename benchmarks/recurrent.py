"""LSTM and GRU in float32 beside PyTorch, ONNX Runtime and a well-written lax.scan."""

import itertools
from collections.abc import Iterator

import tqdm

from benchmarks import machine, recurrent_peers, report, timing
from benchmarks.recurrent_peers import Problem, Shape

SHAPES = (
  Shape("stream", 1, 200, 64, 128, 1, 1),
  Shape("small", 32, 100, 32, 64, 2, 1),
  Shape("tagger", 32, 64, 256, 256, 2, 2),
  Shape("lm", 20, 35, 650, 650, 2, 1),
  Shape("speech", 8, 200, 80, 512, 1, 2),
  Shape("ragged", 32, 64, 256, 256, 2, 2, ragged=True),
  Shape("one step", 1, 1, 64, 128, 1, 1),
)


def measure(cell: str, shape: Shape, training: bool, rounds: int) -> report.Row:
  problem = Problem(cell, shape)
  seconds = timing.race(recurrent_peers.contenders(problem, training), rounds)
  return report.Row(shape.name, seconds, problem.flops(training) / machine.peak_flops())


def tables(rounds: int) -> Iterator[report.Comparison]:
  for cell, training in itertools.product(("LSTM", "GRU"), (False, True)):
    title = f"{cell}, {'training step' if training else 'forward'}"
    shapes = [shape for shape in SHAPES if shape.steps > 1 or not training]
    progress = tqdm.tqdm(shapes, title, leave=False, disable=None)
    yield report.Comparison(title, [measure(cell, shape, training, rounds) for shape in progress])
