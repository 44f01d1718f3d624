"""Packs what Bazel built into a wheel: make_wheel OUTPUT_FOLDER. Run it with `bazel run`."""

import os
import pathlib
import shutil
import sys
import tempfile

from setuptools import build_meta

# The plugin is already compiled. This only gives the wheel its Python and platform tags.
SETUP = """
import setuptools

class Compiled(setuptools.Distribution):
  def has_ext_modules(self):
    return True

setuptools.setup(distclass=Compiled)
"""


def main(output: str) -> None:
  with tempfile.TemporaryDirectory() as folder:
    staging = pathlib.Path(folder, "jax_ext")
    shutil.copytree(".", staging, ignore=shutil.ignore_patterns("build", "external", "__pycache__"))
    (staging / "setup.py").write_text(SETUP)
    os.chdir(staging)
    name = build_meta.build_wheel(output, {"--global-option": ["--quiet"]})
  print("Built", os.path.join(output, name))


if __name__ == "__main__":
  main(*sys.argv[1:])
