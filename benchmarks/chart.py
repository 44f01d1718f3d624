"""Draws each row's speed-up over its fastest peer."""

import math
import pathlib
from collections.abc import Sequence

import matplotlib.figure

from benchmarks.report import Comparison

_COLUMNS = 3
_LONGEST_BAR = 4.5
_AHEAD, _BEHIND = "#2a78b5", "#c9622f"


def draw(comparisons: Sequence[Comparison], machine: str, path: pathlib.Path) -> None:
  rows = math.ceil(len(comparisons) / _COLUMNS)
  figure = matplotlib.figure.Figure((9, 0.5 + 2 * rows), layout="constrained")
  figure.suptitle(f"Speed over the fastest of PyTorch, ONNX Runtime and JAX (float32; {machine})")
  ordered = sorted(comparisons, key=lambda comparison: "training" in comparison.title)
  for index, comparison in enumerate(ordered):
    axes = figure.add_subplot(rows, _COLUMNS, index + 1)
    ratios = [row.ratio for row in comparison.rows]
    bars = axes.barh(
      [row.name for row in comparison.rows],
      [min(ratio, _LONGEST_BAR) for ratio in ratios],
      color=[_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios],
    )
    labels = [f"{ratio:.2f}×" if ratio <= _LONGEST_BAR else f"→ {ratio:.1f}×" for ratio in ratios]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlim=(0, 1.3 * _LONGEST_BAR), xticks=[1], xticklabels=["peer"])
    axes.set_title(comparison.title, fontsize=10)
    axes.tick_params(labelsize=8, length=0)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()
  with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_ext"}):
    figure.savefig(path, metadata={"Date": None})
