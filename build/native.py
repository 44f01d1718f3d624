"""Compiles the plugins in place with the C++ compiler alone, as the BUILD files describe them.

It needs jaxlib's and pybind11's headers, and no network. CXX, CXXFLAGS and LDFLAGS are honoured,
and may name a compiler for another machine.
"""

import argparse
import concurrent.futures
import functools
import hashlib
import importlib.util
import os
import pathlib
import re
import runpy
import subprocess
import sys
import sysconfig
import types

ROOT = pathlib.Path(__file__).resolve().parent.parent
# By path, because setup.py and Bazel run this file from other folders.
BAZEL, COMPILER = (
  types.SimpleNamespace(**runpy.run_path(str(ROOT / "build" / name)))
  for name in ("bazel_files.py", "compiler.py")
)
GPU_LIBRARIES = BAZEL.definitions("//jaxlib_ext:build_defs.bzl")["GPU_LIBRARIES"]
LABELS = {name: f"//jaxlib_ext:_{name}.so" for name in ("cpu", *GPU_LIBRARIES)}
LABELS["test"] = "//tests/native:kernels_test"
LABELS["imitation"] = "//tests/nvidia:_imitation.so"

Job = tuple[pathlib.Path, list[str]]  # A source and its flags.

find_compiler = functools.cache(COMPILER.find)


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


def _describe(label: str) -> tuple[list[Job], list[str]]:
  """What to compile for a target and all that it depends on, and what to link it with."""
  conditions = [
    f"@platforms//cpu:{find_compiler().cpu}",
    f"@platforms//os:{find_compiler().system}",
  ]
  targets = functools.cache(functools.partial(BAZEL.targets, conditions=conditions))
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


def _run(*command: str | pathlib.Path) -> None:
  if status := subprocess.call(command, cwd=ROOT):
    sys.exit(status)


def _object(job: Job, folder: pathlib.Path) -> tuple[pathlib.Path, list[str]]:
  """The job's object file, and the command that makes it."""
  compiler, source = find_compiler(), job[0].relative_to(ROOT).as_posix()
  command = [*compiler.command, "-DNDEBUG", "-I."]
  command += [f"-isystem{_headers(package)}" for package in ("pybind11", "jaxlib")]
  command += [*job[1], *compiler.compile_flags, "-c", source]
  digest = hashlib.sha256(repr(command).encode()).hexdigest()[:12]
  return folder / f"{job[0].stem}.{digest}.o", command


def _is_compiled(target: pathlib.Path) -> bool:
  if not (record := target.with_suffix(".d")).exists():
    return False
  # A rule of a makefile: blanks part its names, except after a backslash.
  names = re.findall(r"(?:\\ |\S)+", os.fsdecode(record.read_bytes()))[1:]
  return _is_fresh(target, [ROOT / name.replace("\\ ", " ") for name in names if name != "\\"])


def _compile(target: pathlib.Path, command: list[str]) -> str:
  _run(*command, "-MMD", "-MT", "object", "-MF", target.with_suffix(".d"), "-o", target)
  variants = [each.partition("=")[2] for each in command if each.startswith("-DJAX_EXT_ISA=")]
  return " for ".join([command[-1], *variants])


def build(outputs: dict[str, pathlib.Path], folder: pathlib.Path) -> None:
  """Builds each named target into its file. It reuses the objects in `folder` that are current."""
  folder.mkdir(parents=True, exist_ok=True)
  described = {name: _describe(LABELS[name]) for name in outputs}
  objects = {
    name: dict(_object(job, folder) for job in jobs) for name, (jobs, _) in described.items()
  }
  stale = {o: c for each in objects.values() for o, c in each.items() if not _is_compiled(o)}
  pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
  try:
    # The kernels take longest, so they start first.
    order = sorted(stale, key=lambda each: ".simd." not in each.name)
    futures = [pool.submit(_compile, each, stale[each]) for each in order]
    for done, future in enumerate(concurrent.futures.as_completed(futures), 1):
      print(f"[{done}/{len(futures)}] Compiled {future.result()}", flush=True)
  finally:
    pool.shutdown(cancel_futures=True)  # Stop at the first error.
  for name, target in outputs.items():
    target.parent.mkdir(parents=True, exist_ok=True)
    # Zig takes the last of -static and -shared for the kind of file to make.
    flags = [*find_compiler().link_flags(for_python=name != "test"), *described[name][1]]
    _run(*find_compiler().command, *objects[name], *flags, "-o", target)


def _usual_place(name: str) -> pathlib.Path:
  if name == "test":
    return ROOT / ".cache" / ("kernels_test" + ".exe" * (find_compiler().system == "windows"))
  package, _ = BAZEL.split(LABELS[name])
  return ROOT / package / f"_{name}{sysconfig.get_config_var('EXT_SUFFIX')}"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument(
    "names",
    nargs="*",
    help="cpu (the default), cuda or rocm; test, the native tests, as .cache/kernels_test; "
    "imitation, for tests/nvidia, which needs NVIDIA's headers",
  )
  parser.add_argument("--output", type=pathlib.Path, help="the file to make, for one name")
  arguments = parser.parse_args()
  names = arguments.names or ["cpu"]
  if unknown := set(names) - LABELS.keys():
    sys.exit(f"Expected any of {', '.join(LABELS)}, got {', '.join(unknown)}.")
  if arguments.output and len(names) > 1:
    sys.exit(f"Expected one name with --output, got {', '.join(names)}.")
  try:
    outputs = {name: (arguments.output or _usual_place(name)).resolve() for name in names}
    build(outputs, ROOT / ".cache" / "native")
  except COMPILER.Unusable as error:
    sys.exit(f"The plugin cannot be built: {error}")


if __name__ == "__main__":
  main()
