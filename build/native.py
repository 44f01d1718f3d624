"""Compiles the plugins in place with the C++ compiler alone: python native.py [cpu] [cuda] [rocm].

`test` builds the native tests, for whatever machine the compiler targets, as .cache/kernels_test.
`imitation` builds tests/nvidia/_imitation, which needs NVIDIA's headers. The cuda plugin does not.
The BUILD files say what to compile. It needs jaxlib's and pybind11's headers, and no network. CXX,
CXXFLAGS and LDFLAGS are honoured.
"""

import concurrent.futures
import functools
import hashlib
import importlib.util
import os
import pathlib
import runpy
import shlex
import subprocess
import sys
import sysconfig
import types

ROOT = pathlib.Path(__file__).resolve().parent.parent
# By path, because setup.py and Bazel run this file from other folders.
BAZEL = types.SimpleNamespace(**runpy.run_path(str(ROOT / "build" / "bazel_files.py")))
GPU_LIBRARIES = BAZEL.definitions("//jaxlib_ext:build_defs.bzl")["GPU_LIBRARIES"]
LABELS = {name: f"//jaxlib_ext:_{name}.so" for name in ("cpu", *GPU_LIBRARIES)}
LABELS["test"] = "//tests/native:kernels_test"
LABELS["imitation"] = "//tests/nvidia:_imitation.so"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))

Job = tuple[pathlib.Path, list[str]]  # A source and its flags.


def _package_folders(name: str) -> list[pathlib.Path]:
  found = importlib.util.find_spec(name)
  return list(map(pathlib.Path, found and found.submodule_search_locations or ()))


def _headers(package: str) -> pathlib.Path:
  if not (folders := _package_folders(package)):
    sys.exit(f"Building the plugin needs the Python package {package}.")
  return folders[0] / "include"


def vendor_folders(name: str) -> list[pathlib.Path]:
  """Those that hold the `include` and `lib` folders of CUDA and cuDNN, or of ROCm."""
  if name == "rocm":
    folders = [pathlib.Path(os.environ.get("ROCM_PATH", "/opt/rocm"))]
    header, advice = "miopen/miopen.h", "Install ROCm, and name its folder in ROCM_PATH."
  else:
    folders = [each / part for each in _package_folders("nvidia") for part in ("cudnn", "cu13")]
    header, advice = "cudnn.h", "Run `python build/build.py setup cuda test-cuda`."
  if not any((folder / "include" / header).exists() for folder in folders):
    sys.exit(f"Building for {name} needs {header}. {advice}")
  return [folder for folder in folders if folder.exists()]


def vendor_link_flags(name: str) -> list[str]:
  folders = [folder / "lib" for folder in vendor_folders(name)]
  # NVIDIA's libraries are in Python packages, which JAX loads when it starts.
  flags = [f"-Wl,-rpath,{folder}" for folder in folders if name != "cuda"]
  flags += [f"-L{folder}" for folder in folders]
  return flags + [f"-l:{library}" for library in GPU_LIBRARIES[name]]


def _conditions() -> list[str]:
  """What `select` may ask about the machine that the compiler targets."""
  machine = _run(*COMPILER, "-dumpmachine").partition("-")[0]
  cpu = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
  system = "macos" if sys.platform == "darwin" else sys.platform
  return [f"@platforms//cpu:{cpu}", f"@platforms//os:{system}"]


def _describe(label: str) -> tuple[list[Job], list[str]]:
  """What to compile for a target and all that it depends on, and what to link it with."""
  targets = functools.cache(functools.partial(BAZEL.targets, conditions=_conditions()))
  jobs: list[Job] = []
  link_flags: list[str] = []

  @functools.cache
  def visit(package: str, name: str) -> None:
    target = targets(package)[name]
    flags = list(target.get("copts", ()))
    for dependency in (*target.get("deps", ()), *target.get("implementation_deps", ())):
      folder, part = BAZEL.split(dependency, package)
      repository = folder.removeprefix("@").removesuffix("//")
      if repository in GPU_LIBRARIES and part == "headers":
        flags += [f"-isystem{each / 'include'}" for each in vendor_folders(repository)]
      elif repository in GPU_LIBRARIES:
        link_flags.extend(vendor_link_flags(repository))
      elif repository != "python":  # Every source gets Python's headers.
        visit(folder, part)
    sources = (ROOT.joinpath(*BAZEL.split(each, package)) for each in target.get("srcs", ()))
    jobs.extend((source, flags) for source in sources if source.suffix == ".cc")
    link_flags.extend([*target.get("linkopts", ()), *["-shared"] * target.get("linkshared", 0)])

  visit(*BAZEL.split(label))
  # The linker keeps the first copy of an inline function, which should run on any processor.
  return sorted(jobs, key=lambda job: ".simd." in job[0].name), link_flags


def _is_fresh(target: pathlib.Path, inputs: list[pathlib.Path]) -> bool:
  built = target.stat().st_mtime if target.exists() else 0
  return all(each.exists() and each.stat().st_mtime <= built for each in inputs)


def _run(*command: str | pathlib.Path) -> str:
  try:
    return subprocess.check_output(command, cwd=ROOT, text=True)
  except subprocess.CalledProcessError as error:
    sys.exit(error.returncode)
  except FileNotFoundError:
    sys.exit(f"Building the plugin needs a C++17 compiler. {command[0]} is missing: set CXX.")


def _compile(job: Job, folder: pathlib.Path) -> pathlib.Path:
  includes = _headers("pybind11"), _headers("jaxlib"), sysconfig.get_paths()["include"]
  command = [*COMPILER, "-fPIC", "-DNDEBUG", "-I.", *(f"-isystem{each}" for each in includes)]
  command += [*job[1], *shlex.split(os.environ.get("CXXFLAGS", ""))]
  command += ["-c", str(job[0].relative_to(ROOT))]
  target = folder / f"{job[0].stem}.{hashlib.sha256(repr(command).encode()).hexdigest()[:12]}.o"
  record = target.with_suffix(".d")
  inputs = record.read_text().replace("\\\n", "").split()[1:] if record.exists() else None
  if inputs is None or not _is_fresh(target, [ROOT / each for each in inputs]):
    _run(*command, "-MMD", "-MT", "object", "-MF", record, "-o", target)
  return target


def build(name: str, target: pathlib.Path, folder: pathlib.Path) -> None:
  """Builds one plugin into `target`. It reuses the objects in `folder` that are up to date."""
  jobs, link_flags = _describe(LABELS[name])
  for each in (folder, target.parent):
    each.mkdir(parents=True, exist_ok=True)
  with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
    objects = list(pool.map(lambda job: _compile(job, folder), jobs))
  link_flags += shlex.split(os.environ.get("LDFLAGS", ""))
  _run(*COMPILER, "-pthread", *objects, *link_flags, "-o", target)


def main(names: list[str]) -> None:
  if unknown := set(names) - LABELS.keys():
    sys.exit(f"Expected any of {', '.join(LABELS)}, got {', '.join(unknown)}.")
  for name in names or ["cpu"]:
    package, _ = BAZEL.split(LABELS[name])
    target = ROOT / package / f"_{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    build(
      name,
      ROOT / ".cache" / "kernels_test" if name == "test" else target,
      ROOT / ".cache" / "native",
    )


if __name__ == "__main__":
  main(sys.argv[1:])
