"""The code on the manual's pages about frameworks runs."""

from absl.testing import absltest

from tests.support import harness


class DocsTest(harness.TestCase):
  def test_page(self):
    self.assert_page_runs("docs/frameworks.md")

  def test_guide(self):
    self.assert_page_runs("docs/guides/speed-up.md")

  def test_encoder_guide(self):
    self.assert_page_runs("docs/guides/encoder.md")


if __name__ == "__main__":
  absltest.main()
