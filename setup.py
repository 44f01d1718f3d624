"""Builds the CPU plugin for `pip install`, from the same sources and flags as Bazel."""

import pathlib
import runpy

import setuptools
from setuptools.command.build_ext import build_ext


class BuildPlugin(build_ext):
  def build_extension(self, extension: setuptools.Extension) -> None:
    target, folder = self.get_ext_fullpath(extension.name), self.build_temp
    build = runpy.run_path("build/native.py")["build"]
    build("cpu", pathlib.Path(target).resolve(), pathlib.Path(folder).resolve())


setuptools.setup(
  ext_modules=[setuptools.Extension("jaxlib_ext._cpu", sources=[])],
  options={"build": {"build_base": ".cache/setuptools"}},  # The default, build/, holds sources.
  cmdclass={"build_ext": BuildPlugin},
)
