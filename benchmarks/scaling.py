"""How time follows the threads, the length and the batch."""

import dataclasses
import functools
import subprocess
import sys
from collections.abc import Iterator

import tqdm

from benchmarks import (
  attention,
  attention_peers,
  machine,
  recurrent,
  recurrent_peers,
  report,
  timing,
)
from jax_ext import nn
from jaxlib_ext import _cpu

Shape = attention_peers.Shape | recurrent_peers.Shape
_ONE_HEAD = attention_peers.Shape("one head, 4,096 tokens", 1, 4096, 4096, 1, 1, 64, causal=True)
NAMED = {shape.name: shape for shape in (*attention.SHAPES, *recurrent.SHAPES)}


def ours(shape: Shape, training: bool, cell: str = "LSTM") -> tuple[timing.Contender, float]:
  """The call and its arithmetic."""
  if isinstance(shape, recurrent_peers.Shape):
    problem = recurrent_peers.Problem(cell, shape)
    return recurrent_peers.in_jax_ext(problem, training), problem.flops(training)
  attend = functools.partial(nn.dot_product_attention, is_causal=shape.causal)
  return attention_peers.in_jax(attend, shape.inputs(), training), shape.flops(training)


def _threads(shape: Shape, training: bool, rounds: int) -> str:
  shared, _ = ours(shape, training)

  def alone() -> object:
    _cpu.force_thread_count(1)
    try:
      return shared.run()
    finally:
      _cpu.force_thread_count(0)

  seconds = timing.race({"all": shared, "one": timing.Contender(alone)}, rounds, None)
  return f"{seconds['one'] / seconds['all']:.2f}×"


def _when_busy(shape: Shape, rounds: int) -> str:
  """A fair share of the cores would double the time. Spinning on a lost core would do far worse."""
  contenders = {"ours": ours(shape, False)[0]}
  idle = timing.race(contenders, rounds, None)["ours"]
  others = [
    subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(machine.CORES)
  ]
  try:
    return f"{timing.race(contenders, rounds, None)['ours'] / idle:.1f}×"
  finally:
    for process in others:
      process.kill()
      process.wait()


def _growth(shape: Shape, fields: tuple[str, ...], training: bool, rounds: int) -> str:
  grown = dataclasses.replace(shape, **{field: 10 * getattr(shape, field) for field in fields})
  (small, little), (large, much) = ours(shape, training), ours(grown, training)
  seconds = timing.race({"small": small, "large": large}, rounds, None)
  return f"{seconds['large'] / seconds['small'] / (much / little):.2f}×"


def tables(rounds: int) -> Iterator[str]:
  shapes = [NAMED["gpt2"], NAMED["gqa"], _ONE_HEAD, *map(NAMED.get, ("tagger", "lm", "speech"))]
  lines = [
    [shape.name, *(_threads(shape, training, rounds) for training in (False, True))]
    for shape in tqdm.tqdm(shapes, "threads", leave=False, disable=None)
  ]
  yield report.markdown([f"{machine.CORES} threads over one", "forward", "training step"], lines)

  lines = [[name, _when_busy(NAMED[name], rounds)] for name in ("gpt2", "stream", "lm")]
  yield report.markdown(["forward, beside a busy process on every core", "time over idle"], lines)

  causal = attention_peers.Shape("", 1, 512, 512, 4, 4, 64, causal=True)
  layer = recurrent_peers.Shape("", 16, 50, 128, 128, 1, 1)
  grown = {
    "causal attention, 512 tokens to 5,120": (causal, ("queries", "keys")),
    "causal attention, a batch of 1 to 10": (causal, ("batch",)),
    "LSTM, 50 steps to 500": (layer, ("steps",)),
    "LSTM, a batch of 16 to 160": (layer, ("batch",)),
  }
  lines = [
    [name, *(_growth(*change, training, rounds) for training in (False, True))]
    for name, change in tqdm.tqdm(grown.items(), "growth", leave=False, disable=None)
  ]
  yield report.markdown(
    ["growth in time over growth in arithmetic", "forward", "training step"], lines
  )
