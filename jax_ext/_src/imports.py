"""Acts on a module once it has been imported, without importing it."""

import functools
import importlib.abc
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher(importlib.abc.MetaPathFinder):
  """Calls back with a module's name when it has been imported."""

  def __init__(self, names: Collection[str], callback: Callable[[str], None]) -> None:
    self._names, self._callback = names, callback
    self._sought: set[str] = set()  # Another hook may ask all the finders in turn, this one too.

  def install(self) -> Callable[[], None]:
    """Returns a function that removes it again."""
    sys.meta_path.insert(0, self)
    return functools.partial(sys.meta_path.remove, self)

  def find_spec(
    self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
  ) -> ModuleSpec | None:
    if name not in self._names or name in self._sought:
      return None
    later = sys.meta_path[sys.meta_path.index(self) + 1 :]
    specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
    self._sought.add(name)
    try:
      spec = next(filter(None, specs), None)
    finally:
      self._sought.remove(name)
    if spec and spec.loader:
      spec.loader = _Loader(spec, spec.loader, self._callback)  # type: ignore[assignment]
    return spec


class _Loader:
  """Stands in for a module's loader until that has run."""

  def __init__(
    self, spec: ModuleSpec, loader: importlib.abc.Loader, callback: Callable[[str], None]
  ) -> None:
    self._spec, self._loader, self._callback = spec, loader, callback

  def __getattr__(self, name: str) -> object:
    return getattr(self._loader, name)

  def exec_module(self, module: ModuleType) -> None:
    module.__loader__ = self._spec.loader = self._loader
    self._loader.exec_module(module)
    self._callback(module.__name__)
