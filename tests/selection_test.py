"""One choice of back end: for the target that is assumed, and for one that turns out otherwise."""

import collections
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
from jax_ext._src import plugin, settings
from jax_ext._src.fused import target
from jax_ext._src.fused.operation import OPERATIONS, OnlyWhenNamed
from tests.support import harness, transforms
from tests.support.vendor_programs import PROGRAMS

TARGETS = ("cpu", "cuda:7.5", "cuda:9.0", "rocm", "tpu")
EXAMPLES = {name: operation.examples()[0] for name, operation in OPERATIONS.items()}


def saved(function, shapes):
  """The bytes that a bare `vjp` holds on to, by shape and type."""
  found = collections.Counter()
  for x in jax.tree.leaves(jax.eval_shape(lambda *given: jax.vjp(function, *given)[1], *shapes)):
    found[x.shape, x.dtype] += x.size * x.dtype.itemsize
  return found


def operations(function, shapes, platform):
  """The program's live operations, without the names in which two traces may differ."""
  module = harness.lowered(function, *shapes, platform=platform).compiler_ir()
  for block in (each.regions[0].blocks[0] for each in module.body.operations):
    for each in list(block.operations)[-2::-1]:
      if not any(list(result.uses) for result in each.results):
        each.erase()
  # A function counts once for each call, because two traces may share their definitions otherwise.
  bodies = dict(re.findall(r"func.func \w+ @([\w.]+)(.*?)(?=func.func|$)", str(module), re.DOTALL))

  def count(name):
    lines = re.findall(r".*stablehlo.(?!constant).*", bodies[name])
    lines = [re.sub(r"%[\w#]+", "", line).strip() for line in lines]
    # Our rule for `vmap` gives shared arrays a leading axis of 1, which costs nothing.
    free = r"(reshape|broadcast_in_dim).*\(tensor<(?:1x)?(\w+)>\) -> tensor<(?:1x)?\2>"
    own = collections.Counter(line for line in lines if not re.search(free, line))
    return sum(map(count, re.findall(r"\bcall @([\w.]+)", bodies[name])), own)

  return count("main")


class SameProgramTest(harness.TestCase):
  @parameterized.parameters(
    *itertools.product(("causal", "lstm", "projected_lstm"), ("cpu", "cuda:9.0", "tpu")),
    *harness.sample(itertools.product(PROGRAMS, TARGETS), 12),
  )
  def test_the_default_is_the_back_end_that_it_gets(self, name, device):
    program, platform = PROGRAMS[name], device.partition(":")[0]
    self.enter_context(target.assume(device))
    self.enter_context(jax.default_matmul_precision(None))
    for form in (program.forward, program.training_step):
      (backend,) = {call.backend for call in jax_ext.explain(form(None), *program.shapes).calls}
      taken = harness.backends(form(None), *program.shapes, platform=platform)
      self.assertEqual(taken, {backend} - {"xla"})
      pair = (operations(form(each), program.shapes, platform) for each in (None, backend))
      self.assertEqual(*pair)
    default, named = (saved(program.forward(each), program.shapes) for each in (None, backend))
    self.assertEmpty(named - default)
    # Through a primitive's rule, JAX also holds on to scalars and to a scan's first, zero tangent.
    self.assertLessEqual((default - named).total(), (backend == "xla") * named.total() / 100)

  def test_a_gpu_does_not_hold_the_arrays_of_the_cpu(self):
    program = PROGRAMS["lstm"]
    (x, _), sizes = program.shapes, {}
    for device in ("cpu", "rocm"):
      with target.assume(device):
        report = jax_ext.explain(
          program.training_step(device.replace("rocm", "miopen")), *program.shapes
        )
      sizes[device] = report.calls[0].saved_bytes
    self.assertEqual(sizes, {"cpu": 4 * x.shape[0] * x.shape[1] * 2 * 6 * 256, "rocm": 0})


