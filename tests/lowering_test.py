"""Programs for GPUs and TPUs lower with neither the device nor a vendor's package."""

import dataclasses
import functools
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_ext
from jax_ext import nn, rnn
from jax_ext._src import compat, vendor
from jax_ext._src.attention import cudnn
from jax_ext._src.recurrent.layers import layout_of
from jax_ext._src.recurrent.miopen import Miopen
from tests import harness
from tests.vendor_programs import PROGRAMS

PLATFORMS = {"cudnn": "cuda", "miopen": "rocm", "pallas": "tpu"}


def lowered(function, shapes, platform):
  return jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()


def custom_calls(text):
  return set(re.findall(r'custom_call @"?([\w$]+)', text))


def usual_precision():
  return jax.default_matmul_precision(None)


def half(*shape):
  return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


class LoweringTest(harness.TestCase):
  @parameterized.parameters((name, each) for name in PROGRAMS for each in PROGRAMS[name].targets)
  def test_named(self, name, implementation):
    program, platform = PROGRAMS[name], PLATFORMS[implementation]
    with harness.strict_mode():
      inference = lowered(program.forward(implementation), program.shapes, platform)
      training = lowered(program.training_step(implementation), program.shapes, platform)
    self.assertEqual(custom_calls(inference), set(program.targets[implementation][:1]))
    self.assertEqual(custom_calls(training), set(program.targets[implementation]))
    self.assertNotRegex(training, r"stablehlo\.(exponential|tanh|while)")

  @parameterized.parameters(harness.sample(itertools.product(PROGRAMS, ("rocm", "tpu")), 5))
  def test_the_default_is_portable_until_a_kernel_has_run(self, name, platform):
    program = PROGRAMS[name]
    self.assertEmpty(custom_calls(lowered(program.training_step(None), program.shapes, platform)))

  @parameterized.product(entry=list(vendor.PASSED_ON_HARDWARE), passed=(False, True))
  def test_the_table_makes_a_kernel_the_default(self, entry, passed):
    kind, implementation = entry
    program = PROGRAMS["causal" if kind == "attention" else "lstm"]
    self.addCleanup(jax.clear_caches)
    jax.clear_caches()
    with mock.patch.dict(vendor.PASSED_ON_HARDWARE, {entry: passed}), usual_precision():
      text = lowered(program.training_step(None), program.shapes, PLATFORMS[implementation])
    self.assertEqual(custom_calls(text), set(program.targets[implementation] * passed))

  def test_shared_keys_are_not_copied(self):
    program = PROGRAMS["shared_keys"]
    text = lowered(program.training_step("cudnn"), program.shapes, "cuda")
    self.assertIn("(tensor<4x512x24x64xbf16>, tensor<4x512x2x64xbf16>,", text)
    self.assertNotIn("3x4x512x2x64", text)

  def test_recurrent_layers_export_with_symbolic_sizes(self):
    layer = rnn.GRU(3, 5, implementation="cudnn")
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 3"), jnp.float32)
    gradient = jax.jit(jax.grad(lambda weights, x: layer(weights, x)[0].sum()))
    export = jax.export.export(
      gradient, platforms=["cuda"], disabled_checks=jax_ext.export_checks()
    )
    self.assertIn("cudnn_rnn_backward", export(jnp.zeros(layer.num_params), x).mlir_module())


class CudnnByDefaultTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(usual_precision())

  @parameterized.parameters(harness.sample(PROGRAMS, 3))
  def test_it_is_the_default(self, name):
    program = PROGRAMS[name]
    text = lowered(program.training_step(None), program.shapes, "cuda")
    self.assertEqual(custom_calls(text), set(program.targets["cudnn"]))

  @parameterized.parameters("causal", "lstm")
  def test_an_exported_program_stays_portable(self, name):
    program = PROGRAMS[name]
    export = jax.export.export(jax.jit(program.training_step(None)), platforms=["cuda"])
    self.assertEmpty(custom_calls(export(*program.shapes).mlir_module()))

  @parameterized.parameters(
    (64, "highest", {}, "precision in force forbids"),
    (64, None, {"bias": np.zeros(64, np.float32)}, "round the bias to bfloat16"),
    (2**15, None, {"local_window_size": (9, 9)}, "larger than the inputs"),
  )
  def test_attention_keeps_its_digits_and_its_linear_memory(self, length, precision, options, why):
    x, attend = half(1, length, 2, 8), functools.partial(nn.dot_product_attention, **options)
    with jax.default_matmul_precision(precision):
      (call,) = jax_ext.explain(attend, x, x, x, platform="cuda").calls
    self.assertIn(call.backend, ("blockwise", "xla"))
    self.assertRegex(call.declined["cudnn"], f"{why}.*only when named")

  def test_a_faulty_release_is_avoided(self):
    x = half(1, 64, 2, 8)
    for version, backend in ((91400, "xla"), (91900, "cudnn")):
      with (
        mock.patch.multiple(cudnn, default_platform=lambda: "cuda", _compute_capability=lambda: 9),
        mock.patch.object(compat, "cudnn_version", return_value=version),
      ):
        report = jax_ext.explain(nn.dot_product_attention, x, x, x, platform="cuda")
      self.assertEqual(report.calls[0].backend, backend)

  def test_16_bit_states_are_not_rounded_at_every_step(self):
    layer = rnn.GRU(3, 5)
    text = lowered(layer, (half(layer.num_params), half(2, 40, 3)), "cuda")
    (call,) = (line for line in text.splitlines() if "cudnn_rnn_forward" in line)
    self.assertNotIn("bf16", call)

  def test_an_ensemble_is_not_a_loop(self):
    layer = rnn.GRU(3, 5)
    shapes = half(7, layer.num_params), half(2, 40, 3)
    self.assertEmpty(custom_calls(lowered(jax.vmap(layer, (0, None)), shapes, "cuda")))
    (call,) = jax_ext.explain(jax.vmap(layer, (0, None)), *shapes, platform="cuda").calls
    self.assertEqual(call.backend, "xla")
    self.assertIn("mapped weights", call.declined["cudnn"])


