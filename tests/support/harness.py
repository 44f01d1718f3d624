"""What all suites share: the device check, runs on each instruction set, and comparisons."""

import collections
import contextlib
import doctest
import functools
import inspect
import itertools
import math
import os
import pathlib
import pickle
import random
import re
import subprocess
import sys
import zlib

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_ext
from jax_ext._src.fused import selection
from jaxlib_ext import _cpu
from tests import DEVICE, IMITATED, THOROUGH
from tests.support import fmha_imitation

jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])  # A suite imports JAX before this.
jax.config.update("jax_num_cpu_devices", 8)
try:
  jax.devices("cpu" if IMITATED else DEVICE)
except RuntimeError as error:
  raise SystemExit(f"These tests need a {DEVICE} device, and JAX found none: {error}") from None
jax.config.update("jax_default_matmul_precision", "highest")

_cpu.poison_fresh_memory(True)
if IMITATED:
  fmha_imitation.stand_in_for_a_gpu()

# The CPU's kernels. Elsewhere it is the default, which claims no kernel: at this precision, and in
# the types of most cases, that is plain JAX. Vendors' kernels have contracts of their own.
BEST = ("cpu",) if DEVICE == "cpu" else (None,)
ROOT = pathlib.Path(__file__).parents[2]


@contextlib.contextmanager
def instruction_set(name):
  before = _cpu.instruction_set()
  _cpu.select_instruction_set(name)
  try:
    yield
  finally:
    _cpu.select_instruction_set(before)


@contextlib.contextmanager
def thread_count(threads):
  _cpu.force_thread_count(threads)
  try:
    yield
  finally:
    _cpu.force_thread_count(0)


@contextlib.contextmanager
def strict_mode():
  with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
    yield


def distinct_instruction_sets():
  """Without those that only add integer products, which need rounded activations to show."""
  return [
    name for name in _cpu.supported_instruction_sets() if not name.endswith(("_vnni", "_dot"))
  ]


def _instruction_sets_for(test_id):
  """In a quick run, a seeded fifth of tests get the emulation of AMX in place of another set."""
  *real, emulation = distinct_instruction_sets()
  if THOROUGH:
    return [*real, emulation]
  if zlib.crc32(test_id.encode()) % 5:
    return real
  # The default and the baseline always run.
  return [*(name for index, name in enumerate(real) if index != 1 or name == "baseline"), emulation]


def variants(implementation):
  """Enters each instruction set in turn for the CPU kernels, and once does nothing for others."""
  if implementation != "cpu":
    yield implementation
    return
  for name in _instruction_sets_for(TestCase.running):
    with instruction_set(name):
      yield name


def for_each(*implementations):
  """Runs a test, which takes `implementation`, on each of these and on each instruction set."""

  def decorate(test):
    @parameterized.named_parameters((f"_{name}", name) for name in implementations)
    @functools.wraps(test)
    def run(self, implementation):
      for variant in variants(implementation):
        with self.subTest(variant):
          test(self, implementation)

    return run

  return decorate


def sample(cases, every):
  """All the cases in a thorough run, and otherwise a seeded share of them."""
  cases = list(cases)
  if THOROUGH:
    return cases
  chosen = random.Random(0).sample(range(len(cases)), math.ceil(len(cases) / every))
  return [cases[index] for index in sorted(chosen)]


def product(*groups, **axes):
  """As `parameterized.product`, but a quick run takes a third of the cases off the CPU kernels.

  Those are slow only because XLA must compile them.
  """
  groups += tuple([{name: value} for value in values] for name, values in axes.items())
  cases = [dict(collections.ChainMap(*parts)) for parts in itertools.product(*groups)]
  on_kernels = [case for case in cases if case.get("implementation") == "cpu"]
  others = [case for case in cases if case.get("implementation") != "cpu"]
  return parameterized.parameters(on_kernels + sample(others, 3))


def run_python(code, **variables):
  """Runs code in a fresh interpreter that imports what this one does."""
  path = os.pathsep.join([str(ROOT), *sys.path])
  return subprocess.run(
    [sys.executable, "-P", "-c", code],
    env={**os.environ, "PYTHONPATH": path, **variables},
    capture_output=True,
    text=True,
    timeout=300,
  )


def equations(jaxpr):
  """Every equation of a jaxpr, at any depth."""
  for equation in jaxpr.eqns:
    yield equation
    for inner in jax.extend.core.jaxprs_in_params(equation.params):
      yield from equations(inner)


def lowered(function, *arguments, platform=None):
  traced = (function if hasattr(function, "trace") else jax.jit(function)).trace(*arguments)
  return traced.lower(lowering_platforms=platform and (platform,))


def backends(function, *arguments, platform=None):
  """Those that lowering took, other than the reference, read from the program's own text."""
  text = lowered(function, *arguments, platform=platform).as_text(debug_info=True)
  return set(re.findall(r"jax_ext\.(\w+)\.(?:forward|backward)", text)) - {"xla"}


class TestCase(parameterized.TestCase):
  running = ""  # The name of the test in hand.

  def setUp(self):
    super().setUp()
    TestCase.running = self._testMethodName
    selection.warn_once.cache_clear()

  def assert_close(self, actual, expected, tolerance=1e-5, label="", floor=1):
    """Compares pytrees of one shape. The bound is relative to each array's size, or to `floor`.

    A 16-bit result is allowed one rounding more. NaN and infinities must match exactly.
    """
    leaves, structure = jax.tree.flatten_with_path(actual)
    for (path, got), wanted in zip(leaves, structure.flatten_up_to(expected), strict=True):
      name = f"{label} {jax.tree_util.keystr(path)}"
      narrow = jnp.issubdtype(got.dtype, jnp.floating) and got.dtype.itemsize == 2
      rounding = float(jnp.finfo(got.dtype).eps) / 2 if narrow else 0
      got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
      self.assertEqual(got.shape, wanted.shape, name)
      size = np.abs(wanted[np.isfinite(wanted)]).max(initial=floor)
      np.testing.assert_allclose(got, wanted, rtol=rounding, atol=tolerance * size, err_msg=name)

  def assert_fused(self, function, *arguments, kernel="cpu"):
    self.assertEqual(backends(function, *arguments), {kernel} - {"xla"})

  def assert_examples_run(self, module, names, **scope):
    """Each of the module's named objects has an example in its docstring, and it is right."""
    scope |= {"jax": jax, "jnp": jnp, "jax_ext": jax_ext, **vars(jax_ext)}
    for name in names:
      example = doctest.DocTestParser().get_doctest(
        getattr(module, name).__doc__, scope, name, None, 0
      )
      result = doctest.DocTestRunner().run(example)
      self.assertEqual((result.failed, result.attempted > 0), (0, True), name)

  def assert_published(self, module, names):
    """Each named function and class pickles under this module's name, and keeps its source."""
    for name in names:
      value = getattr(module, name)
      if inspect.ismodule(value):
        continue
      self.assertEqual(value.__module__, module.__name__, name)
      self.assertIs(pickle.loads(pickle.dumps(value)), value, name)
      if inspect.isfunction(value):
        self.assertIn("def ", inspect.getsource(value), name)

  def assert_page_runs(self, path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / path).read_text("utf-8"), re.DOTALL)
    self.assertNotEmpty(blocks)
    exec(compile("\n".join(blocks), path, "exec"), {})

  def assert_same_bits(self, actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
      self.assertEqual((got.shape, got.dtype), (wanted.shape, wanted.dtype))
      np.testing.assert_array_equal(
        np.asarray(got).ravel().view("u1"), np.asarray(wanted).ravel().view("u1")
      )
