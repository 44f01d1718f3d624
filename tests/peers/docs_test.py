"""The code of the guide that needs PyTorch runs."""

import contextlib
import tempfile

from absl.testing import absltest

from tests.support import harness


class DocsTest(harness.TestCase):
  def test_guide(self):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
      self.assert_page_runs("docs/guides/streaming.md")


if __name__ == "__main__":
  absltest.main()
