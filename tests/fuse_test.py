"""`jax_ext.fuse`, against the same function without it."""

import functools
import inspect
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

import jax_ext
from jax_ext import fuse, nn
from tests.support import cells, harness, written_attention
from tests.support.written_attention import FORMS, NEAR_MISSES, arrays

RANDOM_PROGRAMS = int(os.environ.get("JAX_EXT_TEST_CASES", 300 if harness.THOROUGH else 12))


def with_gradients(function):
  def run(*arguments):
    results, pullback = jax.vjp(function, *arguments)
    ramps = (
      jnp.cos(np.arange(x.size).reshape(x.shape)).astype(x.dtype) for x in jax.tree.leaves(results)
    )
    return results, pullback(jax.tree.unflatten(jax.tree.structure(results), ramps))

  return jax.jit(run)


def reasons(function, *arguments, **options):
  return [each.reason for each in jax_ext.explain(fuse(function), *arguments, **options).rewrites]


def causal(q, k, v, mask=None):
  mask = jnp.tril(jnp.ones((q.shape[-2],) * 2, bool)) if mask is None else mask
  return jax.nn.softmax(jnp.where(mask, q @ k.mT / 4, -1e30)) @ v


class TestCase(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings(action="error", category=UserWarning))
    self.enter_context(jax.enable_x64())
    self.enter_context(jax_ext.default_implementation("cpu", fallback=True))  # At any size.

  def assert_rewritten(self, function, *arguments, count=1, tolerance=1e-10):
    self.assertEqual(reasons(function, *arguments), [None] * count)
    ours = with_gradients(fuse(function)).lower(*arguments)
    self.assertIn("jax_ext.cpu.backward", ours.as_text(debug_info=True))
    actual, expected = ours.compile()(*arguments), with_gradients(function)(*arguments)
    self.assertEqual(*(jax.tree.map(jax.typeof, each) for each in (actual, expected)))
    self.assert_close(actual, expected, tolerance)


