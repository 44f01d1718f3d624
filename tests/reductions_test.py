"""Softmax, log-sum-exp, standardize and one_hot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import harness

INF, NAN = np.inf, np.nan
ORACLES = {
  "softmax": scipy.special.softmax,
  "log_softmax": scipy.special.log_softmax,
  "logsumexp": scipy.special.logsumexp,
  "logmeanexp": lambda x, axis: np.log(np.exp(x).mean(axis)),
  "standardize": lambda x, axis: (
    (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)
  ),
}


def normal(*shape, seed=0):
  return np.random.default_rng(seed).standard_normal(shape, np.float32)


def scalar(function):
  """A loss that takes in every finite output."""

  def loss(*arguments):
    y = function(*arguments)
    return jnp.sin(jnp.where(jnp.isfinite(y), y, 0) + jnp.arange(y.size).reshape(y.shape)).sum()

  return loss


class ReductionsTest(harness.TestCase):
  @harness.product(name=list(ORACLES), axis=(-1, 0, (0, 2), None))
  def test_values(self, name, axis):
    x = 3 * normal(4, 5, 6) + np.arange(4, dtype=np.float32)[:, None, None] ** 2
    self.assert_close(getattr(nn, name)(x, axis), ORACLES[name](np.float64(x), axis), 1e-6)
    with jax.enable_x64():
      self.assert_close(
        getattr(nn, name)(np.float64(x), axis), ORACLES[name](np.float64(x), axis), 1e-14
      )

  @harness.product(name=list(ORACLES), masked=(False, True), custom=(False, True))
  def test_two_derivatives_are_jaxs(self, name, masked, custom):
    where = np.arange(8).reshape(2, 4) % 3 != 1 if masked else None

    def derivatives(module):
      loss = scalar(functools.partial(getattr(module, name), axis=-1, where=where))
      return jax.jit(lambda x: (jax.value_and_grad(loss)(x), jax.hessian(loss)(x)))(normal(2, 4))

    expected = derivatives(jax.nn)
    with jax.softmax_custom_jvp(custom):
      self.assert_close(derivatives(nn), expected, 3e-5)

  @harness.product(name=list(ORACLES), garbage=(NAN, INF, -INF, 3e38))
  def test_hidden_elements_poison_nothing(self, name, garbage):
    where = np.array([[True, False, True, True], [False] * 4])
    clean, function = normal(2, 4) / 8, functools.partial(getattr(nn, name), axis=-1, where=where)
    dirty = np.where(where, clean, np.float32(garbage))

    def counted(x):
      y = function(x)
      return jnp.where(where, y, 0) if y.ndim == 2 else y

    self.assert_close(counted(dirty), counted(clean), 1e-7)
    gradient = jax.jit(jax.grad(scalar(counted)))
    self.assert_close(gradient(dirty), np.where(where, gradient(clean), 0), 1e-7)
    self.assertFalse(np.isnan(function(dirty)).any())

  @harness.product(name=list(ORACLES), size=(5, 5000))
  def test_nan_is_kept(self, name, size):
    x = normal(3, size)
    x[1, 2] = NAN
    result = np.isnan(getattr(nn, name)(x, -1)).reshape(3, -1)
    np.testing.assert_array_equal(result.mean(1), [0, 1, 0])

  @harness.product(name=list(ORACLES), dtype=("float16", "bfloat16", "uint8", "int8"))
  def test_narrow_types_are_computed_in_float32(self, name, dtype):
    for x in (jnp.zeros(70_000, dtype), jnp.array([0, 3, 125, 127], dtype)):
      result = getattr(nn, name)(x, 0)
      self.assertEqual(result.dtype, "float32" if "int" in dtype else dtype)
      self.assert_close(result, ORACLES[name](np.float64(x), 0), 1e-7)

  @parameterized.parameters(*ORACLES)
  def test_weak_types_empty_axes_and_strict_promotion(self, name):
    function = getattr(nn, name)
    weak = jnp.broadcast_to(1.0, (3,))
    self.assertEqual(function(weak, 0).weak_type, getattr(jax.nn, name)(weak, 0).weak_type)
    self.assertFalse(np.isnan(function(jnp.ones((2, 0)), 1)).any())
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
      x = jnp.ones((2, 3), jnp.bfloat16)
      self.assertEqual(jax.grad(lambda x: function(x, 1, where=x > 0).sum())(x).dtype, x.dtype)

  @parameterized.parameters(*ORACLES)
  def test_bad_arguments(self, name):
    function, x = getattr(nn, name), jnp.ones((2, 3))
    for options, pattern in (
      ({"axis": 2}, "^axis: .*rank 2, got 2"),
      ({"axis": (1, -1)}, "^axis: expected distinct"),
      ({"where": jnp.ones(3)}, "^where: expected a boolean"),
      ({"where": jnp.ones(2, bool)}, r"^where: .*\(2, 3\), got \(2,\)"),
    ):
      with self.assertRaisesRegex(ValueError, pattern):
        function(x, **options)


class SoftmaxTest(harness.TestCase):
  @harness.product(size=(3, 10, 3000), divisor=(0.3, 0.7, 1.1, 1.7))
  def test_a_product_fused_into_it(self, size, divisor):
    x = jnp.full(size, -1e9).at[:2].set(jnp.array([1e10, 3e9]))
    first = np.arange(size) == 0
    self.assert_close(jax.jit(lambda x: nn.softmax(x / divisor))(x), first)
    self.assert_close(jax.jit(lambda x: nn.log_softmax(x / divisor))(x)[0], 0)
    self.assert_close(jax.jit(lambda x: nn.logsumexp(x / divisor))(x), 1e10 / divisor)
    self.assert_close(jax.jit(jax.grad(lambda x: nn.logsumexp(x / divisor)))(x), first / divisor)

  @parameterized.parameters(0, 7, 20)
  def test_infinities(self, more):
    x = np.float32([[INF, 1, -INF], [INF, INF, 0], [-INF] * 3, [3e38, -3e38, 3e38]])
    weights = np.array([[1, 0, 0], [0.5, 0.5, 0], [0, 0, 0], [0.5, 0, 0.5]])
    added = (0, 0), (0, more)
    x, weights = np.pad(x, added, constant_values=-INF), np.pad(weights, added)
    self.assert_close(nn.softmax(x), weights)
    with np.errstate(divide="ignore"):
      self.assert_close(nn.log_softmax(x), np.log(weights))
    self.assert_close(nn.logsumexp(x, -1), [INF, INF, -INF, 3e38])
    self.assert_close(jax.vmap(jax.grad(nn.logsumexp))(x), weights)
    self.assertTrue(np.isfinite(jax.jit(jax.hessian(scalar(nn.softmax)))(x)).all())

  @parameterized.parameters(2, 16)
  def test_along_a_sharded_axis(self, size):
    x, mesh = normal(4, size), jax.make_mesh((1 + (jax.device_count() > 1),), ("x",))
    with jax.set_mesh(mesh):
      sharded = jax.device_put(x, jax.P(None, "x"))
      by_rows = jax.shard_map(nn.log_softmax, in_specs=jax.P("x"), out_specs=jax.P("x"))
      found = nn.softmax(sharded), jax.jit(by_rows)(jax.device_put(x, jax.P("x")))
    self.assert_close(found, (ORACLES["softmax"](x, -1), ORACLES["log_softmax"](x, -1)))

  @parameterized.parameters(2, 4, 7, 40)
  def test_softmax_saves_no_more_than_jax(self, size):
    def saved(softmax):
      return sorted(x.size for x in jax.tree.leaves(jax.vjp(softmax, normal(size))[1]))

    for custom, sizes in ((True, [size]), (False, [1, 1, size])):
      with jax.softmax_custom_jvp(custom):  # Newer versions of JAX save a quotient too.
        self.assertIn(saved(nn.softmax), (sizes, saved(jax.nn.softmax)))


class WeightsTest(harness.TestCase):
  def test_signs(self):
    a, b = normal(6, 5), normal(6, 5, seed=1)
    expected = scipy.special.logsumexp(np.float64(a), 1, b, return_sign=True)
    self.assert_close(nn.logsumexp(a, 1, b, return_sign=True), expected)
    self.assert_close(nn.logsumexp(a, 1, b), np.where(expected[1] > 0, expected[0], NAN))

  def test_a_zero_weight_has_its_gradient(self):
    a, b = np.float32([1, 2, 5]), np.float32([0.5, 2, 0])
    shares = np.exp(a) / (b * np.exp(a)).sum()
    self.assert_close(
      jax.grad(lambda a, b: nn.logsumexp(a, b=b), (0, 1))(a, b), (b * shares, shares)
    )

  @parameterized.parameters(NAN, INF, -INF, 1e30)
  def test_a_zero_weight_hides_anything(self, garbage):
    both = jax.value_and_grad(lambda a, b, where=None: nn.logsumexp(a, b=b, where=where), (0, 1))
    value, (d_a, d_b) = both(jnp.array([1, garbage]), jnp.array([2.0, 0]))
    self.assert_close((value, d_a, d_b[0]), (1 + np.log(2), [1, 0], 0.5))
    self.assertFalse(np.isnan(d_b[1]))
    hidden = both(jnp.array([1, garbage]), jnp.array([2, garbage]), jnp.array([True, False]))
    self.assert_close(hidden, (1 + np.log(2), ([1, 0], [0.5, 0])))
    self.assert_close(both(jnp.array([1, garbage]), jnp.zeros(2)), (-INF, ([0, 0], [0, 0])))

  def test_huge_weights(self):
    self.assert_close(nn.logsumexp(jnp.zeros(4), b=3e38), np.log(12e38))

  def test_complex(self):
    z, b = normal(5) + 1j * normal(5, seed=1), normal(5, seed=2)
    np.testing.assert_allclose(nn.logsumexp(z), np.log(np.exp(z).sum()), 1e-5)
    np.testing.assert_allclose(nn.logsumexp(z, b=b), np.log((b * np.exp(z)).sum()), 1e-5)


class StandardizeTest(harness.TestCase):
  @parameterized.parameters(
    ([10000, 10001, 10002], "float32"),
    ([1e7, 1e7 + 1, 1e7 + 3], "float32"),
    ([-300, 0, 300], "float16"),
    ([-3e38, 3e38, 3.3e38], "float32"),
    ([1e20, 2e20, 4e20], "float32"),
    ([1e10] * 7, "float32"),
    ([2e38] * 7, "float32"),
  )
  def test_any_mean_and_size(self, values, dtype):
    x = np.array([values, np.arange(len(values)) - 1], dtype)
    expected = ORACLES["standardize"](np.float64(x), -1)
    for function in (nn.standardize, jax.vmap(nn.standardize)):
      self.assert_close(function(x), expected, 5e-7)
    self.assertTrue(np.isfinite(jax.grad(scalar(nn.standardize))(x)).all())

  def test_tangents_as_huge_as_the_values(self):
    x, d_x = normal(300), 3 + normal(300, seed=1)
    standardize = functools.partial(nn.standardize, epsilon=0)
    expected = jax.jvp(functools.partial(jax.nn.standardize, epsilon=0), (x,), (d_x,))
    self.assert_close(jax.jvp(standardize, (1e37 * x,), (1e37 * d_x,)), expected)

  @harness.product(
    given=((), ("mean",), ("variance",), ("mean", "variance")), algorithm=("stable", "fast")
  )
  def test_given_moments_and_their_gradients(self, given, algorithm):
    moments = {"mean": normal(3, 1) / 4, "variance": 1 + normal(3, 1) ** 2}
    arrays = {"x": normal(3, 5), "epsilon": 0.1, **{name: moments[name] for name in given}}
    options = {"algorithm": algorithm, "where": np.arange(5) != 2}
    ours, theirs = (
      jax.jit(jax.value_and_grad(scalar(lambda a, m=m: m.standardize(**a, **options))))(arrays)
      for m in (nn, jax.nn)
    )
    self.assert_close(ours, theirs)

  def test_the_path_for_accelerators_lowers(self):
    traced = jax.jit(jax.grad(scalar(nn.standardize))).trace(normal(2, 3))
    self.assertNotIn("while", traced.lower(lowering_platforms=("cuda",)).as_text())

  def test_bad_algorithm(self):
    with self.assertRaisesRegex(ValueError, "^algorithm: .*'stable', 'fast', got 'quick'"):
      nn.standardize(normal(3), algorithm="quick")


class OneHotTest(harness.TestCase):
  @parameterized.parameters("int8", "uint8", "int16", "uint32", "int32", "int64")
  def test_integers_do_not_wrap(self, dtype):
    limits = np.iinfo(dtype)
    x = np.array([0, 44, 127, limits.min, limits.max, limits.max // 2 + 2], dtype)
    expected = np.array(x.tolist(), object)[:, None] == np.arange(70_000)
    np.testing.assert_array_equal(nn.one_hot(x, 70_000), expected)
    if dtype != "int64":
      np.testing.assert_array_equal(nn.one_hot(jnp.asarray(x), 70_000), expected)

  def test_axes_and_types(self):
    x = np.array([[2, 0], [1, 5]])
    for options in ({}, {"axis": 0}, {"axis": -2, "dtype": bool}, {"dtype": jnp.bfloat16}):
      self.assert_same_bits(nn.one_hot(x, 3, **options), jax.nn.one_hot(x, 3, **options))
    named = jax.vmap(lambda: nn.one_hot(2, 3, axis="classes"), axis_name="classes", axis_size=3)
    self.assert_close(named(), [0, 0, 1])
    with self.assertWarnsRegex(DeprecationWarning, "integers"):
      self.assertEqual(nn.one_hot(jnp.bfloat16(256), 300).sum(), 1)

  def test_bad_arguments(self):
    with self.assertRaisesRegex(ValueError, "^num_classes: expected at least 0"):
      nn.one_hot(1, -2)
    with self.assertRaisesRegex(jax.errors.ConcretizationTypeError, "num_classes"):
      jax.jit(nn.one_hot)(1, 2)
    for axis in (2, "nowhere"):
      with self.assertRaisesRegex(ValueError, "^axis: expected"):
        nn.one_hot([1], 2, axis=axis)


if __name__ == "__main__":
  absltest.main()
