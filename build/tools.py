"""Finds Bazel and buildifier, or installs them from conda-forge into the checkout."""

import os
import pathlib
import shutil
import subprocess

import environment

BAZEL_VERSION = (environment.ROOT / ".bazelversion").read_text().strip()


def install_program(name: str, spec: str) -> pathlib.Path | None:
  """Returns the folder that holds the program, or None if it cannot be installed here."""
  folder = environment.ROOT / ".cache" / "tools" / name
  finished = folder / "installed"
  if not finished.exists() or finished.read_text() != spec:
    environment.install("py-rattler")
    print(f"Installing {spec} from conda-forge into {folder}", flush=True)
    installer = environment.ROOT / "build" / "conda_forge.py"
    if subprocess.call([environment.PYTHON, installer, spec, folder]):
      return None
    finished.write_text(spec)
  return folder


def _is_our_bazel(program: str) -> bool:
  try:
    answer = subprocess.check_output(
      [program, "--version"], cwd=environment.ROOT, text=True, timeout=120
    )
  except (OSError, subprocess.SubprocessError):
    return False
  return f"bazel {BAZEL_VERSION.partition('.')[0]}." in answer


def find_bazel() -> list[str] | None:
  """Returns the command that starts Bazel, or None if this machine cannot have it."""
  for name in ("bazelisk", "bazel"):
    if (program := shutil.which(name)) and _is_our_bazel(program):
      return [program]
  folder = install_program("bazel", f"bazel=={BAZEL_VERSION}")
  if folder is None:
    return None
  # What the package's own `bazel` wrapper runs, without its splitting of arguments at spaces.
  return [
    "env",
    f"JAVA_HOME={folder / 'lib' / 'jvm'}",
    os.fspath(folder / "bin" / "bazel-real"),
    f"--output_user_root={folder / 'share' / 'bazel'}",
  ]
