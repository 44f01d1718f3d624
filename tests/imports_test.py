"""Watching for an import works beside other libraries' import hooks."""

import importlib
import sys
from unittest import mock

from absl.testing import absltest, parameterized

from jax_ext._src.imports import ImportWatcher

MODULE = "colorsys"


class AsksAllTheOthers:
  """A hook that finds a module as many do, by asking every finder but itself."""

  def find_spec(self, *arguments):
    specs = (finder.find_spec(*arguments) for finder in sys.meta_path if finder is not self)
    return next(filter(None, specs), None)


class ImportWatcherTest(parameterized.TestCase):
  @parameterized.parameters(0, 1, 2)
  def test_each_watcher_hears_once_wherever_another_hook_stands(self, place):
    self.enter_context(mock.patch.object(sys, "meta_path", list(sys.meta_path)))
    self.enter_context(mock.patch.dict(sys.modules))
    sys.modules.pop(MODULE, None)
    first, second = [], []
    ImportWatcher([MODULE], first.append).install()
    ImportWatcher([MODULE], second.append).install()
    sys.meta_path.insert(place, AsksAllTheOthers())
    self.assertEqual(importlib.import_module(MODULE).rgb_to_hsv(0, 0, 0), (0, 0, 0))
    self.assertEqual((first, second), ([MODULE], [MODULE]))


if __name__ == "__main__":
  absltest.main()
