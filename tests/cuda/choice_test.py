"""Which calls get our CUDA kernels, and what their programs hold. Nothing is compiled or run."""

import re
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jax_ext
from jax_ext import rnn
from jax_ext._src.cuda import launch, nvrtc
from jax_ext._src.fused import target
from jax_ext._src.recurrent.backends.cuda import Cuda
from tests.support import harness

NVRTC_COMPILE = nvrtc.compile.__wrapped__


def program(layer, batch=4, steps=9, dtype=jnp.float32, resets=False):
  """A training step and its arguments."""

  def loss(weights, x):
    return layer(weights, x, resets=x[..., 0] > 0 if resets else None)[0].sum()

  shapes = (layer.num_params,), (batch, steps, layer.input_size)
  return jax.jit(jax.grad(loss)), *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)


def chosen(*arguments, capability=9.0, **options):
  with target.assume(f"cuda:{capability}"):
    return harness.backends(*program(*arguments, **options), platform="cuda")


class ChoiceTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    jax.clear_caches()
    self.compile = self.enter_context(mock.patch.object(nvrtc, "compile"))
    self.compile.side_effect = lambda source, capability: f"PTX for {capability}"

  def pass_on_hardware(self):
    self.enter_context(mock.patch.object(Cuda, "passed_on_hardware", True))

  def test_it_runs_only_when_named(self):
    self.assertEqual(chosen(rnn.GRU(3, 64), resets=True), set())
    self.assertEqual(chosen(rnn.GRU(3, 64)), {"cudnn"})
    self.compile.assert_not_called()
    self.assertEqual(chosen(rnn.GRU(3, 64, implementation="cuda"), resets=True), {"cuda"})

  @parameterized.parameters(
    (rnn.GRU(3, 128), {"resets": True, "batch": 512}, "cuda"),
    (rnn.LSTM(3, 128), {"capability": 7.5}, "cuda"),
    (rnn.LSTM(3, 256), {"dtype": jnp.bfloat16}, "cuda"),
    (rnn.LSTM(3, 256), {"capability": 8.0}, "cudnn"),
    (rnn.LSTM(3, 257), {}, "cudnn"),
    (rnn.LSTM(3, 8, proj_size=2), {}, "cudnn"),
    (rnn.LSTM(3, 128), {"batch": 4096}, "cudnn"),
    (rnn.LSTM(3, 257), {"resets": True}, "xla"),
  )
  def test_the_default_once_it_has_passed_on_hardware(self, layer, options, expected):
    self.pass_on_hardware()
    self.assertEqual(chosen(layer, **options), {expected} - {"xla"})

  @parameterized.parameters(
    ({"proj_size": 2}, {}, "no projection"),
    ({"hidden_size": 257}, {}, "257 units, and the weights of at most 256"),
    ({"hidden_size": 129}, {"capability": 8.9}, "needs compute capability 9.0, not 8.9"),
    ({}, {"capability": 7.0}, "needs compute capability 7.5, not 7.0"),
    ({}, {"dtype": jnp.float64}, "is float64"),
    ({}, {"batch": 2**31}, r"fewer than 2\*\*31 blocks"),
  )
  def test_refusals(self, changes, options, words):
    layer = rnn.LSTM(**{"input_size": 3, "hidden_size": 8} | changes, implementation="cuda")
    with jax.enable_x64(), self.assertRaisesRegex(ValueError, words):
      chosen(layer, **options)

  def test_without_nvrtc(self):
    self.pass_on_hardware()
    self.compile.side_effect = NVRTC_COMPILE
    self.enter_context(mock.patch.object(nvrtc, "_library", nvrtc._library.__wrapped__))
    self.enter_context(mock.patch.object(nvrtc, "_WHEELS", {0: "absent"}))
    words = r"NVRTC did not load .*libnvrtc.* Install jax\[cuda13\]"
    with self.assertRaisesRegex(ValueError, words):
      chosen(rnn.GRU(3, 8, implementation="cuda"))
    with self.assertWarnsRegex(UserWarning, f"running plain JAX.*{words}"):
      self.assertEqual(chosen(rnn.GRU(3, 8), resets=True), set())
    with self.assertWarnsRegex(UserWarning, f"running 'cudnn'.*{words}"):
      self.assertEqual(chosen(rnn.GRU(3, 8)), {"cudnn"})

  def test_one_launch_for_each_layer_and_pass_and_no_loop(self):
    step, *shapes = program(
      rnn.GRU(3, 8, 3, bidirectional=True, implementation="cuda"), resets=True
    )
    seeds = [jax.ShapeDtypeStruct((5, *each.shape), each.dtype) for each in shapes]
    text = harness.lowered(jax.vmap(step), *seeds, platform="cuda").as_text()
    calls = re.findall(r"custom_call @(\S+?)\(.*grid_x = (\d+) .*grid_y = (\d+)", text)
    self.assertEqual(
      [(x.strip('"'), *grid) for x, *grid in calls], [(launch.TARGET, "20", "2")] * 6
    )
    self.assertNotRegex(text, r"stablehlo\.(while|case|if)\b")

  def test_the_products_have_the_precision_of_the_call(self):
    for name, word in (("highest", "HIGHEST"), ("default", "DEFAULT")):
      with jax.default_matmul_precision(name):
        step = program(rnn.GRU(3, 8, implementation="cuda"))
        text = harness.lowered(*step, platform="cuda").as_text()
      self.assertEqual(set(re.findall(r"dot_general.*precision = \[(\w+)", text)), {word})

  def exported(self, layer, **options):
    step, *shapes = program(layer, **options)
    checks = jax_ext.export_checks()
    with target.assume("cuda:9.0"), warnings.catch_warnings(action="error"):
      return jax.export.export(step, platforms=["cuda"], disabled_checks=checks)(*shapes)

  @parameterized.parameters((128, "7.5"), (256, "9.0"))
  def test_an_export_holds_ptx_for_the_oldest_gpu_that_could_run_it(self, units, capability):
    text = self.exported(rnn.LSTM(3, units, implementation="cuda")).mlir_module()
    self.assertEqual(re.findall(r"PTX for ([\d.]+)", text), [capability] * 2)

  def test_an_export_gets_it_only_when_named_and_with_fixed_sizes(self):
    self.pass_on_hardware()
    self.assertNotIn("PTX", self.exported(rnn.GRU(3, 8), resets=True).mlir_module())
    (batch,) = jax.export.symbolic_shape("batch")
    with self.assertRaisesRegex(ValueError, "needs fixed sizes"):
      self.exported(rnn.GRU(3, 8, implementation="cuda"), batch=batch)


if __name__ == "__main__":
  absltest.main()
