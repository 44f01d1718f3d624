"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import importlib
import importlib.metadata

from benchmarks import machine

SUITES = ("attention", "options", "memory", "recurrent", "compilation", "activations", "accuracy")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
  parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
  options = parser.parse_args()
  if unknown := set(options.suites) - set(SUITES):
    parser.error(f"expected suites among {', '.join(SUITES)}, got {', '.join(unknown)}")
  packages = (
    f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "onnxruntime")
  )
  print(f"{machine.describe()}; {', '.join(packages)}.\n", flush=True)
  for suite in options.suites or SUITES:
    for table in importlib.import_module(f"benchmarks.{suite}").tables(options.rounds):
      print(table, end="\n\n", flush=True)


if __name__ == "__main__":
  main()