class SurpriseTest(harness.TestCase):
  """Lowering picks another back end than tracing expected. Gradients must not suffer."""

  def expected(self, example, transform, arrays):
    return jax.jit(transform(functools.partial(example.function, "xla")))(*arrays)

  @parameterized.parameters(*EXAMPLES)
  def test_a_program_traced_for_a_gpu_runs_on_the_cpu(self, name):
    example = EXAMPLES[name]
    arrays = [
      jnp.asarray(x, "bfloat16" if name == "attention" else "float32") for x in example.arrays
    ]
    step = jax.jit(transforms.with_gradients(functools.partial(example.function, None)))
    cudnn = jax_ext.default_implementation("cudnn", fallback=True)
    with target.assume("cuda:9.0"), jax.default_matmul_precision(None), cudnn:
      actual = step(*arrays)
    self.assert_close(actual, step(*arrays), 2**-7 if name == "attention" else 1e-5)

  @parameterized.product(name=list(EXAMPLES), refused=("forward", "backward"))
  def test_only_one_pass_keeps_its_kernel(self, name, refused):
    example, backend = EXAMPLES[name], OPERATIONS[name].backend("cpu")
    arrays, real = [jnp.asarray(x, "float32") for x in example.arrays], backend.refusals

    def refusals(request):
      # Only the backward pass sees a `vmap` over cotangents, and tracing sees neither `vmap`.
      if request.mapped and (request.examples == 6) == (refused == "backward"):
        yield OnlyWhenNamed("the test says so")
      yield from real(request)

    def transform(function):
      def of_one(*arrays):
        output, pullback = jax.vjp(function, *arrays)
        return jax.vmap(pullback)(jnp.stack([output, jnp.sin(output), output + 1]))

      return transforms.vmap(of_one, (0, *[None] * (len(arrays) - 1)), 2)

    self.addCleanup(jax.clear_caches)
    with mock.patch.object(backend, "refusals", refusals):
      lowered = harness.lowered(transform(functools.partial(example.function, None)), *arrays)
    passes = set(re.findall(r"jax_ext\.cpu\.(\w+)", lowered.as_text(debug_info=True)))
    self.assertEqual(passes, {"forward", "backward"} - {refused})
    self.assert_close(lowered.compile()(*arrays), self.expected(example, transform, arrays))

  def test_a_refusal_leaves_the_later_back_ends_their_turn(self):
    x = jax.ShapeDtypeStruct((64, 4096, 1, 16), jnp.float32)
    attend = jax.vmap(lambda x: jax.jvp(nn.dot_product_attention, (x, x, x), (x, x, x))[1])
    self.assertEqual(jax_ext.explain(attend, x).calls[-1].backend, "blockwise")

  @parameterized.parameters(
    ((1, 1, 1, 2), 60_000, None, "narrow queries"),
    ((2000, 1, 1, 4), 1, None, "a softmax for each query"),
    ((1, 6, 500, 4), 6, 30.0, "setting up each head"),
  )
  def test_where_plain_attention_is_faster_the_kernel_must_be_named(self, shape, keys, cap, reason):
    query, key = np.ones(shape, np.float32), np.ones((shape[0], keys, *shape[2:]), np.float32)
    attend = functools.partial(nn.dot_product_attention, logits_soft_cap=cap)
    (call,) = jax_ext.explain(attend, query, key, key, platform="cpu").calls
    self.assertEqual(call.backend, "xla")
    self.assertIn(reason, call.declined["cpu"])
    named = functools.partial(attend, implementation="cpu")
    self.assertEqual(
      jax_ext.explain(named, query, key, key, platform="cpu").calls[0].backend, "cpu"
    )

  def test_mapped_examples_count_towards_that(self):
    for examples, expected in ((2, "cpu"), (2000, "xla")):
      x = jax.ShapeDtypeStruct((examples, 1, 1, 4), jnp.float32)
      report = jax_ext.explain(jax.vmap(nn.dot_product_attention), x, x, x, platform="cpu")
      self.assertEqual(report.calls[0].backend, expected)

  def test_many_small_heads_of_one_example_get_the_kernel(self):
    x = jax.ShapeDtypeStruct((1, 8, 100, 4), jnp.float32)
    report = jax_ext.explain(nn.dot_product_attention, x, x, x, platform="cpu")
    self.assertEqual(report.calls[0].backend, "cpu")

  def test_assert_fused_fails_without_the_plugin(self):
    attend = functools.partial(nn.dot_product_attention, *[np.ones((7, 1, 3), np.float32)] * 2)
    self.addCleanup(jax.clear_caches)
    with (
      mock.patch.object(plugin, "why_missing", return_value="it is gone"),
      self.assertWarnsRegex(UserWarning, "plain JAX, which is slower: it is gone"),
      self.assertRaises(AssertionError),
    ):
      self.assert_fused(attend, np.ones((7, 1, 3), np.float32))


class FallbackTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(jax.default_matmul_precision(None))

  def calls(self, name, function, *shapes, platform="cuda:9.0"):
    with jax_ext.default_implementation(name, fallback=True):
      return jax_ext.explain(function, *shapes, platform=platform).calls

  @parameterized.parameters(
    ("cudnn", "causal", "cuda:9.0"),
    ("cudnn", "lstm", "cuda:9.0"),
    ("miopen", "lstm", "rocm"),
    ("blockwise", "causal", "cpu"),
    ("xla", "causal", "cpu"),
  )
  def test_where_it_serves_the_program_is_the_named_one(self, name, program, device):
    program, platform = PROGRAMS[program], device.partition(":")[0]
    self.enter_context(target.assume(device))
    named = operations(program.training_step(name), program.shapes, platform)
    with jax_ext.default_implementation(name, fallback=True):
      self.assertEqual(operations(program.training_step(None), program.shapes, platform), named)

  @parameterized.parameters(
    ("cuda:9.0", "float32", 64, "xla", "query is float32"),
    ("cuda:7.5", "bfloat16", 64, "xla", "compute capability"),
    ("cuda:10.0", "bfloat16", 160, "xla", "training at"),  # Only the backward pass is refused.
    ("cpu", "bfloat16", 64, "cpu", "it runs on cuda"),
  )
  def test_elsewhere_the_default_runs(self, device, dtype, width, expected, reason):
    x = jax.ShapeDtypeStruct((1, 128, 2, width), dtype)
    gradient = jax.grad(lambda x: nn.dot_product_attention(x, x, x).sum())
    calls = self.calls("cudnn", gradient, x, platform=device)
    self.assertEqual({call.backend for call in calls}, {expected})
    self.assertIn(reason, calls[0].declined["cudnn"])

  def test_it_costs_no_accuracy(self):
    layer = rnn.GRU(8, 8, 2, dropout=0.5)
    shapes = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((layer.num_params,), (2, 5, 8))]
    calls = self.calls("cudnn", functools.partial(layer, dropout_key=jax.random.key(0)), *shapes)
    self.assertEqual([call.shapes["x"] for call in calls[1:]], ["f32[2,5,8]"])
    (call,) = self.calls("cudnn", functools.partial(layer, deterministic=True), *shapes)
    self.assertEqual(call.backend, "cudnn_float32")
    self.assertIn("rounds a 16-bit state", call.declined["cudnn"])
    x = jax.ShapeDtypeStruct((1, 128, 2, 64), "bfloat16")
    with jax.default_matmul_precision("highest"):
      self.assertEqual(self.calls("cudnn", nn.dot_product_attention, x, x, x)[0].backend, "xla")
      (call,) = self.calls("pallas", nn.dot_product_attention, x, x, x, platform="tpu")
      self.assertEqual(call.backend, "xla")

  def test_a_call_keeps_the_name_that_it_gives(self):
    x = jax.ShapeDtypeStruct((1, 128, 2, 64), "float32")
    named = functools.partial(nn.dot_product_attention, implementation="cudnn")
    with self.assertRaisesRegex(ValueError, "cannot serve this call: query is float32"):
      self.calls("cudnn", named, x, x, x)

  def test_it_is_in_the_cache_key(self):
    attend, x = jax.jit(lambda x: nn.dot_product_attention(x, x, x)), np.ones((4, 1, 8), "float32")
    with jax_ext.default_implementation("cudnn", fallback=True):
      self.assert_close(attend(x), x)
    with (
      jax_ext.default_implementation("cudnn"),
      self.assertRaisesRegex(ValueError, "cannot serve"),
    ):
      attend(x)

  def test_what_is_asked_for(self):
    self.assertFalse(settings.asks_for("cudnn"))
    for fallback in (False, True):
      with jax_ext.default_implementation("cudnn", fallback=fallback):
        self.assertTrue(settings.asks_for("cuda", "cudnn"))
        self.assertFalse(settings.asks_for("cuda"))
    with self.assertRaisesRegex((TypeError, ValueError), "^fallback: expected"):
      jax_ext.default_implementation("cudnn", fallback="xla")


class VariableTest(harness.TestCase):
  CODE = """
import jax, jax.numpy as jnp, jax_ext
x = jax.ShapeDtypeStruct((1, 64, 2, 256), jnp.bfloat16)
gradient = jax.grad(lambda x: jax_ext.nn.dot_product_attention(x, x, x).sum())
with jax_ext.default_implementation("cudnn", fallback=True):
  text = jax.jit(gradient).trace(x).lower(lowering_platforms=("cuda",)).as_text()
  print(jax_ext.explain(gradient, x).calls[0].backend, text.count("__cudnn$fmha"))
"""

  @parameterized.parameters(("cuda:9.0", "cudnn 2"), ("cuda:8.0", "xla 0"), ("", "cpu 3"))
  def test_tracing_and_lowering_follow_it(self, value, expected):
    run = harness.run_python(self.CODE, JAX_EXT_TARGET=value)
    self.assertEqual(run.stdout.strip(), expected, run.stderr)

  def test_a_bad_value(self):
    run = harness.run_python("import jax_ext", JAX_EXT_TARGET="cuda:hopper")
    self.assertRegex(run.stderr, "ValueError: JAX_EXT_TARGET: expected.*'cuda:9.0', got 'cuda:hop")
    for text in ("gpu", "CUDA", "cuda:", "cuda:90", "cuda:9", "cpu:9.0", "cuda:9.0 ", 9.0):
      with self.assertRaisesRegex(ValueError, "^platform: expected"):
        jax_ext.explain(rnn.GRU(1, 1), np.ones(12), np.ones((1, 1, 1)), platform=text)

  def test_the_default_device_counts(self):
    with mock.patch.object(target, "local") as local, jax.default_device(jax.devices("cpu")[0]):
      target.expected()
    local.assert_called_once_with("cpu")


if __name__ == "__main__":
  absltest.main()
