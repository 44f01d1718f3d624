"""Makes what Bazel packed fit to publish: tags the wheels, adds the sources, and checks all."""

import os
import pathlib
import shutil
import sys

import bazel_files
import tools
from environment import PYTHON, run

_LIBRARIES = bazel_files.definitions("//jaxlib_ext:build_defs.bzl")["GPU_LIBRARIES"]
_MAKE_SOURCES = """
import sys, setuptools.build_meta
setuptools.build_meta.build_sdist(sys.argv[1], {"--global-option": ["--quiet"]})
"""


def _tag_for_manylinux(wheel: pathlib.Path, output: pathlib.Path) -> None:
  """Fails if a plugin needs more than any Linux of its age has, besides its vendor's libraries."""
  installed = None if shutil.which("patchelf") else tools.install_program("patchelf")
  path = os.pathsep.join([*([str(installed / "bin")] if installed else []), os.environ["PATH"]])
  excluded = [f"--exclude={name}*" for names in _LIBRARIES.values() for name in names]
  run(PYTHON, "-m", "auditwheel", "repair", *excluded, "--wheel-dir", output, wheel, PATH=path)


def finish(packed: pathlib.Path, destination: pathlib.Path) -> None:
  finished = packed / "finished"
  finished.mkdir()
  for wheel in packed.glob("*.whl"):
    (_tag_for_manylinux if sys.platform == "linux" else shutil.copy)(wheel, finished)
  run(PYTHON, "-c", _MAKE_SOURCES, finished)
  run(PYTHON, "-m", "twine", "check", "--strict", *finished.iterdir())
  shutil.copytree(finished, destination, dirs_exist_ok=True)
  for each in sorted(finished.iterdir()):
    print("Built", destination / each.name)