class AttentionTest(TestCase):
  @parameterized.parameters(*FORMS)
  def test_forms(self, name):
    self.assert_rewritten(FORMS[name], *arrays(), tolerance=1e-5 if name == "of_jax" else 1e-10)

  @parameterized.parameters(*NEAR_MISSES)
  def test_near_misses_stay_as_they_are(self, reason):
    function = NEAR_MISSES[reason]
    (found,) = reasons(function, *arrays())
    self.assertIn(reason, found)
    with self.assertWarnsRegex(UserWarning, "written_attention.py:.*left as it is"):
      ours = jax.make_jaxpr(fuse(function))(*arrays())
    self.assertNotIn("jax_ext", str(ours))

  def test_sums_along_the_wrong_axis_are_not_a_softmax(self):
    function = written_attention.between(written_attention._transposed_sums)
    self.assertNotIn(None, reasons(function, *arrays()))

  @parameterized.parameters(range(RANDOM_PROGRAMS))
  def test_random_programs(self, seed):
    function, given = written_attention.draw(seed), arrays(seed=seed)
    with warnings.catch_warnings(action="ignore"):
      output, gradients = with_gradients(fuse(function))(*given)
    expected, expected_gradients = with_gradients(function)(*given)
    self.assert_close(output, expected, 1e-10)
    # A row of NaN spreads further in the function's own gradients.
    if all(np.isfinite(each).all() for each in expected_gradients):
      self.assert_close(gradients, expected_gradients, 1e-10)

  def test_most_random_programs_are_rewritten(self):
    outcomes = [reasons(written_attention.draw(seed), *arrays()) == [None] for seed in range(20)]
    self.assertBetween(sum(outcomes), 12, 19)

  @parameterized.parameters(
    ("capped_and_grouped", jnp.bfloat16), ("dropout_by_selection", np.float32)
  )
  def test_narrow_types(self, name, dtype):
    with jax.enable_x64(False):
      tolerance = 1e-5 if dtype == np.float32 else 2**-4
      self.assert_rewritten(FORMS[name], *arrays(dtype), tolerance=tolerance)

  def test_a_given_dropout_mask_in_every_kernel(self):
    def function(q, k, v):
      weights = jax.nn.softmax(q @ k.mT)
      return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, weights.shape), weights, 0) @ v

    random = np.random.default_rng(0)
    for queries in (1, 70):
      given = [random.standard_normal((2, length, 8)) for length in (queries, 150, 150)]
      ours, expected = with_gradients(fuse(function)), with_gradients(function)(*given)
      for variant in harness.variants("cpu"):
        self.assert_close(ours(*given), expected, 1e-10, variant)
    with jax_ext.default_implementation("blockwise"):
      self.assert_close(with_gradients(fuse(function))(*given), expected, 1e-10)

  @parameterized.named_parameters(
    ("where", causal),
    ("moderate", lambda q, k, v: jax.nn.softmax(jnp.where(jnp.tri(2048) > 0, q @ k.T, -1e9)) @ v),
    (
      "added",
      lambda q, k, v: jax.nn.softmax(q @ k.T + jnp.triu(jnp.full((2048,) * 2, -jnp.inf), 1)) @ v,
    ),
    ("outside_remat", lambda *x: jax.checkpoint(causal)(*x, jnp.tri(2048, dtype=bool))),
  )
  def test_a_causal_mask_is_never_formed(self, function):
    x = jax.ShapeDtypeStruct((2048, 8), np.float32)
    with jax.enable_x64(False):
      text = with_gradients(fuse(function)).lower(x, x, x).as_text()
    self.assertIn("jax_ext_attention_backward", text)
    self.assertNotIn("2048x2048", text)

  @parameterized.parameters(("threefry2x32", True, 2), ("threefry2x32", False, 0), ("rbg", True, 0))
  def test_a_large_dropout_mask_has_the_same_bits(self, generator, partitionable, fewer_loops):
    def one(key, x):
      weights = jax.nn.softmax(x @ x.mT)
      return jnp.where(jax.random.bernoulli(key, 0.5, weights.shape), weights, 0) @ x

    def function(x):
      keys = jax.random.split(jax.random.key(7, impl=generator), 3)
      return one(keys[0], x) + jax.vmap(one)(keys[1:], x)

    x = np.random.default_rng(0).standard_normal((2, 2, 300, 4), np.float32)
    with jax.enable_x64(False), jax.threefry_partitionable(partitionable):
      self.assert_close(jax.jit(fuse(function))(x), jax.jit(function)(x))
      ours, plain = (str(jax.make_jaxpr(each)(x)) for each in (fuse(function), function))
    self.assertEqual(plain.count("random_bits") - ours.count("random_bits"), fewer_loops)

  def test_grouped_heads_and_a_narrow_cache_are_not_copied(self):
    def function(q, k, v, bias):
      return FORMS["decoding"](q, jnp.float32(k), jnp.float32(v), bias)

    q, k, v, bias = arrays(np.float32)
    (call,) = jax_ext.explain(fuse(function), q, jnp.bfloat16(k), jnp.bfloat16(v), bias).calls
    self.assertEqual(call.shapes["key"], "bf16[2,19,2,8]")

  def test_what_would_not_gain_stays(self):
    small, large = (jax.ShapeDtypeStruct((n, 16), np.float32) for n in (32, 512))
    with jax_ext.default_implementation(None):
      self.assertRegex(*reasons(causal, *[small] * 3), "not clearly faster.*the call")
      self.assertEqual(reasons(causal, *[large] * 3), [None])
      self.assertIn("plain JAX", reasons(causal, *[large] * 3, platform="cuda:9.0")[0])
      batch = jax.ShapeDtypeStruct((64, 32, 16), np.float32)
      self.assertLen(jax_ext.explain(jax.vmap(fuse(causal)), *[batch] * 3).calls, 1)
    with jax_ext.default_implementation("xla"):
      self.assertEqual(reasons(causal, *[large] * 3), ["the default implementation is 'xla'"])

  def test_a_gpu_follows_the_default_implementation(self):
    x = jax.ShapeDtypeStruct((4, 256, 64), jnp.bfloat16)
    with jax.enable_x64(False), jax.default_matmul_precision(None):
      with jax_ext.default_implementation("cudnn", fallback=True):
        report = jax_ext.explain(fuse(causal), x, x, x, platform="cuda:9.0")
    self.assertEqual([call.backend for call in report.calls], ["cudnn"])


