"""Runs Python's command line with imitations in place of a GPU: a script, or -m and a module."""

import runpy
import sys
from unittest import mock

import jax

from jax_ext._src.explain import selfcheck
from tests import nvidia
from tests.cuda import emulator

if __name__ == "__main__":
  nvidia.stand_in()
  emulator.stand_in()
  mock.patch.object(selfcheck, "_devices", lambda: {"cuda": jax.devices()}).start()
  is_module = sys.argv[1] == "-m"
  del sys.argv[: 1 + is_module]
  (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
