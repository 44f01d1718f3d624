"""Where our time goes on the named shapes, sampled by Linux's `perf`."""

import collections
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

import tqdm

from benchmarks import report, scaling, timing

_NAMES = "bert", "vit", "gpt2", "gqa", "decode", "stream", "small", "tagger", "lm", "speech"
# The first pattern that matches a function's name claims its samples. Softmax is inlined in
# attention's tasks.
_PARTS = {
  "products": r"MultiplyTiles|DotProducts|AddStrips|FewRows<\w+>::Multiply",
  "copies": r"Pack<|memset|memcpy|memmove",
  "softmax or cell": r"Attend|RunPairs|Tile<|Softmax<|RunCell",
  "the rest": r"",
}


def _shares(contender: timing.Contender) -> list[float]:
  contender.run()
  with tempfile.TemporaryDirectory() as folder:
    record = ["perf", "record", "-q", "-e", "cpu-clock", "-p", str(os.getpid()), "sleep", "3"]
    with subprocess.Popen(record, cwd=folder) as sampler:
      while sampler.poll() is None:
        contender.run()
    show = ["perf", "report", "-q", "--stdio", "--sort", "symbol", "--fields", "sample,symbol"]
    listing = subprocess.check_output([*show, "-i", "perf.data"], cwd=folder, text=True)
  samples: collections.Counter[str] = collections.Counter()
  for count, function in re.findall(r"^ *(\d+) +(.*)", listing, re.MULTILINE):
    samples[next(part for part, form in _PARTS.items() if re.search(form, function))] += int(count)
  return [samples[part] / samples.total() for part in _PARTS]


def tables(rounds: int) -> Iterator[str]:
  probe = ["perf", "stat", "-e", "cpu-clock", "true"]
  if not shutil.which("perf") or subprocess.run(probe, capture_output=True).returncode:
    yield "No profiles: they need Linux's `perf`, and permission to use it."
    return
  lines = []
  for name in tqdm.tqdm(_NAMES, "profiles", leave=False, disable=None):
    passes = (False,) if name == "decode" else (False, True)
    shares = (_shares(scaling.ours(scaling.NAMED[name], training)[0]) for training in passes)
    lines.append(
      [name, *(" / ".join(f"{x:.0%}" for x in part) for part in zip(*shares, strict=True))]
    )
  yield report.markdown(["share of samples, forward / training", *_PARTS], lines)
