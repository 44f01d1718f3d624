"""The linear recurrences beside their peers: named shapes, a seeded sweep, growth and memory."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tqdm

from benchmarks import linear_peers, machine, memory, report, timing
from benchmarks.linear_peers import Shape
from benchmarks.timing import OURS
from jax_ext import rnn

SHAPES = (
  Shape("delta", 1, 1024, (16, 128, 128)),
  Shape("ssd", 2, 1024, (24, 128, 64)),
  Shape("diagonal", 8, 1024, (512,)),
  Shape("selective", 1, 1024, (1536, 16)),
)
DECODING = Shape("delta", 1, 1, (16, 128, 128)), Shape("selective", 1, 1, (1536, 16))


def sweep() -> Iterator[Shape]:
  pick = random.Random(0).choice
  for steps in (3, 20, 77, 300):
    for kind in ("delta", "ssd"):
      sizes = pick((1, 3, 8)), pick((8, 24, 64, 100)), pick((5, 32, 65))
      yield Shape(kind, pick((1, 3, 7)), steps, sizes)
    yield Shape("diagonal", pick((1, 7, 100)), steps, (pick((1, 6, 50, 300)),))
    yield Shape("selective", pick((1, 3, 7)), steps, (pick((5, 40, 200)), pick((1, 4, 16, 50))))


def measure(shape: Shape, training: bool, rounds: int) -> report.Row:
  everyone = linear_peers.contenders(shape, training)
  timing.check_agreement({n: x for n, x in everyone.items() if n.startswith((OURS, "plain"))}, 1e-4)
  outputs = {
    n: timing.Contender(x.run, lambda r, x=x: x.arrays(r)[:1]) for n, x in everyone.items()
  }
  seconds = timing.race(outputs, rounds)
  limit = shape.flops(training) / machine.peak_flops()
  if shape.kind == "diagonal":  # It moves an element of three arrays, and of five more in training.
    limit = shape.flops(False) / 2 * 4 * (8 if training else 3) / machine.read_bandwidth()
  return report.Row(str(shape), seconds, limit)


def _growth(shape: Shape, training: bool, rounds: int) -> str:
  def ours(steps: int) -> timing.Contender:
    arrays = dataclasses.replace(shape, batch=1, steps=steps).inputs()
    like_y = arrays[{"diagonal": 1, "selective": 0}.get(shape.kind, 2)]
    return linear_peers.in_jax(
      linear_peers.OPERATIONS[shape.kind], arrays, like_y if training else None
    )

  short, long = timing.race({"short": ours(1024), "long": ours(10240)}, rounds, None).values()
  return f"{long / short:.1f}×"


def _convolution(training: bool, rounds: int) -> report.Row:
  draw = np.random.default_rng(0).standard_normal
  x, weights = draw((1, 1024, 1536), np.float32), draw((4, 1536), np.float32)
  cotangent = x if training else None
  leaves = [torch.tensor(a.copy(), requires_grad=training) for a in (x.mT, weights.T[:, None])]

  def in_torch() -> Any:
    y = torch.nn.functional.conv1d(*leaves, padding=3, groups=x.shape[-1])[..., :-3]
    return y.detach().mT, training and torch.autograd.grad(y, leaves, leaves[0].detach())

  everyone = {
    OURS: timing.Contender(
      linear_peers.in_jax(rnn.causal_conv, (x, weights), cotangent).run, lambda r: r[:1]
    ),
    "PyTorch": timing.Contender(in_torch, lambda r: r[:1]),
  }
  limit = x.nbytes * (5 if training else 2) / machine.read_bandwidth()
  return report.Row(
    "training step" if training else "forward", timing.race(everyone, rounds), limit, False
  )


def tables(rounds: int) -> Iterator[str]:
  for stage, training in (("forward", False), ("training step", True)):
    shapes = tqdm.tqdm(SHAPES, stage, leave=False, disable=None)
    yield str(
      report.Comparison(
        f"linear recurrences, {stage}", [measure(shape, training, rounds) for shape in shapes]
      )
    )
  yield str(report.Comparison("one step", [measure(shape, False, rounds) for shape in DECODING]))
  rounds = rounds // 2 | 1
  for stage, training in (("forward", False), ("training step", True)):
    shapes = tqdm.tqdm(list(sweep()), "sweep", leave=False, disable=None)
    yield str(
      report.Comparison(
        f"the sweep, {stage}", [measure(shape, training, rounds) for shape in shapes]
      )
    )
  lines = [
    [shape.kind, *(_growth(shape, training, rounds) for training in (False, True))]
    for shape in SHAPES
  ]
  yield report.markdown(["time for 10,240 steps over 1,024", "forward", "training step"], lines)
  rows = [_convolution(training, rounds) for training in (False, True)]
  yield str(report.Comparison("convolution of 1 × 1024, 1536 by 4 taps", rows))
  rise = memory.in_fresh_process(memory.delta_rule_overhead)
  yield f"Training the delta shape takes {rise:.0f} MiB beyond its inputs and gradients."
