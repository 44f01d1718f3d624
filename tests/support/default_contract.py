"""The recurrent contract for calls that name nothing, on an NVIDIA GPU or its imitation."""

import zlib
from unittest import mock

import jax

from jax_ext._src.fused.operation import Operation
from tests.support import harness, recurrent_contract


class DefaultContract(recurrent_contract.VendorContract):
  """The same calls, with the name taken away."""

  implementation = "cudnn"

  def setUp(self):
    super().setUp()
    if not harness.THOROUGH and zlib.crc32(self._testMethodName.encode()) % 6:
      self.skipTest("a quick run takes a share, as most are the very programs that ran by name")
    named = Operation.implementation
    unnamed = lambda self, given: named(self, None if given == "cudnn" else given)  # noqa: E731
    self.enter_context(mock.patch.object(Operation, "implementation", unnamed))

  def assert_fused(self, function, *arguments, kernel):
    narrow = jax.tree.leaves(arguments)[0].dtype.itemsize == 2
    # Where cuDNN would loop over mapped weights, the default is plain JAX.
    loops = "test_vmap" in self.id() and "grad_of_vmap_of_the_first" not in self.id()
    allowed = [{"cudnn_float32" if narrow else kernel}, *[set()] * loops]
    self.assertIn(harness.backends(function, *arguments), allowed)
