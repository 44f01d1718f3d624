"""The matrix units: bfloat16 beside our own float32 and PyTorch's bfloat16, and float32 on AMX."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax

from benchmarks import report, timing
from benchmarks.peers import onnx_runtime, pytorch
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.workloads import attention, dense, recurrent
from jaxlib_ext import _cpu

_PRESET = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
_TOLERANCE = 2**-4  # PyTorch rounds its sums and states to bfloat16 too.
_Contenders = dict[str, timing.Contender]


def _ways(peer: str, ways: Sequence[timing.Contender]) -> _Contenders:
  return {f"{peer}/{index}": way for index, way in enumerate(ways)}


def _speed_ups(
  ours: _Contenders, peer: Sequence[timing.Contender], settings: Settings
) -> list[float]:
  """PyTorch's seconds, and then the speed over it of each of our ways."""
  seconds = timing.race(ours | _ways("PyTorch", peer), settings, _TOLERANCE)
  theirs = min(time for name, time in seconds.items() if name not in ours)
  return [theirs, *(theirs / seconds[name] for name in ours)]


def _table(title: str, columns: Sequence[str], rows: dict[str, list[float]]) -> str:
  lines = [
    [name, report.milliseconds(seconds), *(f"{ratio:.2f}×" for ratio in ratios)]
    for name, (seconds, *ratios) in rows.items()
  ]
  means = map(statistics.geometric_mean, list(zip(*rows.values(), strict=True))[1:])
  lines.append(["geometric mean", "", *(f"**{mean:.2f}×**" for mean in means)])
  return report.markdown([f"{title}, over PyTorch's bfloat16", "PyTorch, ms", *columns], lines)


def _attention(settings: Settings, training: bool) -> str:
  rows = {}
  for shape in progress(settings.pick(attention.NAMED, attention.TINY), "bfloat16 attention"):
    if shape.window is not None or (training and shape.queries == 1):
      continue
    narrow = replace(shape, dtype="bfloat16", training=training)
    widened = [x.astype("float32") for x in narrow.inputs()]
    ours = {"wide": attention.in_jax(shape.function(), widened, training), "narrow": narrow.ours()}
    rows[shape.name] = _speed_ups(ours, pytorch.attention(narrow), settings)
  title = f"attention, {'training' if training else 'forward'}"
  return _table(title, ["our float32", "bfloat16"], rows)


def _recurrent(settings: Settings, training: bool) -> str:
  rows = {}
  for shape in progress(settings.pick(recurrent.NAMED[:5], [recurrent.TINY]), "bfloat16 LSTM"):
    narrow = replace(shape, dtype="bfloat16", training=training)
    ways = {"bfloat16": narrow, "with the preset": replace(narrow, precision=_PRESET)}
    if not training:
      ways["and prepared"] = replace(narrow, precision=_PRESET, storage="bfloat16")
    ours = {name: way.ours() for name, way in ways.items()}
    rows[shape.name] = _speed_ups(ours, pytorch.recurrent(narrow), settings)
  return _table(f"LSTM, {'training' if training else 'forward'}", list(ours), rows)


def _dense(settings: Settings) -> str:
  rows = {}
  for shape in progress(settings.pick(dense.NAMED, dense.TINY), "bfloat16 dense"):
    narrow = replace(shape, storage="bfloat16", dtype="bfloat16")
    rows[shape.name] = _speed_ups({"narrow": narrow.ours()}, pytorch.dense(narrow), settings)
  return _table("`nn.linear`", ["bfloat16"], rows)


def _on(instruction_set: str, contender: timing.Contender) -> timing.Contender:
  def run() -> timing.PyTree:
    before = _cpu.instruction_set()
    _cpu.select_instruction_set(instruction_set)
    try:
      return contender.run()
    finally:
      _cpu.select_instruction_set(before)

  return replace(contender, run=run)


def _float32_on_amx(settings: Settings) -> str:
  instruction_set = settings.pick("amx", "amx_emulated")
  if instruction_set not in _cpu.supported_instruction_sets():
    return "No figures for float32 attention on AMX: this processor has none."
  rows = []
  for shape in progress(settings.pick(attention.NAMED[:4], attention.TINY[:1]), "AMX"):
    contenders = {timing.OURS: _on(instruction_set, shape.ours())}
    contenders |= _ways("PyTorch", pytorch.attention(shape))
    contenders |= _ways("ONNX Runtime", onnx_runtime.attention(shape))
    rows.append(report.Row(shape.name, timing.race(contenders, settings)))
  return str(report.Comparison("float32 attention on AMX", rows))


def tables(settings: Settings) -> Iterator[str]:
  for training in False, True:
    yield _attention(settings, training)
    yield _recurrent(settings, training)
  yield _dense(settings)
  yield _float32_on_amx(settings)
