#!/usr/bin/env python3
"""Sets up, builds, tests and runs jax_ext. Every command first installs what it needs in .venv."""

import argparse
import pathlib
import re
import subprocess
import sys
import tempfile

if sys.version_info < (3, 11):  # noqa: UP036
  sys.exit(f"jax_ext needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

import distributions
import environment
import suites
import tools
from environment import PYTHON, ROOT, run

NATIVE_TEST = "//tests/native:kernels_test"
# Configurations that have tests of their own.
SPECIAL_TARGETS = {
  "--config=nvidia": "//tests/nvidia",
  "--config=asan": NATIVE_TEST,
  "--config=tsan": NATIVE_TEST,
}
EXTRAS = {"--config=cuda": ["cuda"], "--config=nvidia": ["cuda", "test-cuda"]}
VOICE_DETECTOR = "silero-vad==6.3.*"  # Only its weights are used, so its dependencies are left out.
# The CUDA plugin builds with nothing of NVIDIA's.
PLUGINS = ["cpu", "cuda"] if sys.platform == "linux" else ["cpu"]


def setup(extras: list[str]) -> None:
  """Builds the plugin in the checkout, for the Python in .venv. Takes extras, such as cuda."""
  _build_in_place(extras, [*PLUGINS, "rocm"] if "rocm" in extras else PLUGINS)


def _build_in_place(extras: list[str], targets: list[str]) -> None:
  environment.prepare(*extras)
  print("Compiling what is out of date", flush=True)
  run(PYTHON, "build/native.py", *targets)
  where = "import sysconfig; print(sysconfig.get_path('purelib'))"
  packages = subprocess.check_output([PYTHON, "-c", where], text=True).strip()
  (ROOT / packages / "jax_ext_checkout.pth").write_text(f"{ROOT}\n")


def test(options: list[str]) -> None:
  """Runs the test suites. With options, such as --config=cpu, it runs them with `bazel test`."""
  _run_suites(suites.all_files(), options)


def thorough(options: list[str]) -> None:
  """Runs every case of the suites of which `test` takes a seeded share."""
  sampling = re.compile(r"harness\.(sample|product|THOROUGH|variants|for_each)")
  files = [file for file in suites.all_files() if sampling.search((ROOT / file).read_text("utf-8"))]
  _run_suites(files, options, JAX_EXT_TEST_THOROUGH="1")


def _run_suites(files: list[str], options: list[str], **variables: str) -> None:
  if not options:  # Bazel could not use the objects that the demo has compiled.
    _build_in_place(["test"], [*PLUGINS, "test"])
    suites.run(files, variables)
    return
  environment.prepare("test", *(extra for option in options for extra in EXTRAS.get(option, ())))
  if not (bazel := tools.find_bazel()):
    sys.exit(f"These options need Bazel, which this machine cannot have: {' '.join(options)}")
  settings = [f"--test_env={name}={value}" for name, value in variables.items()]
  special = [SPECIAL_TARGETS[option] for option in options if option in SPECIAL_TARGETS]
  labels = (f"//{path.parent}:{path.stem}" for path in map(pathlib.PurePosixPath, files))
  targets = special or [NATIVE_TEST, *labels]
  skip = "--skip_incompatible_explicit_targets"
  run(*bazel, "test", skip, *settings, *options, *targets, JAX_EXT_PYTHON=str(PYTHON))


def wheel(options: list[str]) -> None:
  """Builds the wheel and the source distribution into dist/. --rocm adds that plugin's."""
  extras, targets = ["wheel"], ["//build:make_wheel"]
  if "--rocm" in options:
    options.remove("--rocm")
    extras.append("rocm")
    targets.append("//build:make_wheel_rocm")
  environment.prepare(*extras)
  if not (bazel := tools.find_bazel()):
    sys.exit("Bazel is not available for this machine. `pip wheel .` builds a wheel without it.")
  with tempfile.TemporaryDirectory() as folder:
    for target in targets:
      run(*bazel, "run", *options, target, "--", folder, JAX_EXT_PYTHON=str(PYTHON))
    distributions.finish(pathlib.Path(folder), ROOT / "dist")


def demo(options: list[str]) -> None:
  """Trains a small model with jax_ext and with jax.nn. Takes the demo's options."""
  _build_in_place(["demo"], ["cpu"])
  run(PYTHON, "examples/demo.py", *options)


def bench(options: list[str]) -> None:
  """Times jax_ext beside its peers or another commit. Takes suites and options; see --help."""
  _build_in_place(["examples", "peers", "flax", "equinox"], PLUGINS)
  run(PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", VOICE_DETECTOR)
  run(PYTHON, "-m", "benchmarks", *options, JAX_PLATFORMS="cpu")


def docs(options: list[str]) -> None:
  """Builds the manual into .cache/docs/html. Takes options for Sphinx. A warning is a failure."""
  environment.prepare("docs", "flax", "equinox", "keras")
  folders = "-d", ".cache/docs/doctrees", "docs", ".cache/docs/html"
  # Sphinx reports a broken link only in the pages that it reads, so it reads them all.
  strict = "--fail-on-warning", "--fresh-env"
  run(PYTHON, "-m", "sphinx", *strict, *options, *folders, JAX_PLATFORMS="cpu")


def main() -> None:
  commands = {each.__name__: each for each in (demo, test, thorough, setup, wheel, docs, bench)}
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
