"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import os
from collections.abc import Sequence

from jax_ext._src.explain.advice import Advice
from jax_ext._src.rewrite.findings import Rewrite


@dataclasses.dataclass(frozen=True)
class FusedCall:
  """One pass of a fused operation, in a :class:`Report`.

  Attributes:
    operation: its name.
    stage: ``"forward"``, ``"backward"`` or ``"tangent"``.
    name_stack: the scopes around it, as JAX names them.
    source: the file and line that made the call.
    shapes: each operand's type and shape, by name.
    backend: the implementation that it gets.
    declined: why each faster back end was passed over, by name.
    flops: for one run, before any saving that depends on the arrays' values.
    scratch_bytes: an estimate of its working memory.
    saved_bytes: what it keeps for the backward pass.
    repeats: how often the scans around it run it.
  """

  operation: str
  stage: str
  name_stack: str
  source: str
  shapes: dict[str, str]
  backend: str
  declined: dict[str, str]
  flops: float
  scratch_bytes: int
  saved_bytes: int
  repeats: int


def _amount(value: float, unit: str, base: int, prefixes: Sequence[str]) -> str:
  power = max((i for i in range(len(prefixes)) if value >= base**i), default=0)
  return f"{value / base**power:.4g} {prefixes[power]}{unit}"


def _bytes(count: int) -> str:
  return _amount(count, "B", 1024, ("", "Ki", "Mi", "Gi", "Ti"))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
  widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
  lines = (header, ["-" * width for width in widths], *rows)
  return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]


def _counts(counter: collections.Counter[str], most: int) -> str:
  shown = [f"{name} {count}" for name, count in counter.most_common(most)]
  if len(counter) > most:
    shown.append("…")
  return ", ".join(shown)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
  """What :func:`jax_ext.explain` found. It prints as tables.

  Attributes:
    platform: the one that the function was traced for.
    calls: a list of :class:`FusedCall`.
    primitives: a ``Counter`` of the primitives that would run.
    primitives_by_source: such a ``Counter`` for each line of source.
    advice: a list of :class:`.Advice`.
    rewrites: a :class:`.Rewrite` for each thing that :func:`fuse` or :func:`prepare` found.
  """

  platform: str
  calls: list[FusedCall]
  primitives: collections.Counter[str]
  primitives_by_source: dict[str, collections.Counter[str]]
  advice: list[Advice]
  rewrites: Sequence[Rewrite] = ()

  def _call_lines(self) -> list[str]:
    if not self.calls:
      return ["No fused calls."]
    header = "call", "name stack", "source", "back end", "FLOPs", "scratch", "saved", "shapes"
    rows = [
      (
        f"{call.operation} {call.stage}" + ("" if call.repeats == 1 else f" ×{call.repeats}"),
        call.name_stack,
        os.path.basename(call.source),
        call.backend,
        _amount(call.flops, "", 1000, ("", "k", "M", "G", "T", "P")),
        "~" + _bytes(call.scratch_bytes),
        _bytes(call.saved_bytes),
        " ".join(f"{name}={shape}" for name, shape in call.shapes.items()),
      )
      for call in self.calls
    ]
    reasons = (
      f"{os.path.basename(call.source)}: {name!r} declined: {reason}"
      for call in self.calls
      for name, reason in call.declined.items()
    )
    return [f"Fused calls on {self.platform}:", *_table(header, rows), *dict.fromkeys(reasons)]

  def __repr__(self) -> str:
    busiest = sorted(self.primitives_by_source.items(), key=lambda item: -item[1].total())[:12]
    by_source = [(os.path.basename(source), str(n.total()), _counts(n, 5)) for source, n in busiest]
    lines = [
      *self._call_lines(),
      "",
      f"{self.primitives.total()} primitives: {_counts(self.primitives, 12)}",
    ]
    lines += _table(("source", "count", "primitives"), by_source)
    if self.rewrites:
      found = collections.Counter(
        (os.path.basename(each.source), each.kind, each.reason or "rewritten")
        for each in self.rewrites
      )
      outcomes = [(source, str(n), kind, why) for (source, kind, why), n in found.items()]
      lines += ["", "Found by fuse:", *_table(("source", "count", "kind", "outcome"), outcomes)]
    if self.advice:
      rows = [
        (os.path.basename(a.source), a.found + (f" of {_bytes(a.bytes)}" if a.bytes else ""), a.use)
        for a in self.advice
      ]
      lines += ["", "Advice:", *_table(("source", "found", "use instead"), rows)]
    return "\n".join(lines)
