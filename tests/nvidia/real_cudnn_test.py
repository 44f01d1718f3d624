"""The real cuDNN accepts the handler's descriptors and forward call, and has our weights' offsets.

With no GPU it computes nothing.
"""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import rnn
from jax_ext._src import plugin
from jax_ext._src.recurrent import cudnn
from tests import harness, nvidia
from tests.recurrent_cases import KINDS, sized

plugin.load_nvidia_libraries()
from tests.nvidia import _real_cudnn  # noqa: E402

nvidia.serve_cudnn_on_the_cpu(_real_cudnn)


class RealCudnnTest(harness.TestCase):
  @parameterized.product(
    kind=[kind for kind in KINDS if kind != "gru_reset_before"],
    dtype=("float32", "float16", "float64"),
  )
  def test_accepts_our_calls(self, kind, dtype):
    for layers, bidirectional, bias in itertools.product((1, 3), *[(False, True)] * 2):
      precision = "default" if bias else "highest"
      layer = KINDS[kind](5, 9, layers, bidirectional=bidirectional, bias=bias, precision=precision)
      lengths = np.array([4, 0, 2]) if bidirectional else None
      case = sized(layer, 3, 4, dtype=jnp.dtype(dtype), states=bias, lengths=lengths)
      before = _real_cudnn.counts().get("accepted passes", 0)
      with jax.enable_x64(dtype == "float64"):
        jax.block_until_ready(case.apply("cudnn", case.arrays))
      self.assertEqual(_real_cudnn.counts()["accepted passes"], before + 1)

  def test_bfloat16_gets_as_far_as_the_device(self):
    """Past the descriptors and the offsets, cuDNN wants a recent GPU, and the handle names none."""
    case = sized(rnn.LSTM(5, 9, 2, bidirectional=True), 3, 4, dtype=jnp.bfloat16)
    with self.assertRaisesRegex(Exception, "TempSpaceSizes failed with CUDNN_STATUS_NOT_SUPPORTED"):
      jax.block_until_ready(case.apply("cudnn", case.arrays))

  def test_a_refusal_is_readable(self):
    case = sized(rnn.GRU(2, 3), 1, 70_000)
    with (
      mock.patch.object(cudnn, "_MOST_STEPS", 10**6),
      self.assertRaisesRegex(
        Exception, "cudnnSetRNNDataDescriptor failed with CUDNN_STATUS_NOT_SUPP"
      ),
    ):
      jax.block_until_ready(case.apply("cudnn", case.arrays))


if __name__ == "__main__":
  absltest.main()
