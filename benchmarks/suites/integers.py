"""Products with int8 activations, beside ONNX Runtime's, which round theirs too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from benchmarks import report, timing
from benchmarks.peers import onnx_runtime
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.timing import OURS, Contender
from benchmarks.workloads import dense, recurrent
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.recurrent import Recurrent

_MATRICES = (576, 1536), (3072, 768), (777, 1999), (4096, 4096)
DENSE = tuple(Dense(rows, *matrix) for matrix in _MATRICES for rows in (1, 5, 16, 128, 1024))
_LARGE_LSTMS = tuple(shape for shape in recurrent.LARGE if shape.cell == "LSTM")


def _error(contender: Contender, exact: np.ndarray) -> str:
  """The root of the mean squared error, relative to that of the values."""
  found = np.asarray(contender.arrays(contender.run())[0])
  return f"{np.linalg.norm(found - exact) / np.linalg.norm(exact):.2%}"


def _table(title: str, shapes: Sequence[Dense | Recurrent], settings: Settings) -> str:
  rows, lines = [], []
  for shape in progress(shapes, title):
    ours = replace(shape, storage="int8", activations="int8").ours()
    ways = onnx_runtime.dense_int8 if isinstance(shape, Dense) else onnx_runtime.recurrent_int8
    theirs = {f"ONNX Runtime/{index}": way for index, way in enumerate(ways(shape))}
    row = report.Row(shape.name, timing.race({OURS: ours, **theirs}, settings, tolerance=0.05))
    fastest = theirs[min(theirs, key=row.seconds.__getitem__)]
    in_float32 = shape.ours()
    exact = np.asarray(in_float32.arrays(in_float32.run())[0])
    times = map(report.milliseconds, (row.ours, row.peer_seconds))
    errors = _error(ours, exact), _error(fastest, exact)
    rows.append(row)
    lines.append([row.name, *times, f"{row.ratio:.2f}×", *errors])
  lines.append(["geometric mean", "", "", f"**{report.mean_ratio(rows):.2f}×**", "", ""])
  header = [f"{title}, ms", OURS, "ONNX Runtime", "speed-up", "our error", "its error"]
  return report.markdown(header, lines)


def tables(settings: Settings) -> Iterator[str]:
  yield _table("rows × inputs × outputs", settings.pick(DENSE, dense.TINY), settings)
  named = [shape for shape in recurrent.NAMED if shape.steps > 1]
  yield _table("LSTM", settings.pick((*named, *_LARGE_LSTMS), (recurrent.TINY,)), settings)
