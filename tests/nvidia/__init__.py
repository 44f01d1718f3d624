"""Checks of the CUDA back ends that need NVIDIA's packages, but no GPU."""

import importlib

import jax

from tests.support import fmha_imitation


def stand_in(module="_imitation"):
  """From now on the CPU stands in for an H100, and a module of imitation/ for its cuDNN.

  Bazel builds the module, and so does `python build/native.py imitation`.
  """
  handlers = importlib.import_module(f"{__name__}.{module}")
  for name, handler in handlers.targets().items():
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
  fmha_imitation.stand_in_for_a_gpu()
  return handlers