def layer(x, w):
  return x + causal(x @ w, x, x)


def over_layers(x, ws):
  return jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, ws)[0]


@jax.custom_vjp
def with_its_own_gradient(x):
  return causal(x, x, x)


with_its_own_gradient.defvjp(lambda x: (causal(x, x, x), None), lambda _, d: (3 * d,))


class NestingTest(TestCase):
  def setUp(self):
    super().setUp()
    random = np.random.default_rng(0)
    self.x, self.ws = random.standard_normal((8, 20, 8)), random.standard_normal((3, 8, 8)) / 3

  @parameterized.named_parameters(
    ("scan_and_remat", over_layers, 1),
    ("jit_twice", lambda x, ws: jax.jit(layer)(jax.jit(layer)(x, ws[0]), ws[1]), 2),
    (
      "cond",
      lambda x, ws: jax.lax.cond(x.sum() > 0, layer, lambda x, w: -layer(x, w), x, ws[0]),
      2,
    ),
    ("custom_vjp", lambda x, ws: layer(with_its_own_gradient(x), ws[0]), 1),
    ("across_jits", lambda x, ws: jax.jit(jax.nn.softmax)(jax.jit(jnp.matmul)(x, x.mT)) @ x, 1),
  )
  def test_inside(self, function, count):
    self.assert_rewritten(function, self.x, self.ws, count=count)

  def test_inside_a_while_loop(self):
    def function(x, w):
      return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w)), (0, x))

    self.assert_fused(fuse(function), self.x, self.ws[0])
    self.assert_close(fuse(function)(self.x, self.ws[0]), function(self.x, self.ws[0]), 1e-10)

  def test_inside_shard_map(self):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    self.assert_rewritten(sharded, self.x, self.ws[0])

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_a_sharded_batch_stays_sharded(self, kind):
    expected = layer(self.x, self.ws[0])
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (kind,))):
      x = jax.device_put(self.x, jax.P("x"))
      compiled = jax.jit(fuse(layer)).lower(x, self.ws[0]).compile()
      self.assert_close(compiled(x, self.ws[0]), expected, 1e-10)
    self.assertIn("jax_ext_attention", compiled.as_text())
    self.assertNotIn("all-gather", compiled.as_text())

  def test_export_with_a_symbolic_batch(self):
    def function(x, w):
      x = layer(x, w).swapaxes(0, 1)
      return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), x[0], x)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 20, 8"), np.float64)
    export = jax.export.export(jax.jit(fuse(function)), disabled_checks=jax_ext.export_checks())
    program = export(x, self.ws[0])
    self.assertRegex(
      program.mlir_module(), "(?s)jax_ext_attention.*jax_ext_cell|jax_ext_cell.*jax_ext_attention"
    )
    self.assert_close(program.call(self.x, self.ws[0]), function(self.x, self.ws[0]), 1e-10)

  def test_transformations_outside(self):
    def transformed(f):
      gradient = jax.vmap(jax.grad(lambda x: jnp.sin(f(x, self.ws[0])).sum()))
      return jax.jit(lambda x: jax.jvp(gradient, (x,), (x,)))(self.x)

    self.assert_close(transformed(fuse(layer)), transformed(layer), 1e-10)

  def test_effects_and_names_are_kept(self):
    seen = []

    def function(x, w):
      jax.debug.callback(lambda: seen.append("before"), ordered=True)
      with jax.named_scope("block"):
        x = layer(x, w)
      jax.jit(lambda: jax.debug.callback(lambda: seen.append("after"), ordered=True))()
      return x

    jax.jit(fuse(function))(self.x, self.ws[0])
    jax.effects_barrier()
    self.assertEqual(seen, ["before", "after"])
    report = jax_ext.explain(fuse(function), self.x, self.ws[0])
    self.assertIn("block", report.calls[0].name_stack)
    self.assertRegex(str(report), r"fuse_test.py:\d+ +1 +attention +rewritten")

  def test_other_arguments_and_results_stay_static(self):
    def function(x, repeats, *, name="x"):
      for _ in range(repeats):
        x = causal(x, x, x)
      return {"y": x, "name": name, "none": None, "count": jnp.int32(repeats)}

    fused = fuse(function)
    self.assertEqual(inspect.signature(fused), inspect.signature(function))
    results = fused(self.x, 2, name="z")
    self.assertEqual((results["name"], results["none"], results["count"]), ("z", None, 2))
    self.assertIsInstance(results["count"], jax.Array)
    self.assert_close(results["y"], function(self.x, 2)["y"], 1e-10)

  def test_no_tracer_leaks(self):
    with jax.checking_leaks():
      self.assert_close(jax.jit(fuse(layer))(self.x, self.ws[0]), layer(self.x, self.ws[0]), 1e-10)

  def test_nothing_rewritten_warns_once(self):
    fused = fuse(jnp.tanh)
    with self.assertWarnsRegex(UserWarning, "rewrote nothing in tanh: it found no scan"):
      fused(self.x)
    fused(self.x)
    with self.assertWarnsRegex(UserWarning, "Move fuse inside"):
      fuse(jax.grad(lambda x: causal(x, x, x).sum()))(self.x)
    with self.assertRaisesRegex(TypeError, "f: expected a function, got int"):
      fuse(3)


