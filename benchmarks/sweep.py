"""Seeded shapes of the kinds that users bring, to find cliffs between the named ones."""

import functools
import random
from collections.abc import Callable, Iterator

import tqdm

from benchmarks import (
  attention,
  attention_peers,
  profiles,
  recurrent,
  recurrent_peers,
  report,
  scaling,
  timing,
)

COUNT = 16  # Shapes for each operation and pass.
SEEDS = {False: 0, True: 1}  # Training has shapes of its own.
_MOST_FLOPS = 6e9  # In a forward pass, to keep the sweep short.
_LENGTHS = (16, 50, 77, 128, 197, 256, 512, 1000, 1500)
_Ours = Callable[[], tuple[timing.Contender, float]]  # Builds our call again, to profile it.


def attention_shapes(seed: int) -> Iterator[attention_peers.Shape]:
  pick = random.Random(seed).choice
  while True:
    batch, key_heads, queries = pick((1, 2, 3, 7)), pick((1, 2, 5, 8)), pick((1, 4, *_LENGTHS))
    heads, width = key_heads * pick((1, 1, 4)), pick((32, 40, 64, 80, 96, 128, 256))
    keys = pick(_LENGTHS) if queries < 16 or pick((False, False, True)) else queries
    causal = keys == queries and pick((False, True))
    name = (
      f"{batch} × {queries} × {keys}, {heads}/{key_heads} heads of {width}" + ", causal" * causal
    )
    shape = attention_peers.Shape(name, batch, queries, keys, heads, key_heads, width, causal)
    if shape.flops(False) <= _MOST_FLOPS:
      yield shape


def recurrent_shapes(seed: int) -> Iterator[tuple[str, recurrent_peers.Shape]]:
  pick = random.Random(seed).choice
  while True:
    cell, batch, steps = pick(("LSTM", "GRU")), pick((1, 3, 7, 16, 50)), pick((10, 35, 77, 200))
    inputs, hidden = pick((13, 40, 80, 128, 300)), pick((20, 32, 50, 100, 200, 320, 512, 1024))
    layers, directions = pick((1, 1, 2)), pick((1, 1, 2))
    name = f"{cell} {batch} × {steps}, {inputs} → {hidden}, {layers} × {directions}"
    if 8 * batch * steps * layers * directions * hidden * (inputs + hidden) <= _MOST_FLOPS:
      yield cell, recurrent_peers.Shape(name, batch, steps, inputs, hidden, layers, directions)


def _races(kind: str, training: bool, rounds: int) -> Iterator[tuple[report.Row, _Ours]]:
  if kind == "attention":
    for shape in attention_shapes(SEEDS[training]):
      ours = functools.partial(scaling.ours, shape, training)
      yield attention.measure(shape, training, rounds), ours
  for cell, sizes in recurrent_shapes(SEEDS[training]):
    ours = functools.partial(scaling.ours, sizes, training, cell)
    yield recurrent.measure(cell, sizes, training, rounds), ours


def _loss(stage: str, row: report.Row, ours: _Ours) -> list[str]:
  shares = profiles.shares(ours()[0]) if profiles.available() else []
  figures = report.milliseconds(row.ours), row.fastest_peer, f"{row.ratio:.2f}×"
  return [f"{stage}: {row.name}", *figures, *(f"{share:.0%}" for share in shares)]


def tables(rounds: int) -> Iterator[str]:
  rounds = rounds // 2 | 1  # About half as many, and odd for the median.
  summary, behind = [], []
  for kind in ("attention", "recurrent"):
    for stage, training in (("forward", False), ("training step", True)):
      title, races = f"{kind}, {stage}", _races(kind, training, rounds)
      raced = [next(races) for _ in tqdm.trange(COUNT, desc=title, leave=False, disable=None)]
      rows = [row for row, _ in raced]
      ratios = [row.ratio for row in rows]
      figures = min(ratios), report.mean_ratio(rows), max(ratios)
      summary.append([title, str(COUNT), *(f"{figure:.2f}×" for figure in figures)])
      behind += [_loss(stage, row, ours) for row, ours in raced if row.ratio < 1]
  yield report.markdown(["sweep", "shapes", "worst", "geometric mean", "best"], summary)
  if behind:
    parts = list(profiles.PARTS) if profiles.available() else []
    yield report.markdown(["where we lose", "jax_ext, ms", "to", "speed-up", *parts], behind)
