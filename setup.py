"""Builds the plugins for `pip install`, from the same BUILD files as Bazel."""

import pathlib
import runpy
import sys

import setuptools
from setuptools.command.build_ext import build_ext

PLUGINS = ["cpu", "cuda"] if sys.platform == "linux" else ["cpu"]


class BuildPlugin(build_ext):
  def build_extension(self, extension: setuptools.Extension) -> None:
    target, folder = self.get_ext_fullpath(extension.name), self.build_temp
    build = runpy.run_path("build/native.py")["build"]
    name = extension.name.removeprefix("jaxlib_ext._")
    build(name, pathlib.Path(target).resolve(), pathlib.Path(folder).resolve())


setuptools.setup(
  ext_modules=[setuptools.Extension(f"jaxlib_ext._{name}", sources=[]) for name in PLUGINS],
  options={"build": {"build_base": ".cache/setuptools"}},  # The default, build/, holds sources.
  cmdclass={"build_ext": BuildPlugin},
)
