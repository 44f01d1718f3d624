"""Runs the CPU's test targets as the BUILD files declare them, without Bazel, a process each."""

import concurrent.futures
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import bazel_files
from environment import IS_WINDOWS, PYTHON, ROOT

_PACKAGES = "tests", "tests/cuda"
FILES = sorted(file for package in _PACKAGES for file in ROOT.glob(f"{package}/*_test.py"))
_MOST_PROCESSES = 8  # Each can take 2 GiB.
_TIME_LIMIT = 3600


class _Target(NamedTuple):
  name: str
  command: list[str | pathlib.Path]
  variables: dict[str, str]


def _targets(files: list[pathlib.Path]) -> Iterator[_Target]:
  conditions = {f"@platforms//os:{sys.platform}"}
  declared = [
    (package, target)
    for package in _PACKAGES
    for target in bazel_files.targets(package).values()
    if target["rule"] == "py_test"
    and "cpu" in target["tags"]
    and ROOT / package / target["srcs"][0] in files
    and conditions.issuperset(target.get("target_compatible_with", ()))
  ]
  # The longest start first, so that no core is left with one at the end.
  for package, target in sorted(declared, key=lambda each: -each[1].get("shard_count", 1)):
    module = f"{package}/{target['srcs'][0]}".removesuffix(".py").replace("/", ".")
    shards = target.get("shard_count", 1)
    for shard in range(shards):
      share = {"TEST_TOTAL_SHARDS": str(shards), "TEST_SHARD_INDEX": str(shard)}
      name = target["name"] + f" ({shard + 1} of {shards})" * (shards > 1)
      yield _Target(name, [PYTHON, "-m", module], target.get("env", {}) | share)
  yield _Target("kernels_test", [ROOT / ".cache" / ("kernels_test" + ".exe" * IS_WINDOWS)], {})


def _attempt(target: _Target, variables: dict[str, str]) -> tuple[bool, str]:
  """Whether it passed, and a report, which holds its output if it did not."""
  start = time.monotonic()
  try:
    done = subprocess.run(
      target.command,
      cwd=ROOT,
      env=os.environ | target.variables | variables,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      timeout=_TIME_LIMIT,
    )
    passed, output = done.returncode == 0, done.stdout
  except subprocess.TimeoutExpired as error:
    passed, output = False, error.stdout or b""
  report = f"{target.name} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
  return passed, report if passed else f"{report}\n{output.decode(errors='replace')}"


def run(files: list[pathlib.Path], variables: dict[str, str]) -> None:
  """Runs the native tests and the targets of `files`. Any failure ends the program."""
  targets, failed = list(_targets(files)), []
  print(f"Running {len(targets)} test targets", flush=True)
  pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES))
  try:
    names = {pool.submit(_attempt, target, variables): target.name for target in targets}
    for done, future in enumerate(concurrent.futures.as_completed(names), 1):
      passed, report = future.result()
      print(f"[{done}/{len(targets)}] {report}", flush=True)
      failed += [] if passed else [names[future]]
  finally:
    pool.shutdown(cancel_futures=True)  # An interrupt starts no more.
  if failed:
    sys.exit(f"Failed: {', '.join(failed)}")
  print(f"All {len(targets)} passed.")


if __name__ == "__main__":  # On what is already built and installed.
  run(FILES, {})
