"""`python -m jax_ext check` passes where all is well, and only there."""

import contextlib
import io
import itertools
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest

from jax_ext._src.attention.backends.cpu import Cpu
from jax_ext._src.explain import scaling, selfcheck
from tests.support import harness


def command(*arguments):
  code = (
    f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_module('jax_ext', None, '__main__')"
  )
  return harness.run_python(code)


class SelfCheckTest(harness.TestCase):
  def report(self, cases):
    chosen = list(itertools.islice(selfcheck._cases(), cases))
    with mock.patch.object(selfcheck, "_cases", return_value=chosen):
      with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = selfcheck.run(harness.DEVICE)
    return status, printed.getvalue()

  def test_it_passes_here(self):
    status, text = self.report(None if harness.THOROUGH or harness.DEVICE != "cpu" else 1)
    self.assertEqual(status, 0, text)
    self.assertRegex(text, rf"jax {jax.__version__}(.|\n)*instruction set \w+")
    self.assertRegex(text, r"\| cpu \| attention.* \| cpu \| bfloat16 \| .* \| ok \|")

  def test_it_finds_a_wrong_number_and_an_error(self):
    self.addCleanup(jax.clear_caches)
    self.enter_context(mock.patch.object(selfcheck, "_TYPES", ("float32",)))
    for fault, words in (
      ({"return_value": {"scale": np.float64(0.13)}}, "FAILED: above"),
      ({"side_effect": RuntimeError("no driver")}, "FAILED: no driver"),
    ):
      jax.clear_caches()
      with mock.patch.object(Cpu, "attributes", **fault):
        status, text = self.report(1)
      self.assertEqual(status, 1)
      self.assertIn(words, text)

  def test_the_scaling_command(self):
    with contextlib.redirect_stdout(io.StringIO()) as output:
      self.assertEqual(scaling.run(length=32), 0)
    header, _, *rows = output.getvalue().splitlines()
    self.assertLen(rows, 8)
    for row in rows:
      self.assertEqual(row.count("×"), header.count("speed-up"))
      self.assertRegex(row, r"\| (forward|training) \| \d+\.\d \|")

  def test_a_required_device_that_is_missing(self):
    absent = "rocm" if harness.DEVICE != "rocm" else "cuda"
    run = command("check", "--require", absent)
    self.assertEqual(run.returncode, 1, run.stderr)
    self.assertIn(f"JAX found no {absent} device", run.stdout)


if __name__ == "__main__":
  absltest.main()
