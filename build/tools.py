"""Finds programs such as Bazel, or installs them from conda-forge into the checkout.

`python tools.py SPEC` installs one, and prints the folder of its executables. With a conda platform
after it, such as win-64, it installs that platform's build, and prints the whole folder.
"""

import contextlib
import os
import pathlib
import re
import shutil
import subprocess
import sys

import environment

BAZEL_VERSION = (environment.ROOT / ".bazelversion").read_text().strip()


def install_program(spec: str, *platform: str) -> pathlib.Path | None:
  """Returns the folder that holds the program, or None if it cannot be installed here."""
  folder = environment.ROOT / ".cache" / "tools" / "-".join([re.split("[=<>]", spec)[0], *platform])
  finished = folder / "installed"
  if not finished.exists() or finished.read_text() != spec:
    environment.install("py-rattler==0.30.*")
    print(f"Installing {spec} from conda-forge into {folder}", flush=True)
    installer = environment.ROOT / "build" / "conda_forge.py"
    if subprocess.call([environment.PYTHON, installer, spec, folder, *platform], stdout=sys.stderr):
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
  folder = install_program(f"bazel=={BAZEL_VERSION}")
  if folder is None:
    return None
  # What the package's own `bazel` wrapper runs, without its splitting of arguments at spaces.
  return [
    "env",
    f"JAVA_HOME={folder / 'lib' / 'jvm'}",
    os.fspath(folder / "bin" / "bazel-real"),
    f"--output_user_root={folder / 'share' / 'bazel'}",
  ]


if __name__ == "__main__":
  with contextlib.redirect_stdout(sys.stderr):
    found = install_program(*sys.argv[1:])
  if not found:
    sys.exit(f"conda-forge has no {sys.argv[1]} for this machine.")
  print(found if sys.argv[2:] else found / "bin")
