"""Exported programs: symbolic sizes, a new process, and the artefacts that users have stored."""

import pathlib
import tempfile

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_ext
from tests.support import exportable, harness

RUN = """
import os, pathlib, jax, jax_ext, numpy as np
folder = pathlib.Path(os.environ["FOLDER"])
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
results = program.call(*np.load(folder / "inputs.npz").values())
np.savez(folder / "results", *jax.tree.leaves(results))
"""


def expected(name, arrays):
  with jax_ext.default_implementation("xla"):
    return jax.jit(exportable.PROGRAMS[name][0])(*arrays)


class ExportTest(harness.TestCase):
  @parameterized.parameters(*exportable.PROGRAMS)
  def test_stored_and_fresh_artefacts(self, name):
    stored = jax.export.deserialize(bytearray((exportable.FOLDER / f"{name}.bin").read_bytes()))
    arrays = exportable.inputs(name, 3, 11)
    wanted = expected(name, arrays)
    for program in (stored, exportable.export(name)):
      self.assertIn("custom_call @jax_ext_", program.mlir_module())
      self.assert_close(program.call(*arrays), wanted)

  def test_a_new_process_needs_only_the_import(self):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    (folder / "program").write_bytes(exportable.export("attention").serialize())
    np.savez(folder / "inputs", *(arrays := exportable.inputs("attention", 1, 70)))
    run = harness.run_python(RUN, FOLDER=str(folder))
    self.assertEqual(run.returncode, 0, run.stderr)
    with np.load(folder / "results.npz") as results:
      self.assert_close(list(results.values()), jax.tree.leaves(expected("attention", arrays)))

  def test_for_several_platforms_at_once(self):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 4"), np.float32)
    gradient = jax.jit(jax.grad(lambda x: (jax_ext.nn.dot_product_attention(x, x, x) ** 2).sum()))
    program = jax.export.export(
      gradient, platforms=("cpu", "tpu"), disabled_checks=jax_ext.export_checks()
    )(x)
    array = exportable.inputs("attention", 2, 9)[0]
    self.assert_close(program.call(array), gradient(array))


if __name__ == "__main__":
  absltest.main()
