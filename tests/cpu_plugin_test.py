"""The CPU plugin: loading, threads, memory, and the checks at its boundary."""

import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from jax_ext._src import plugin
from jaxlib_ext import _cpu
from tests.support import harness
from tests.support.attention_cases import sized

WITHOUT_PLUGIN = """
import sys
sys.modules["jaxlib_ext._cpu"] = None
import jax, jax.numpy as jnp
from jax_ext import nn
x = jnp.arange(3.0).reshape(3, 1, 1) * jnp.ones(64)  # Enough for the kernel to be the default.
"""


class LoadingTest(harness.TestCase):
  def test_a_variable_forces_the_instruction_set(self):
    code = "import jax_ext, jaxlib_ext._cpu as cpu; print(cpu.instruction_set())"
    self.assertEqual(harness.run_python(code, JAX_EXT_CPU_ISA="baseline").stdout, "baseline\n")
    refused = harness.run_python(code, JAX_EXT_CPU_ISA="mmx")
    self.assertRegex(refused.stderr, "JAX_EXT_CPU_ISA: expected .*baseline.*got 'mmx'")

  def test_without_the_plugin_the_default_warns_and_a_name_raises(self):
    run = harness.run_python(
      WITHOUT_PLUGIN
      + "d_v = jax.grad(lambda v: nn.dot_product_attention(x * 0, x, v).sum())(x)\n"
      + "print(jnp.unique(d_v, axis=2).ravel())\n"
      + "nn.dot_product_attention(x, x, x, implementation='cpu')"
    )
    self.assertEqual(run.stdout, "[1. 1. 1.]\n", run.stderr)
    self.assertRegex(run.stderr, "UserWarning: .*plugin did not load.*build/build.py setup")
    self.assertRegex(run.stderr, "Refused: implementation='cpu' cannot serve.*did not load")

  def test_an_install_with_no_compiler_says_once_what_was_missing(self):
    folder = self.enterContext(tempfile.TemporaryDirectory())
    pathlib.Path(folder, "not_built.txt").write_text("there is no c++. Install one.")
    run = harness.run_python(
      f"import jaxlib_ext, warnings\njaxlib_ext.__path__.append({folder!r})\n"
      + WITHOUT_PLUGIN
      + "for n in (50, 57, 64):\n"
      + "  with warnings.catch_warnings():  # It makes Python forget what it has shown.\n"
      + "    jax.grad(lambda x: nn.dot_product_attention(x, x, x).sum())(x[..., :n])"
    )
    self.assertEqual((run.returncode, run.stderr.count("UserWarning")), (0, 1), run.stderr)
    self.assertRegex(run.stderr, r"plain JAX.*there is no c\+\+\. Install one\..*--force-reinstall")

  def test_a_plugin_for_another_release_says_what_to_install(self):
    self.assertIs(plugin._load("cpu"), _cpu)
    for built, advice in (((0, 99), "newer jax and jaxlib"), ((-1, 0), "newer jax_ext")):
      with mock.patch.object(_cpu, "ffi_version", built):
        self.assertRegex(plugin._load("cpu"), f"built for XLA's interface .*{advice}")
    self.enterContext(mock.patch("importlib.util.find_spec"))
    self.enterContext(mock.patch("importlib.metadata.version", return_value="0.0.1"))
    self.assertRegex(plugin._load("rocm"), r"from jax_ext 0.0.1.*install jax_ext_rocm==\d")

  @absltest.skipUnless(sys.platform == "linux", "the cuda plugin is built on Linux")
  def test_the_cuda_plugin_is_there_and_loads_nothing_of_nvidias(self):
    run = harness.run_python(
      "import jax, re\n"
      "libraries = lambda: set(re.findall(r'libcu\\w+', open('/proc/self/maps').read()))\n"
      "before = libraries()\n"
      "from jax_ext._src import plugin\n"
      "print('cuda' in plugin.modules, libraries() - before)"
    )
    self.assertEqual((run.stdout, run.stderr), ("True set()\n", ""))

  def test_a_missing_cudnn_says_what_to_do(self):
    module = mock.Mock(**{"library_version.side_effect": RuntimeError("could not load libcudnn")})
    with mock.patch.dict(plugin.modules, cuda=module):
      self.assertRegex(plugin.why_missing("cuda"), r"could not load libcudnn.*jax\[cuda12\]")

  def test_instruction_sets_differ(self):
    """Otherwise the runs on each of them would prove nothing."""
    x = np.random.default_rng(0).standard_normal((1, 64, 1, 40)).astype(jnp.bfloat16)

    def signature(name):
      with harness.instruction_set(name):
        _, log_sum_exp = nn.dot_product_attention(x, x, x, return_residual=True)
        return _cpu.spin_multiply_adds(1), np.asarray(log_sum_exp).tobytes()

    # AMX may well give the bits of its emulation.
    signatures = [signature(name) for name in harness.distinct_instruction_sets() if name != "amx"]
    self.assertLen(set(signatures), len(signatures))

  def test_amx_runs_only_by_name(self):
    self.assertNotIn("amx", _cpu.supported_instruction_sets()[0])
    with harness.instruction_set("amx_emulated"):
      self.assertEqual(_cpu.instruction_set(), "amx_emulated")

  @absltest.skipUnless(sys.platform == "linux", "it reads the symbols of an ELF file")
  def test_wide_instructions_stay_in_their_own_namespaces(self):
    """An inline function shared with the baseline could crash an older processor."""
    if "avx2" not in _cpu.supported_instruction_sets():
      self.skipTest("only x86-64 builds use instructions that a processor may lack")
    listing = subprocess.check_output(
      ["objdump", "-dC", "--no-show-raw-insn", _cpu.__file__], text=True
    )
    users = set()
    for function in listing.split("\n\n"):
      name, _, code = function.partition(">:\n")
      if "\tv" in code:
        users.add(name)
    self.assertNotEmpty(users)
    self.assertEmpty([name for name in users if "jax_ext::avx" not in name])


