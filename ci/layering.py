"""Holds the Python imports to the BUILD files, whose visibility Bazel enforces in turn.

Bazel checks C++ includes against deps, but Python finds any module that is in the runfiles.
"""

import ast
import pathlib
import sys
from collections.abc import Iterator

from bazel_files import ROOT, split, targets

Label = tuple[str, str]


def imported_files(path: pathlib.Path) -> Iterator[pathlib.Path]:
  for node in ast.walk(ast.parse(path.read_text("utf-8"))):
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jax_ext"):
      for name in node.names:
        module = ROOT.joinpath(*f"{node.module}.{name.name}".split("."))
        forms = (
          each for at in (module, module.parent) for each in (f"{at}.py", at / "__init__.py")
        )
        yield next(each for each in map(pathlib.Path, forms) if each.exists())


def main() -> None:
  packages = (path.parent.relative_to(ROOT).as_posix() for path in ROOT.glob("jax_ext/**/BUILD*"))
  libraries = {(each, name): rule for each in packages for name, rule in targets(each).items()}
  owners = {
    ROOT / package / source: (package, name)
    for (package, name), rule in libraries.items()
    for source in rule.get("srcs", ())
  }

  def reachable(label: Label) -> set[Label]:
    deps = (split(each, label[0]) for each in libraries.get(label, {}).get("deps", ()))
    return {label}.union(*map(reachable, deps))

  faults = [
    f"{path} is in no library" for path in ROOT.glob("jax_ext/**/*.py") if path not in owners
  ]
  for path, label in owners.items():
    faults += [
      f"{path} imports {other}, on which //{':'.join(label)} does not depend"
      for other in imported_files(path)
      if owners.get(other) not in reachable(label)
    ]
  sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
  main()
