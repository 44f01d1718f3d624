"""What the suites of the converters share."""

import pathlib
import tempfile

import numpy as np

from tests.support import harness

X = np.random.default_rng(0).standard_normal((3, 7, 4), np.float32)


class TestCase(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

  def assert_computes(self, loaded, expected, x=X):
    layer, weights = loaded
    self.assert_close(layer(weights, x)[0], expected)

  def assert_damage_is_reported(self, read, path):
    """Of a file that is empty, cut short, or of another format."""
    whole = path.read_bytes()
    read(path)
    cuts = [whole[: int(share * len(whole))] for share in (0, 0.01, 0.3, 0.6, 0.99)]
    for damaged in (*cuts, b"version https://git-lfs.github.com/spec/v1\n", b"<html>Not found"):
      path.write_bytes(damaged)
      with self.subTest(len(damaged)), self.assertRaisesRegex(ValueError, f"whole .*{path.name}"):
        read(path)
