"""Checks of the CUDA back ends that need NVIDIA's packages, but no GPU."""

from unittest import mock

import jax

from jax_ext._src.recurrent.cudnn import Cudnn


def serve_cudnn_on_the_cpu(module):
  """Sends `implementation="cudnn"` to the handlers in a module of imitation/."""
  for name, handler in module.targets().items():
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
  mock.patch.object(Cudnn, "runs_on", return_value=True).start()
