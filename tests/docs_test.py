"""The manual's code runs."""

import re

from absl.testing import absltest, parameterized

from tests import harness


class DocsTest(harness.TestCase):
  @parameterized.parameters("attention", "devices", "recurrent", "transformations")
  def test_page(self, name):
    page = harness.ROOT / "docs" / f"{name}.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    self.assertNotEmpty(blocks)
    exec(compile("\n".join(blocks), str(page), "exec"), {})


if __name__ == "__main__":
  absltest.main()
