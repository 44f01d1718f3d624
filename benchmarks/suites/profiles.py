"""Where our time goes on the named shapes, sampled by Linux's `perf`."""

import collections
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import report, timing
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.workloads import attention, recurrent

_NAMES = "bert", "vit", "gpt2", "gqa", "decode", "stream", "small", "tagger", "lm", "speech"
# The first pattern that matches a function's name claims its samples. Softmax is inlined in
# attention's tasks.
PARTS = {
  "products": r"OuterProductTile|Multiply|Amx|Product<",
  "copies": r"Pack<|InPairs|memset|memcpy|memmove",
  "softmax or cell": r"Attend|RunPairs|Tile<|Softmax<|RunCell",
  "the rest": r"",
}


@functools.cache
def available() -> bool:
  probe = ["perf", "stat", "-e", "cpu-clock", "true"]
  return bool(shutil.which("perf")) and not subprocess.run(probe, capture_output=True).returncode


def shares(contender: timing.Contender, settings: Settings) -> list[float]:
  """Of the samples taken while the contender runs, the share of each of `PARTS`."""
  contender.run()
  with tempfile.TemporaryDirectory() as folder:
    # Without a file named, perf writes its samples to our output whenever that is a pipe.
    record = ["perf", "record", "-q", "-e", "cpu-clock", "--no-buildid", "-o", "perf.data"]
    seconds = settings.pick("3", "0.2")
    with subprocess.Popen(
      [*record, "-p", str(os.getpid()), "sleep", seconds], cwd=folder
    ) as sampler:
      while sampler.poll() is None:
        contender.run()
    show = ["perf", "report", "-q", "--stdio", "--sort", "symbol", "--fields", "sample,symbol"]
    listing = subprocess.check_output([*show, "-i", "perf.data"], cwd=folder, text=True)
  samples: collections.Counter[str] = collections.Counter()
  for count, function in re.findall(r"^ *(\d+) +(.*)", listing, re.MULTILINE):
    samples[next(part for part, form in PARTS.items() if re.search(form, function))] += int(count)
  return [samples[part] / samples.total() for part in PARTS]


def tables(settings: Settings) -> Iterator[str]:
  if not available():
    yield "No profiles: they need Linux's `perf`, and permission to use it."
    return
  by_name = {shape.name: shape for shape in (*attention.NAMED, *recurrent.NAMED)}
  shapes, lines = settings.pick([by_name[name] for name in _NAMES], [recurrent.TINY]), []
  for shape in progress(shapes, "profiles"):
    passes = [shape]
    if shape.name != "decode" and not settings.tiny:
      passes.append(replace(shape, training=True))
    by_part = zip(*(shares(each.ours(), settings) for each in passes), strict=True)
    lines.append([shape.name, *(" / ".join(f"{x:.0%}" for x in part) for part in by_part)])
  yield report.markdown(["share of samples, forward / training", *PARTS], lines)