class DescriptorTest(harness.TestCase):
  @parameterized.parameters(
    (
      rnn.LSTM(512, 256, bidirectional=True),
      "float32",
      "02 00 03 01000000 00020000 00010000 00000000",
    ),
    (rnn.LSTM(3, 5, 2, proj_size=4), "bfloat16", "02 03 02 02000000 03000000 05000000 04000000"),
    (rnn.GRU(3, 5, precision="default"), "float32", "03 00 06 01000000 03000000 05000000 00000000"),
    (rnn.Elman(3, 5, bias=False), "float16", "01 02 00 01000000 03000000 05000000 00000000"),
  )
  def test_the_bytes_are_pinned(self, layer, dtype, after_version):
    """Exported programs hold them."""
    shapes = (layer.num_params,), (2, 4, layer.input_size)
    shapes = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes]
    text = lowered(dataclasses.replace(layer, implementation="cudnn"), shapes, "cuda")
    (numbers,) = re.findall(r"descriptor = \D*(?:ui8: )?([\d, ]+)", text)
    self.assertEqual(bytes(map(int, numbers.split(","))), bytes.fromhex("01000000" + after_version))


class RefusalTest(harness.TestCase):
  @parameterized.parameters(
    ("cudnn", {"dtype": jnp.float32}, "query is float32, and it takes bfloat16 or float16"),
    ("cudnn", {"width": 12}, "width 12, and it takes multiples of 8"),
    ("cudnn", {"width": 264}, "up to 256"),
    ("cudnn", {"logits_soft_cap": 30}, "logits_soft_cap"),
    ("cudnn", {"sinks": np.zeros(2)}, "sinks"),
    ("cudnn", {"alibi_slopes": np.zeros(2)}, "pass their terms as a bias"),
    ("cudnn", {"scale": 1e9}, "scale of at most"),
    ("cudnn", {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}, "dropout"),
    ("pallas", {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}, "dropout"),
    ("pallas", {"dtype": jnp.float16}, "takes float32 or bfloat16"),
    ("pallas", {"return_residual": True}, "log-sum-exp"),
    ("pallas", {"logits_soft_cap": 30, "bias": np.zeros(4)}, "cannot go with a bias"),
  )
  def test_attention_at_trace_time(self, implementation, options, reason):
    options = dict(options)
    x = jax.ShapeDtypeStruct((1, 4, 2, options.pop("width", 8)), options.pop("dtype", jnp.bfloat16))
    attend = functools.partial(nn.dot_product_attention, implementation=implementation, **options)
    with self.assertRaisesRegex(ValueError, f"'{implementation}' cannot serve.*{reason}"):
      jax.eval_shape(attend, x, x, x)

  @parameterized.parameters(
    ("cudnn", rnn.GRU(2, 3, reset_after=False), 4, "reset_after"),
    ("cudnn", rnn.LSTM(2, 3, proj_size=3), 4, "proj_size below the 3 units"),
    ("cudnn", rnn.LSTM(2, 3), 70_000, "65,535 steps"),
    ("miopen", rnn.LSTM(2, 3, proj_size=2), 4, "no projection"),
    ("miopen", rnn.LSTM(2, 3), 4, "bfloat16, and it takes float32 or float16"),
  )
  def test_recurrent_layers_at_trace_time(self, implementation, layer, steps, reason):
    layer = dataclasses.replace(layer, implementation=implementation)
    with self.assertRaisesRegex(ValueError, f"'{implementation}' cannot serve.*{reason}"):
      jax.eval_shape(layer, half(layer.num_params), half(1, steps, 2))

  @parameterized.parameters(("causal", "cudnn"), ("causal", "pallas"), ("lstm", "miopen"))
  def test_another_platform(self, name, implementation):
    program = PROGRAMS[name]
    with self.assertRaisesRegex(ValueError, f"runs on {PLATFORMS[implementation]}.*is for cpu"):
      lowered(program.forward(implementation), program.shapes, "cpu")

  def test_a_missing_plugin_on_its_own_platform(self):
    layer = rnn.GRU(2, 7, implementation="miopen")
    with (
      mock.patch("jax_ext._src.recurrent.gpu.default_platform", return_value="rocm"),
      self.assertRaisesRegex(ValueError, "rocm plugin did not load.*setup rocm"),
    ):
      jax.eval_shape(layer, jnp.zeros(layer.num_params), jnp.zeros((1, 1, 2)))


class MiopenLayoutTest(harness.TestCase):
  def test_a_bidirectional_lstm(self):
    layer = rnn.LSTM(1, 1, bidirectional=True)
    converted = Miopen().to_vendor(layout_of(layer), jnp.arange(32.0))
    # Input forward, input backward, recurrent forward, recurrent backward; each i, f, o, g.
    matrices = [0, 1, 3, 2, 8, 9, 11, 10, 4, 5, 7, 6, 12, 13, 15, 14]
    self.assertEqual(converted.tolist(), matrices + [16 + each for each in matrices])

  def test_a_stacked_gru_without_biases(self):
    converted = Miopen().to_vendor(layout_of(rnn.GRU(2, 1, 2, bias=False)), jnp.arange(15.0))
    self.assertEqual(converted.tolist(), [2, 3, 0, 1, 4, 5, 7, 6, 8, 10, 9, 11, 13, 12, 14])


if __name__ == "__main__":
  absltest.main()
