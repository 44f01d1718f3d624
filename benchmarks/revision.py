"""The named rows beside another commit's, in one process: python -m benchmarks.revision COMMIT.

Runs differ by 20% or more, so a change of speed shows only when the two builds take turns.
"""

import dataclasses
import functools
import importlib
import io
import itertools
import pathlib
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax_ext
from benchmarks import attention, attention_peers, recurrent, recurrent_peers, timing

ROOT = pathlib.Path(__file__).resolve().parent.parent
SECONDS_FOR_A_ROW, LEAST_PAIRS = 3, 15
Row = tuple[str, Callable[[ModuleType], timing.Contender]]


def load(commit: str) -> ModuleType:
  """Builds that commit under other names, so that its modules and targets stand beside ours."""
  digest = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
  folder = ROOT / ".cache" / "revisions" / digest

  def renamed(text: str) -> str:
    return text.replace("jax_ext", "jax_old").replace("jaxlib_ext", "jaxlib_old")

  if not folder.exists():
    parts = "jax_ext", "jaxlib_ext", "build"
    archive = subprocess.check_output(["git", "archive", digest, *parts], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
      for member in files:
        if source := files.extractfile(member):
          (path := folder / renamed(member.name)).parent.mkdir(parents=True, exist_ok=True)
          path.write_text(renamed(source.read().decode()))
  subprocess.check_call([sys.executable, folder / "build" / "native.py"])
  sys.path.append(str(folder))
  return importlib.import_module("jax_old")


def _attention(shape: attention_peers.Shape, training: bool, package: Any) -> timing.Contender:
  window = None if shape.window is None else (shape.window, 0)
  options = {"is_causal": shape.causal, "local_window_size": window}
  attend = functools.partial(package.nn.dot_product_attention, **options)
  return attention_peers.in_jax(attend, shape.inputs(), training)


def _recurrent(cell: str, shape: Any, training: bool, package: Any) -> timing.Contender:
  problem = recurrent_peers.Problem(cell, shape)
  problem.layer = getattr(package.rnn, cell)(**dataclasses.asdict(problem.layer))
  return recurrent_peers.in_jax_ext(problem, training)


def rows() -> Iterator[Row]:
  for stage, training in (("forward", False), ("training", True)):
    for shape in attention.SHAPES:
      yield f"attention {shape.name}, {stage}", functools.partial(_attention, shape, training)
    for cell, sizes in itertools.product(("LSTM", "GRU"), recurrent.SHAPES):
      yield f"{cell} {sizes.name}, {stage}", functools.partial(_recurrent, cell, sizes, training)


def ratio(ours: timing.Contender, theirs: timing.Contender) -> float:
  """The median, over pairs of calls in alternating order, of our time over theirs."""
  timing.check_agreement({"ours": ours, "theirs": theirs}, 1e-5)
  ratios: list[float] = []
  end = time.perf_counter() + SECONDS_FOR_A_ROW
  while time.perf_counter() < end or len(ratios) < LEAST_PAIRS:
    seconds = {}
    for contender in (ours, theirs)[:: 1 if len(ratios) % 2 else -1]:
      start = time.perf_counter()
      contender.run()
      seconds[contender] = time.perf_counter() - start
    ratios.append(seconds[ours] / seconds[theirs])
  return statistics.median(ratios)


def main(commit: str) -> None:
  other, found = load(commit), []
  print(f"| row | time over {commit}'s |\n|---|--:|")
  for name, make in rows():
    found.append(ratio(make(jax_ext), make(other)))
    print(f"| {name} | {found[-1]:.3f} |", flush=True)
  print(f"| geometric mean | {statistics.geometric_mean(found):.3f} |")


if __name__ == "__main__":
  main(*sys.argv[1:])