class ThreadsTest(harness.TestCase):
  @parameterized.parameters(
    ((2, 700, 700, 4, 2, 16), {"is_causal": True}),
    ((5, 70, 70, 3, 3, 8), {"bias": np.ones((70, 70), np.float32)}),
    ((1, 1, 5000, 4, 2, 16), {}),
  )
  def test_the_bits_do_not_depend_on_threads(self, sizes, options):
    run = sized(*sizes, **options).compile("cpu")
    for _ in harness.variants("cpu"):
      first = run()
      for threads in (1, 2, 2, 3, 64):
        with harness.thread_count(threads):
          self.assert_same_bits(run(), first)


class MemoryTest(harness.TestCase):
  def test_training_is_linear_in_length(self):
    query = jax.ShapeDtypeStruct((1, 8192, 8, 64), jnp.float32)
    key = jax.ShapeDtypeStruct((1, 8192, 1, 64), jnp.float32)
    bias, mask = jnp.zeros((8, 1, 8192)), jnp.ones((8192, 1), bool)

    def loss(*operands):
      return nn.dot_product_attention(*operands, mask, is_causal=True).sum()

    compiled = jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(query, key, key, bias).compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2.5 * 4 * query.size)


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


class BoundaryTest(harness.TestCase):
  def call(self, target, operands, results, attributes):
    operands = {name: x for name, x in operands.items() if x is not None}
    results = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in results.items()}
    return jax.block_until_ready(plugin.call(target, operands, results, attributes))

  @parameterized.parameters(
    ({"key": zeros(2, 5, 2)}, {}, {}, "key: expected rank 4"),
    ({"key": None}, {}, {}, "key: expected a buffer"),
    ({"value": zeros(2, 4, 2, 8)}, {}, {}, r"value: expected shape \(2, 5, 2, 8\)"),
    ({"query": zeros(2, 3, 4, 8, dtype=np.int32)}, {}, {}, "query: expected float32"),
    ({"query": zeros(2, 3, 4, 8, dtype=np.int16)}, {}, {}, "query: expected a type"),
    ({"key": zeros(2, 5, 3, 8)}, {}, {}, "multiple"),
    ({"mask": zeros(1, 1, 3, 4, dtype=bool)}, {}, {}, "mask: expected shape"),
    ({"key_lengths": zeros(3, dtype=np.int32)}, {}, {}, "key_lengths: expected shape"),
    ({"novelty": zeros(2)}, {}, {}, "novelty: .*does not know"),
    ({}, {"output": zeros(1, 3, 4, 8)}, {}, "output: expected shape"),
    ({}, {"output": zeros(3)}, {}, "too few axes"),
    ({}, {"row_max": zeros(2, 3, 3)}, {}, "row_max: expected shape"),
    ({}, {}, {"scale": np.float32(1)}, "scale: "),
    ({}, {}, {"left_window": np.int64(-1)}, "left_window"),
    ({}, {}, {"novelty": np.int64(1)}, "novelty: an attribute that .*does not know"),
  )
  def test_attention_refuses_bad_calls(self, operands, results, attributes, pattern):
    good = {"query": zeros(2, 3, 4, 8), "key": zeros(2, 5, 2, 8), "value": zeros(2, 5, 2, 8)}
    with self.assertRaisesRegex(Exception, f"jax_ext: .*{pattern}"):
      self.call(
        "jax_ext_attention_forward_v1",
        good | operands,
        {"output": zeros(2, 3, 4, 8)} | results,
        {"scale": np.float64(1)} | attributes,
      )

  @parameterized.parameters(
    ("dropout_rate", np.float64(0.5)), ("page_size", np.int64(2)), ("xla.hint", True)
  )
  def test_an_attribute_without_its_buffer_or_from_xla_changes_nothing(self, name, value):
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 8), np.float32)
    arguments = "jax_ext_attention_forward_v1", {"query": x, "key": x, "value": x}, {"output": x}
    plain = {"scale": np.float64(0.5)}
    self.assert_same_bits(
      self.call(*arguments, plain | {name: value}), self.call(*arguments, plain)
    )

  @parameterized.parameters(
    ({"weights": zeros(83)}, {}, {}, r"weights: expected shape \(84\)"),
    ({"x": zeros(4, 2)}, {}, {}, "too few axes"),
    ({"h_0": zeros(1, 3, 3)}, {}, {}, "h_0: expected shape"),
    ({"lengths": zeros(4)}, {}, {}, "lengths: expected int32"),
    ({"resets": zeros(4, 6, dtype=bool)}, {}, {}, "resets: expected shape"),
    ({}, {"y": zeros(4, 5, 2)}, {}, "y: expected shape"),
    ({}, {"saved": zeros(4, 5, 17)}, {}, "saved: expected shape"),
    ({}, {}, {"cell": "mystery"}, "cell: "),
    ({}, {}, {"layers": np.int64(2**62)}, "layers: "),
    ({}, {}, {"units": np.int64(-3)}, "units"),
    ({}, {}, {"scale": np.float64(1)}, "scale: an attribute that .*does not know"),
  )
  def test_rnn_refuses_bad_calls(self, operands, results, attributes, pattern):
    good = {"cell": "lstm", "layers": np.int64(1), "units": np.int64(3)}
    with self.assertRaisesRegex(Exception, f"jax_ext: .*{pattern}"):
      self.call(
        "jax_ext_rnn_forward_v1",
        {"x": zeros(4, 5, 2), "weights": zeros(84)} | operands,
        {"y": zeros(4, 5, 3)} | results,
        good | {"bidirectional": False, "reverse": False, "biases": True} | attributes,
      )


if __name__ == "__main__":
  absltest.main()
