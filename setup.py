"""Builds the CPU plugin for `pip install`, from the same sources and flags as Bazel."""

import concurrent.futures
import glob
import importlib.util
import os
import platform
import runpy

import pybind11
import setuptools
from setuptools.command.build_ext import build_ext

FLAGS_FILE = "jaxlib_ext/build_flags.bzl"
FLAGS = runpy.run_path(FLAGS_FILE)
MACHINE = platform.machine().lower()
ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(MACHINE, MACHINE)


def native_files(pattern: str) -> list[str]:
  return sorted(glob.glob(f"jaxlib_ext/cpu/**/{pattern}", recursive=True))


def xla_headers() -> str:
  """What `jax.ffi.include_dir()` returns, without needing jax."""
  return os.path.join(os.path.dirname(importlib.util.find_spec("jaxlib").origin), "include")


class BuildPerInstructionSet(build_ext):
  """Compiles the vector kernels once for each instruction set, on every core."""

  def build_extension(self, extension: setuptools.Extension) -> None:
    target = self.get_ext_fullpath(extension.name)
    newest = max(map(os.path.getmtime, extension.sources + extension.depends))
    if not self.force and os.path.exists(target) and os.path.getmtime(target) > newest:
      return
    jobs = [(source, "common", []) for source in extension.sources if ".simd." not in source]
    for name, instruction_set in FLAGS["INSTRUCTION_SETS"].items():
      if instruction_set["architecture"] in ("any", ARCHITECTURE):
        jobs += [(source, name, FLAGS["simd_flags"](name)) for source in native_files("*.simd.cc")]

    def compile_one(job: tuple[str, str, list[str]]) -> str:
      source, folder, flags = job
      return self.compiler.compile(
        [source],
        output_dir=os.path.join(self.build_temp, folder),
        include_dirs=["."],
        extra_preargs=["-isystem", pybind11.get_include(), "-isystem", xla_headers()],
        extra_postargs=["-g0", "-fno-wrapv", *FLAGS["COMMON_FLAGS"], *flags],
      )[0]

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
      objects = list(pool.map(compile_one, jobs))
    self.compiler.link_shared_object(
      objects, target, extra_postargs=["-pthread"], target_lang="c++"
    )


setuptools.setup(
  ext_modules=[
    setuptools.Extension(
      "jaxlib_ext._cpu", native_files("*.cc"), depends=[*native_files("*.h"), FLAGS_FILE]
    )
  ],
  options={"build": {"build_base": ".cache/setuptools"}},  # The default, build/, holds sources.
  cmdclass={"build_ext": BuildPerInstructionSet},
)
