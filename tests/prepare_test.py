"""`jax_ext.prepare` and `fuse`, beside the same function run by JAX alone on rounded weights."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_ext
from jax_ext import nn
from tests.support import harness

N = 128  # Square matrices, so that a mistake in the axes raises no error.
TOKENS = np.array([[5, 127, 0], [-1, 64, 9]])


def normal(*shape, seed=0):
  return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(*shape, seed=1):
  return jnp.asarray(normal(*shape, seed=seed) / N**0.5)


X, BIAS = jnp.asarray(normal(3, N)), jnp.asarray(normal(N))


def is_prepared(node):
  return isinstance(node, jax_ext.PreparedArray)


def unpacked(tree):
  return jax.tree.map(lambda x: x.unpack() if is_prepared(x) else x, tree, is_leaf=is_prepared)


def layer(x, w):
  return jnp.tanh(x @ w)


def scanned(w, x, **options):
  return lax.scan(lambda x, each: (layer(x, each), x.sum()), x, w, **options)


def shared_by_steps(w, x):
  return lax.scan(lambda h, each: (layer(h + each, w),) * 2, x[0], x)


def carried(w, x):
  return lax.scan(lambda both, _: ((both[0], layer(both[1], both[0])), None), (w, x), length=2)[0][
    1
  ]


def until_small(w, x):
  def goes_on(state):
    return (state[0] < 3) & (jnp.abs(state[1] @ w).max() > 1e-3)

  return lax.while_loop(goes_on, lambda s: (s[0] + 1, layer(s[1], s[2]), s[2]), (0, x, w))[1]


@jax.custom_jvp
def steeper(w, x):
  return x @ w


steeper.defjvps(None, lambda dx, _, w, x: 3 * dx @ w)


@jax.custom_vjp
def reversed_gradient(w, x):
  return x @ w.T


reversed_gradient.defvjp(lambda w, x: (x @ w.T, w), lambda w, dy: (None, -dy @ w))


def with_closure(w, x):
  scaled = jax.custom_jvp(lambda w, x, count: count * (x @ w) * BIAS)
  scaled.defjvps(None, lambda dx, _, w, x, count: count * dx @ w, None)
  return scaled(w, x, jnp.int32(2))


# Each with the weight's shape, and the layout that it should get.
SERVED = {
  "right": (lambda w, x: x @ w, (N, N), "i128 o128"),
  "transposed": (lambda w, x: x @ w.T + BIAS, (N, N), "o128 i128"),
  "left": (lambda w, x: w @ x.T + BIAS[:, None], (N, N), "o128 i128"),
  "a_bias_along_the_rows": (lambda w, x: (x.T @ x) @ w + BIAS[:, None], (N, N), "i128 o128"),
  "counts": (lambda w, x: jnp.eye(3, N, dtype=int) @ w + x, (N, N), "i128 o128"),
  "vector": (lambda w, x: w @ x[0] + w @ x[1], (N, N), "o128 i128"),
  "also_read_before_its_bias": (lambda w, x: (y := x @ w) * (y + BIAS), (N, N), "i128 o128"),
  "heads_out": (
    lambda w, x: jnp.einsum("bi,hid->dbh", x, w) + BIAS.reshape(32, 1, 4),
    (4, N, 32),
    "o4 i128 o32",
  ),
  "heads_in": (
    lambda w, x: jnp.einsum("dbh,hdo->bo", x.reshape(32, 3, 4), w),
    (4, 32, N),
    "i4 i32 o128",
  ),
  "reshaped": (
    lambda w, x: x @ w.reshape(2, N, 64).swapaxes(0, 2).swapaxes(0, 1).reshape(N, N),
    (1, 2 * N, 64),
    "o2i128 o64",
  ),
  "experts": (
    lambda w, x: jnp.einsum("ei,ieo->oe", x, w) + x.T,
    (N, 3, N),
    "i128 s3 o128",
  ),
  "jit": (jax.jit(lambda w, x: jax.jit(layer)(x, jax.jit(jnp.transpose)(w))), (N, N), "o128 i128"),
  "checkpoint": (lambda w, x: jax.checkpoint(layer)(x, w.T), (N, N), "o128 i128"),
  "custom_jvp": (steeper, (N, N), "i128 o128"),
  "custom_jvp_with_a_closure": (with_closure, (N, N), "i128 o128"),
  "custom_vjp": (reversed_gradient, (N, N), "o128 i128"),
  "cond": (
    lambda w, x: [lax.cond(s * x.sum() > 0, layer, lambda x, w: x @ w, x, w) for s in (1, -1)],
    (N, N),
    "i128 o128",
  ),
  "scan": (lambda w, x: scanned(w, x, reverse=True), (3, N, N), "i128 o128"),
  "scan_over_the_last_axis": (lambda w, x: scanned(w.T, x), (N, N, 3), "o128 i128 s3"),
  "nested_scans": (
    lambda w, x: lax.scan(lambda x, w: scanned(w, x), x, w.reshape(2, 3, N, N).swapaxes(0, 1)),
    (6, N, N),
    "i128 o128",
  ),
  "one_layer": (scanned, (1, N, N), "i128 o128"),
  "shared_by_steps": (shared_by_steps, (N, N), "i128 o128"),
  "carried": (carried, (N, N), "i128 o128"),
  "indexed": (lambda w, x: layer(layer(x, w[2]), w[-3]), (3, N, N), "i128 o128"),
  "unstacked": (lambda w, x: [x @ each for each in jnp.unstack(w)], (2, N, N), "i128 o128"),
  "split": (lambda w, x: [x @ each for each in jnp.split(w, 2)], (2, N, N), "i128 o128"),
  "fori_loop": (
    lambda w, x: lax.fori_loop(-1, 5, lambda i, x: layer(x, w[i]), x),
    (3, N, N),
    "i128 o128",
  ),
  "a_layer_of_a_scan": (lambda w, x: scanned(w[:, 1], x), (3, 2, N, N), "i128 o128"),
  "tied": (lambda w, x: (w[TOKENS] * x) @ w.T + w[7], (N, N), "o128 i128"),
  "take": (lambda w, x: jnp.take(w, 2 * TOKENS, axis=0) + x, (N, N), "o128 i128"),
  "clip": (lambda w, x: jnp.take(w, 2 * TOKENS, 1, mode="clip").T + x[0], (N, N), "i128 o128"),
  "bytes": (lambda w, x: w[jnp.uint8([255, 3, 0])] + x, (300, N), "o300 i128"),
  "mapped_rows": (
    lambda w, x: x + jax.vmap(lambda i: lax.dynamic_index_in_dim(w, i))(TOKENS[1]),
    (N, N),
    "o128 i128",
  ),
  "shuffled_rows": (
    lambda w, x: w.reshape(4, 32, N).swapaxes(0, 1).reshape(N, N)[TOKENS] + x,
    (N, N),
    "o4o32 i128",
  ),
}
LEFT_ALONE = {
  "scaled": (lambda w, x: x @ (2 * w), "`mul` reads it"),
  "penalised": (lambda w, x: x @ w + w.sum(), "`reduce_sum` reads it"),
  "both_ways": (lambda w, x: x @ w @ w.T, "along other axes"),
  "squared": (lambda w, x: x @ (w @ w), "another large weight"),
  "some_columns": (lambda w, x: x @ w[:, :64], "`slice` takes other parts"),
  "elements": (lambda w, x: w[TOKENS, TOKENS], "`gather` takes other parts"),
  "repeated": (lambda w, x: x[:, None] @ jnp.broadcast_to(w, (3, N, N)), "`broadcast_in_dim`"),
  "float8": (lambda w, x: x @ w.astype(jnp.float8_e4m3fn).astype(x.dtype), "`convert_element"),
  "returned": (lambda w, x: (x @ w, w.T), "returned in another form"),
  "chosen": (lambda w, x: x @ lax.cond(x[0, 0] > 0, lambda: w, lambda: x.T @ x), "`cond` chooses"),
  "scanned_too": (lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, w), "cut into layers"),
  "changed": (
    lambda w, x: lax.fori_loop(0, 2, lambda _, w: (x @ w).T @ x, w),
    "a state that a loop changes",
  ),
}


class FormsTest(harness.TestCase):
  def assert_served(self, f, w, layout, *, differentiates=True):
    prepared = jax_ext.prepare(f, w, X, dtype=jnp.int8)
    self.assertEqual((prepared.layout, prepared.shape), (layout, w.shape))
    rounded = prepared.unpack()
    self.assertLessEqual(np.abs(rounded - w).max(), np.abs(w).max() / 250)

    def results(f, w):
      if not differentiates:
        return f(w, X)
      y, pullback = jax.vjp(lambda x: f(w, x), X)
      return y, pullback(jax.tree.map(lambda y: normal(*y.shape), y))

    run = jax.jit(results, static_argnums=0)
    self.assert_close(run(jax_ext.fuse(f), prepared), run(f, rounded))
    return jax_ext.explain(jax_ext.fuse(f), prepared, X)

  @parameterized.named_parameters((f"_{name}", *case) for name, case in SERVED.items())
  def test_values_and_gradients(self, f, shape, layout):
    report = self.assert_served(f, matrix(*shape), layout)
    products = [each for each in report.rewrites if each.kind == "product"]
    self.assertEqual([call.backend for call in report.calls], ["cpu"] * len(products))

  def test_while_loop(self):
    self.assert_served(until_small, matrix(N, N), "i128 o128", differentiates=False)

  @parameterized.named_parameters((f"_{name}", *case) for name, case in LEFT_ALONE.items())
  def test_other_uses_leave_it_alone_or_raise(self, f, reason):
    w = matrix(N, N)
    with self.assertWarnsRegex(UserWarning, f"(?s)prepared nothing.*{reason}"):
      self.assertIs(jax_ext.prepare(f, w, X), w)
    prepared = jax_ext.prepare(lambda w, x: x @ w, w, X)
    with self.assertRaisesRegex(ValueError, f"weights kernel: expected only .*{reason}"):
      jax_ext.fuse(lambda tree: f(tree["kernel"], X))({"kernel": prepared})

  @parameterized.parameters(
    ((N, 64), lambda w: X @ w, "16384 elements"),
    ((2**14, 2), lambda w: w @ X[:2], "2 by 16384 is too small"),
    ((N, N), lambda w: X + w[0] + w[1], "only single rows"),
    ((N, N), lambda w: X, "not used"),
  )
  def test_small_gains_are_left(self, shape, f, reason):
    with self.assertWarnsRegex(UserWarning, reason):
      jax_ext.prepare(f, matrix(*shape))

  def test_only_a_bias_joins_the_product(self):
    def has_bias(f, x):
      prepared = jax_ext.prepare(f, matrix(N, N), BIAS, x)
      (call,) = jax_ext.explain(jax_ext.fuse(f), prepared, BIAS, x).calls
      return "bias" in call.shapes

    self.assertTrue(has_bias(lambda w, b, x: b + x @ w, X))
    self.assertTrue(has_bias(lambda w, b, x: jax.vmap(lambda x: w @ x + b)(x), X))
    self.assertTrue(has_bias(lambda w, b, x: w @ x + b, X[0]))
    self.assertFalse(has_bias(lambda w, b, x: x + w @ x, X[0]))

  @parameterized.parameters(
    ("float32", "bfloat16", None), ("bfloat16", "bfloat16", "float32"), ("float16", "float32", None)
  )
  def test_casts(self, given, used, result):
    def f(w, x):
      return jnp.dot(x.astype(used), w.astype(used), preferred_element_type=result)

    w = matrix(N, N).astype(jnp.bfloat16).astype(given)
    with harness.strict_mode():
      actual = jax_ext.fuse(f)(jax_ext.prepare(f, w, X), X)
    self.assertEqual(actual.dtype, result or used)
    self.assert_close(actual, np.float64(X.astype(used)) @ np.float64(w))

  def test_a_gelu_is_coarser_only_where_its_result_is_rounded(self):
    def f(w, x):
      return jax.nn.gelu(x, approximate=False) @ w

    def also_returned(w, x):
      return (y := jax.nn.gelu(x, approximate=False)) @ w, y

    def scaled_up(w, x):
      return (jnp.exp(x * x) * lax.erfc(x)) @ w

    def has_erfc(f, w):
      return "erfc" in jax_ext.explain(jax_ext.fuse(f), w, X).primitives

    # The identity shows each activation to 8 bits, if a row has only one value.
    rounding = jax_ext.prepare(f, jnp.eye(N), X, dtype=jnp.int8, activations=jnp.int8)
    self.assertFalse(has_erfc(f, rounding))
    self.assertTrue(has_erfc(also_returned, rounding))
    self.assertTrue(has_erfc(scaled_up, rounding))
    self.assertTrue(has_erfc(f, jax_ext.prepare(f, jnp.eye(N), X, dtype=jnp.int8)))
    points = np.float32([*np.linspace(-8, 8, 321), -1e4, -1e30])
    expected = [x / 2 * math.erfc(-x / 2**0.5) for x in points.tolist()]
    actual = jax.jit(jax_ext.fuse(f))(rounding, np.tile(points[:, None], N))
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1 / 127, atol=2e-6)

  def test_attention_is_still_found(self):
    def f(w, x):
      q, k, v = (x @ each for each in w)
      return jax.nn.softmax(jnp.where(np.tri(256, dtype=bool), q @ k.T / 8, -1e30)) @ v

    w, x = [matrix(N, N, seed=i) for i in range(3)], normal(256, N)
    prepared = jax_ext.prepare(f, w, x)
    report = jax_ext.explain(jax_ext.fuse(f), prepared, x)
    self.assertCountEqual([call.operation for call in report.calls], ["dense"] * 3 + ["attention"])
    self.assert_close(jax.jit(jax_ext.fuse(f))(prepared, x), jax.jit(f)(w, x))


def model(weights, tokens, activation=jnp.tanh):
  x = weights["embedding"][tokens]
  for each in weights["layers"]:
    x = activation(x @ each["kernel"] + each["bias"])
  return x @ weights["embedding"].T


WEIGHTS = {
  "embedding": matrix(200, N),
  "layers": [{"kernel": matrix(N, N, seed=i), "bias": BIAS} for i in range(2)],
}


class TreesTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    self.prepared = jax_ext.prepare(model, WEIGHTS, TOKENS, dtype=jnp.int8)
    self.fused = jax_ext.fuse(model)
    self.expected = model(unpacked(self.prepared), TOKENS)

  def test_a_tied_embedding_is_stored_once(self):
    def f(weights, tokens):
      return weights["in"][tokens] @ weights["out"].T

    prepared = jax_ext.prepare(f, dict.fromkeys(["in", "out"], WEIGHTS["embedding"]), TOKENS)
    self.assertIs(prepared["in"], prepared["out"])
    self.assertLess(sum(x.nbytes for x in jax.tree.leaves(self.prepared["embedding"])), 220 * N)

  def test_skip_and_overrides(self):
    overrides = {"^emb": {"dtype": jnp.float16}, "embedding": {}}
    prepared = jax_ext.prepare(
      model, WEIGHTS, TOKENS, dtype=jnp.bfloat16, skip="layers/1", overrides=overrides
    )
    self.assertIs(prepared["layers"][1]["kernel"], WEIGHTS["layers"][1]["kernel"])
    pairs = zip(*map(jax.tree.leaves, (unpacked(prepared), WEIGHTS)), strict=True)
    for (actual, given), dtype in zip(pairs, ["f2", "f4", "bfloat16", "f4", "f4"], strict=True):
      np.testing.assert_array_equal(actual, given.astype(dtype).astype("f4"))

  def test_abstract_and_static_arguments_and_other_sizes(self):
    tokens = jax.ShapeDtypeStruct((7,), jnp.int32)
    prepared = jax_ext.prepare(model, WEIGHTS, tokens, jnp.sin, dtype=jnp.int8)
    self.assert_close(self.fused(weights=prepared, tokens=TOKENS), self.expected)
    again = jax_ext.prepare(model, jax_ext.prepare(model, WEIGHTS, tokens, skip="emb"), tokens)
    self.assertLen(list(filter(is_prepared, jax.tree.leaves(again, is_prepared))), 3)

  def test_vmap(self):
    mapped = jax.jit(jax.vmap(self.fused, (None, 0)))
    self.assert_close(mapped(self.prepared, TOKENS), self.expected)
    ensemble = matrix(3, N, N)
    expected = np.einsum("eoi,ei->eo", ensemble, X)
    stacked = jax_ext.prepare(jax.vmap(jnp.dot), ensemble, X)
    each_alone = jax.vmap(lambda w: jax_ext.prepare(jnp.dot, w, X[0]))(ensemble)
    for prepared in (stacked, each_alone):
      self.assert_close(jax.vmap(jax_ext.fuse(jnp.dot))(prepared, X), expected)

  @parameterized.parameters((jnp.int4, None, 64), (jnp.int8, jnp.int8, None))
  def test_options_reach_the_matrices(self, dtype, activations, group_size):
    def f(w, x):
      return lax.scan(lambda _, each: (None, x @ each.T), None, w)[1]

    w, options = matrix(2, N, N), {"activations": activations, "group_size": group_size}
    actual = jax_ext.fuse(f)(jax_ext.prepare(f, w, X, dtype=dtype, **options), X)
    expected = [nn.linear(X, nn.prepare_weights(each.T, dtype, **options)) for each in w]
    self.assert_close(actual, np.stack(expected))

  def test_export_and_pickle(self):
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), jnp.int32)
    export = jax.export.export(jax.jit(self.fused), disabled_checks=jax_ext.export_checks())
    program = jax.export.deserialize(export(self.prepared, tokens).serialize())
    stored = pickle.dumps(self.prepared)
    self.assertNotIn(b"jax_ext._src", stored)
    self.assert_close(program.call(pickle.loads(stored), jnp.int32(TOKENS)), self.expected)

  def test_the_stored_format(self):
    w = matrix(N, 6, 64)
    prepared = jax_ext.prepare(lambda w: jnp.einsum("osi,si->so", w.reshape(N, 3, N), X), w)
    self.assertEqual((prepared.layout, prepared.version), ("o128 s3i2 i64", 1))
    self.assertEqual(prepared.label.text, "layout_o128_s3i2_i64")
    np.testing.assert_array_equal(
      prepared.matrix_v1.unpack(), w.reshape(N, 3, N).transpose(1, 2, 0)
    )

  def test_weights_may_be_returned(self):
    def step(weights, tokens):
      return model(weights, tokens), jax.checkpoint(lambda w: w)(weights)

    prepared = jax_ext.prepare(step, WEIGHTS, TOKENS, dtype=jnp.int8)
    logits, returned = jax_ext.fuse(step)(prepared, TOKENS)
    self.assert_same_bits(returned, prepared)
    self.assert_close(logits, self.expected)

  @parameterized.parameters(lambda w: X @ w, lambda w: w[TOKENS], lambda w: steeper(w, X))
  def test_prepared_weights_have_no_gradient(self, f):
    with self.assertRaisesRegex(TypeError, "prepared weights have no derivative"):
      jax.grad(jax_ext.fuse(lambda w: f(w).sum()))(jax_ext.prepare(f, matrix(N, N)))

  def test_explain(self):
    found = jax_ext.explain(self.fused, self.prepared, TOKENS).rewrites
    self.assertCountEqual([each.kind for each in found], ["lookup"] + ["product"] * 3)
    self.assertTrue(all("prepare_test.py" in each.source and not each.reason for each in found))
    report = jax_ext.explain(
      lambda w: jax_ext.prepare(lambda w: model(w, TOKENS) + w["embedding"].sum(), w), WEIGHTS
    )
    reasons = [each.reason for each in report.rewrites]
    self.assertEqual(reasons, ["`reduce_sum` reads it (embedding)", None, None])

  def test_use_without_fuse_raises(self):
    w = self.prepared["layers"][0]["kernel"]
    for use in (lambda: X @ w, lambda: jnp.dot(X, w), lambda: w.T, lambda: w[0], lambda: np.sum(w)):
      with self.assertRaisesRegex(TypeError, "argument of jax_ext.fuse"):
        use()

  @parameterized.parameters(
    ({"skip": "kernal"}, ValueError, "skip: expected a pattern that matches.*'kernal'"),
    ({"skip": ["*"]}, ValueError, "skip: expected a regular expression"),
    ({"skip": 3}, TypeError, "skip: expected a pattern"),
    ({"overrides": ["emb"]}, TypeError, "overrides: expected a dict"),
    ({"overrides": {"emb": jnp.int8}}, ValueError, "overrides: expected a dict with some of dtype"),
    ({"dtype": jnp.int32}, ValueError, "dtype: expected .*got int32.*embedding"),
  )
  def test_bad_options(self, options, error, message):
    with self.assertRaisesRegex(error, message):
      jax_ext.prepare(model, WEIGHTS, TOKENS, **options)


if __name__ == "__main__":
  absltest.main()