def scanned(cell, reverse=False):
  def run(params, state, inputs):
    time_first = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
    return jax.lax.scan(functools.partial(cell, params), state, time_first, reverse=reverse)

  return run


def elman(u, h, xs):
  def step(h, x):
    h = nn.sigmoid(nn.standardize(u @ h)) + nn.gelu(x * h)
    return h, h.sum()

  return jax.lax.scan(step, h, xs)


class LoopsTest(TestCase):
  @parameterized.parameters(
    ("joined_lstm", False), ("gru_for_one_example", True), ("custom_product", False)
  )
  def test_a_batch_with_time_first(self, name, reverse):
    cell = cells.CELLS[name]
    self.assert_rewritten(scanned(cell.function, reverse), *cell.arrays(3, 5, np.float64))

  @parameterized.named_parameters(
    ("one_example", lambda u, h, xs: elman(u, h[0], xs[0])),
    ("vmap", jax.vmap(elman, (None, 0, 0))),
    ("shared_inputs", lambda u, h, xs: jax.vmap(elman, (None, 0, None))(u, h, xs[0])),
  )
  def test_our_own_activations_in_float32(self, function):
    random = np.random.default_rng(0)
    given = [random.standard_normal(x, np.float32) / 3 for x in ((20, 20), (3, 20), (3, 4, 20))]
    with jax.enable_x64(False):
      self.assert_rewritten(function, *given, tolerance=1e-5)

  def test_a_loop_with_no_inputs_and_a_carry_that_never_changes(self):
    def function(u, h):
      return jax.lax.scan(lambda c, _: ((c[0], jnp.tanh(c[1] @ c[0])), c[1]), (u, h), length=4)

    self.assert_rewritten(function, jnp.eye(20)[::-1], jnp.linspace(0, 1, 60).reshape(3, 20))

  @parameterized.parameters(
    ("mixes examples", lambda h, x: (h - h.mean(0) + x, h)),
    ("has an effect", lambda h, x: (h + x, jax.debug.callback(lambda: None))),
    ("one batch axis", lambda h, x: (h + x, h.sum())),
  )
  def test_other_loops_stay(self, reason, step):
    (found,) = reasons(lambda *x: jax.lax.scan(step, *x), jnp.ones((3, 4)), jnp.ones((5, 3, 4)))
    self.assertIn(reason, found)

  def test_a_scan_over_dense_layers_stays(self):
    def function(x, ws):
      return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)

    with jax_ext.default_implementation(None):
      for rows in ((), (32,), (256,)):
        self.assertNotIn(None, reasons(function, jnp.ones((*rows, 256)), jnp.ones((12, 256, 256))))


if __name__ == "__main__":
  absltest.main()
