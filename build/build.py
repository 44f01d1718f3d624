#!/usr/bin/env python3
"""Sets up, builds, tests and runs jax_ext. Every command first installs what it needs in .venv."""

import argparse
import concurrent.futures
import os
import pathlib
import re
import subprocess
import sys
import tempfile

if sys.version_info < (3, 11):  # noqa: UP036
  sys.exit(f"jax_ext needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

import distributions
import environment
import tools
from environment import PYTHON, ROOT, run

NATIVE_TEST = "//tests/native:kernels_test"
SUITES = sorted([*ROOT.glob("tests/*_test.py"), *ROOT.glob("tests/cuda/*_test.py")])
# Configurations that have tests of their own.
SPECIAL_TARGETS = {
  "--config=nvidia": "//tests/nvidia",
  "--config=asan": NATIVE_TEST,
  "--config=tsan": NATIVE_TEST,
}
EXTRAS = {"--config=cuda": ["cuda"], "--config=nvidia": ["cuda", "test-cuda"]}


def setup(extras: list[str]) -> None:
  """Builds the plugin in the checkout, for .venv/bin/python. Takes extras, such as cuda."""
  environment.prepare(*extras)
  print("Building what is out of date in the plugin", flush=True)
  plugins = ["cpu", *["cuda"] * (sys.platform == "linux"), *["rocm"] * ("rocm" in extras)]
  run(PYTHON, "build/native.py", *plugins)
  where = "import sysconfig; print(sysconfig.get_path('purelib'))"
  packages = subprocess.check_output([PYTHON, "-c", where], text=True).strip()
  (ROOT / packages / "jax_ext_checkout.pth").write_text(f"{ROOT}\n")


def test(options: list[str]) -> None:
  """Runs the test suites. Takes options for `bazel test`."""
  _run_suites(SUITES, options)


def thorough(options: list[str]) -> None:
  """Runs every case of the suites of which `test` takes a seeded share."""
  sampling = re.compile(r"harness\.(sample|product|THOROUGH)")
  suites = [path for path in SUITES if sampling.search(path.read_text())]
  _run_suites(suites, options, JAX_EXT_TEST_THOROUGH="1")


def _run_suites(suites: list[pathlib.Path], options: list[str], **variables: str) -> None:
  environment.prepare("test", *(extra for option in options for extra in EXTRAS.get(option, ())))
  if bazel := tools.find_bazel():
    settings = [f"--test_env={name}={value}" for name, value in variables.items()]
    special = [SPECIAL_TARGETS[option] for option in options if option in SPECIAL_TARGETS]
    labels = (f"//{suite.parent.relative_to(ROOT)}:{suite.stem}" for suite in suites)
    targets = special or [NATIVE_TEST, *labels]
    run(*bazel, "test", *settings, *options, *targets, JAX_EXT_PYTHON=str(PYTHON))
    return
  print("Bazel is not available for this machine: running the same suites with pytest.")
  if options:
    sys.exit(f"These options need Bazel: {' '.join(options)}")
  setup([])
  run(PYTHON, "build/native.py", "test")
  run(ROOT / ".cache" / "kernels_test")
  # A process for each suite, as under Bazel: they set JAX's options, and fill its caches.
  runs = [(suite, variables) for suite in suites]
  imitated = {"JAX_EXT_TEST_DEVICE": "cuda", "JAX_EXT_TEST_IMITATED": "1"}
  runs.append((ROOT / "tests" / "nn_test.py", variables | imitated))
  with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(lambda each: run(PYTHON, "-m", "pytest", "--quiet", each[0], **each[1]), runs))


def wheel(options: list[str]) -> None:
  """Builds the wheel and the source distribution into dist/. --rocm adds that plugin's."""
  if "--cuda" in options:
    print("The jax_ext wheel holds the CUDA plugin, so --cuda adds no wheel.")
  vendors = ["rocm"] * ("--rocm" in options)
  options = [option for option in options if option not in ("--cuda", "--rocm")]
  environment.prepare("wheel", *vendors)
  if not (bazel := tools.find_bazel()):
    sys.exit("Bazel is not available for this machine. `pip wheel .` builds a wheel without it.")
  with tempfile.TemporaryDirectory() as folder:
    for name in ("cpu", *vendors):
      target = "//build:make_wheel" + f"_{name}" * (name != "cpu")
      run(*bazel, "run", *options, target, "--", folder, JAX_EXT_PYTHON=str(PYTHON))
    distributions.finish(pathlib.Path(folder), ROOT / "dist")


def demo(options: list[str]) -> None:
  """Trains a small model with jax_ext and with jax.nn. Takes the demo's options."""
  setup(["demo"])
  run(PYTHON, "examples/demo.py", *options)


def bench(options: list[str]) -> None:
  """Times jax_ext beside its peers. Takes suite names and options; see --help."""
  setup(["examples", "peers", "flax"])
  run(PYTHON, "-m", "benchmarks", *options, JAX_PLATFORMS="cpu")


def main() -> None:
  commands = {command.__name__: command for command in (demo, test, thorough, setup, wheel, bench)}
  parser = argparse.ArgumentParser(
    description=__doc__,
    epilog="\n".join(f"{name:10}{command.__doc__}" for name, command in commands.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
  )
  parser.add_argument("command", choices=commands)
  parser.add_argument("options", nargs=argparse.REMAINDER)
  arguments = parser.parse_args()
  commands[arguments.command](arguments.options)


if __name__ == "__main__":
  main()
