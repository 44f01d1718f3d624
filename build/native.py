"""Compiles the plugins in place with the C++ compiler alone: python native.py [cpu] [cuda] [rocm].

`test` builds the native tests, for whatever machine the compiler targets, as .cache/kernels_test.
It needs jaxlib's and pybind11's headers, and no network. CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import concurrent.futures
import hashlib
import importlib.util
import os
import pathlib
import runpy
import shlex
import subprocess
import sys
import sysconfig

ROOT = pathlib.Path(__file__).resolve().parent.parent
FLAGS = runpy.run_path(str(ROOT / "jaxlib_ext" / "build_flags.bzl"))
COMPILER = shlex.split(os.environ.get("CXX", "c++"))

Job = tuple[pathlib.Path, list[str]]  # A source and its own flags.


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
    header, advice = "cudnn.h", "Install NVIDIA's packages with `python build/build.py setup cuda`."
  if not any((folder / "include" / header).exists() for folder in folders):
    sys.exit(f"Building for {name} needs {header}. {advice}")
  return [folder for folder in folders if folder.exists()]


def vendor_link_flags(name: str) -> list[str]:
  folders = [folder / "lib" for folder in vendor_folders(name)]
  # NVIDIA's libraries are in Python packages, which jax_ext finds when it is imported.
  flags = [f"-Wl,-rpath,{folder}" for folder in folders if name != "cuda"]
  flags += [f"-L{folder}" for folder in folders]
  return flags + [f"-l:{library}" for library in FLAGS["GPU_VENDORS"][name]["libraries"]]


def _sources(pattern: str) -> list[pathlib.Path]:
  return sorted((ROOT / "jaxlib_ext").glob(pattern))


def _architecture() -> str:
  machine = _run(*COMPILER, "-dumpmachine").partition("-")[0]
  return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def _describe(name: str) -> tuple[list[Job], list[str]]:
  """What to compile for a plugin, and what to link it with."""
  jobs: list[Job] = [(x, []) for x in _sources("common/*.cc") + _sources("gpu/rnn_descriptor.cc")]
  if name in ("cpu", "test"):
    jobs += [(source, []) for source in _sources("cpu/**/*.cc") if ".simd." not in source.name]
    architectures = "any", _architecture()
    for isa, description in FLAGS["INSTRUCTION_SETS"].items():
      if description["architecture"] in architectures:
        jobs += [(source, FLAGS["simd_flags"](isa)) for source in _sources("cpu/**/*.simd.cc")]
    if name == "test":
      jobs = [job for job in jobs if job[0].name != "module.cc"]
      jobs += [(source, ["-O1"]) for source in sorted(ROOT.glob("tests/native/*.cc"))]
    return jobs, []
  vendor, folders = FLAGS["GPU_VENDORS"][name], vendor_folders(name)
  flags = [*vendor["flags"], *(f"-isystem{folder / 'include'}" for folder in folders)]
  jobs += [(ROOT / "jaxlib_ext" / each, flags) for each in (*FLAGS["GPU_CORE"], vendor["source"])]
  jobs += [(source, [f"-DJAX_EXT_MODULE=_{name}"]) for source in _sources("gpu/module.cc")]
  return jobs, vendor_link_flags(name)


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
  command += [*FLAGS["COMMON_FLAGS"], *job[1], *shlex.split(os.environ.get("CXXFLAGS", ""))]
  command += ["-c", str(job[0].relative_to(ROOT))]
  target = folder / f"{job[0].stem}.{hashlib.sha256(repr(command).encode()).hexdigest()[:12]}.o"
  record = target.with_suffix(".d")
  inputs = record.read_text().replace("\\\n", "").split()[1:] if record.exists() else None
  if inputs is None or not _is_fresh(target, [ROOT / each for each in inputs]):
    _run(*command, "-MMD", "-MT", "object", "-MF", record, "-o", target)
  return target


def build(name: str, target: pathlib.Path, folder: pathlib.Path) -> None:
  """Builds one plugin into `target`. It reuses the objects in `folder` that are up to date."""
  jobs, link_flags = _describe(name)
  for each in (folder, target.parent):
    each.mkdir(parents=True, exist_ok=True)
  with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
    objects = list(pool.map(lambda job: _compile(job, folder), jobs))
  if name != "test":
    link_flags += ["-shared", *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]
  link_flags += shlex.split(os.environ.get("LDFLAGS", ""))
  _run(*COMPILER, "-pthread", *objects, *link_flags, "-o", target)


def main(names: list[str]) -> None:
  if unknown := set(names) - {"cpu", "test", *FLAGS["GPU_VENDORS"]}:
    sys.exit(f"Expected any of cpu, cuda, rocm and test, got {', '.join(unknown)}.")
  for name in names or ["cpu"]:
    target = ROOT / "jaxlib_ext" / f"_{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    build(
      name,
      ROOT / ".cache" / "kernels_test" if name == "test" else target,
      ROOT / ".cache" / "native",
    )


if __name__ == "__main__":
  main(sys.argv[1:])
