"""Reads the BUILD files without Bazel. They are valid Python, given stand-ins for the rules."""

import functools
import pathlib
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parent.parent
_BUILT_IN_RULES = ("alias", "config_setting", "filegroup", "package_group", "test_suite")

Attributes = dict[str, Any]


def split(label: str, package: str = "") -> tuple[str, str]:
  """The package and name of a label that stands in `package`. Other repositories' start with @."""
  if not label.startswith(("//", "@")):
    return package, label.removeprefix(":")
  folder, _, name = label.removeprefix("//").partition(":")
  return folder, name or folder.rpartition("/")[2].removeprefix("@")


class _Package:
  """What a BUILD file can call, and the targets that it has declared."""

  def __init__(self, name: str, conditions: Collection[str]) -> None:
    self.folder, self.conditions = ROOT / name, conditions
    self.visibility: Sequence[str] = ["//visibility:private"]
    self.targets: dict[str, Attributes] = {}

  def declare(self, rule: str, /, **attributes: Any) -> None:
    given = {key: value for key, value in attributes.items() if value is not None}
    self.targets[given["name"]] = {"rule": rule, "visibility": self.visibility, **given}

  def package(self, default_visibility: Sequence[str] = (), **_: Any) -> None:
    self.visibility = default_visibility or self.visibility

  def exports_files(self, srcs: Sequence[str], visibility: Sequence[str] = ()) -> None:
    for name in srcs:
      self.declare("exports_files", name=name, visibility=visibility or ["//visibility:public"])

  def select(self, choices: Mapping[str, Any]) -> Any:
    holding = (condition for condition in choices if condition in self.conditions)
    return choices[next(holding, "//conditions:default")]

  def glob(self, include: Sequence[str], exclude: Sequence[str] = (), **_: Any) -> list[str]:
    def matches(patterns: Sequence[str]) -> set[pathlib.Path]:
      patterns = [each + "/*" if each.endswith("**") else each for each in patterns]
      paths = (path for pattern in patterns for path in self.folder.glob(pattern))
      return {path.relative_to(self.folder) for path in paths if path.is_file()}

    def in_subpackage(path: pathlib.Path) -> bool:
      return any((self.folder / each / "BUILD.bazel").exists() for each in path.parents[:-1])

    found = matches(include) - matches(exclude)
    return sorted(path.as_posix() for path in found if not in_subpackage(path))

  def subpackages(self, include: Sequence[str]) -> list[str]:
    files = (file for pattern in include for file in self.folder.glob(f"{pattern}/BUILD.bazel"))
    return sorted(file.parent.relative_to(self.folder).as_posix() for file in files)

  def run(self, package: str, file: str) -> dict[str, Any]:
    """Runs a BUILD or .bzl file, and returns the names that it defines."""

    def load(label: str, *symbols: str) -> None:
      loaded = {} if label.startswith("@") else self.run(*split(label, package))
      for symbol in symbols:
        names[symbol] = loaded[symbol] if loaded else functools.partial(self.declare, symbol)

    native = {rule: functools.partial(self.declare, rule) for rule in _BUILT_IN_RULES}
    functions = self.exports_files, self.glob, self.package, self.subpackages
    native |= {function.__name__: function for function in functions}
    names = dict(native, load=load, select=self.select, native=types.SimpleNamespace(**native))
    path = ROOT / package / file
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), names)
    return names


def targets(package: str, conditions: Collection[str] = ()) -> dict[str, Attributes]:
  """A package's targets by name, with macros and globs expanded.

  Args:
    package: its folder, such as `jaxlib_ext/cpu`.
    conditions: the keys of `select` that hold, as they are written there.

  Returns:
    Each target's attributes, which always include `rule` and `visibility`.
  """
  declared = _Package(package, conditions)
  declared.run(package, "BUILD.bazel")
  return declared.targets


def definitions(label: str) -> dict[str, Any]:
  """The names that a .bzl file defines."""
  package, file = split(label)
  return _Package(package, ()).run(package, file)
