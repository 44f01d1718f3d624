"""The elementwise activations: accuracy, limits, types and agreement with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import activation_oracle as oracle
from tests.support import harness
from tests.support.activation_oracle import function_in

NAMES = tuple(oracle.DEFINITIONS)
INF = np.inf
SELU_SCALE, SELU_FLOOR = 1.0507009873554805, -1.7580993408473766
# The values at -inf and inf, and then the derivatives there.
LIMITS = {
  **dict.fromkeys(
    "gelu gelu_exact hard_silu mish relu silu softplus sparse_plus squareplus".split(),
    ((0, INF), (0, 1)),
  ),
  **dict.fromkeys(("celu", "elu"), ((-1, INF), (0, 1))),
  **dict.fromkeys(("hard_sigmoid", "sigmoid", "sparse_sigmoid"), ((0, 1), (0, 0))),
  **dict.fromkeys(("hard_tanh", "soft_sign", "tanh"), ((-1, 1), (0, 0))),
  "identity": ((-INF, INF), (1, 1)),
  "leaky_relu": ((-INF, INF), (0.01, 1)),
  "log1mexp": ((np.nan, 0), (-1, 0)),
  "log_sigmoid": ((-INF, 0), (1, 0)),
  "relu6": ((0, 6), (0, 0)),
  "selu": ((SELU_FLOOR, INF), (0, SELU_SCALE)),
}
WITH_PARAMETER = ("celu", "elu", "leaky_relu", "squareplus")


def derivatives(function, order):
  """A compiled function that gives the derivatives from 0 to `order` at each element."""
  functions = [function]
  for _ in range(order):
    functions.append(jax.grad(functions[-1]))
  return jax.jit(jax.vmap(lambda x: tuple(each(x) for each in functions)))


class AccuracyTest(harness.TestCase):
  @parameterized.parameters(*NAMES)
  def test_float32_is_within_eight_units_of_mpmath(self, name):
    for order in (0, 1):
      worst = max(oracle.errors(nn, name, order, oracle.sample_points(100)))
      self.assertLessEqual(worst.scaled, 8, f"order {order}, {worst}")

  @parameterized.parameters(*NAMES)
  def test_float64_matches_mpmath(self, name):
    """Well enough to be the oracle of the next test."""
    points = np.float64([1e-30, 1e-5, 0.3, 0.9, 2.2, 4, 9, 13.1, 20, 40, 90])
    points = points if name == "log1mexp" else np.concatenate([-points, points])
    exact = np.float64([oracle.derivatives(name, x) for x in points.tolist()]).T
    with jax.enable_x64():
      actual = derivatives(function_in(nn, name), 2)(points)
    np.testing.assert_allclose(actual[:2], exact[:2], rtol=2e-13, atol=1e-70)
    clear = np.abs(points) > 0.1  # A second derivative that is odd cancels near 0.
    np.testing.assert_allclose(
      np.asarray(actual[2])[clear], exact[2, clear], rtol=1e-12, atol=1e-30
    )

  @parameterized.parameters(*NAMES)
  def test_float32_is_within_eight_units_over_millions_of_floats(self, name):
    limits = np.finfo(np.float32)
    x = np.arange(1 << 23, 255 << 23, 2003, dtype=np.int32).view(np.float32)
    x = x if name == "log1mexp" else np.concatenate([-x, x])
    actual = np.float64(derivatives(function_in(nn, name), 1)(x))
    with jax.enable_x64():
      exact = np.asarray(derivatives(function_in(nn, name), 2)(np.float64(x)))
    for got, wanted, slope in zip(actual, exact, exact[1:], strict=False):
      normal = (np.abs(wanted) >= limits.tiny) & (np.abs(wanted) <= limits.max)
      self.assertLessEqual(
        np.abs(got[np.abs(wanted) < limits.tiny]).max(initial=0), 2 * limits.tiny
      )
      got, wanted, growth = got[normal], wanted[normal], (x * slope)[normal]
      unit = np.ldexp(1.0, np.frexp(wanted)[1] - 24) * np.maximum(1, np.abs(growth / wanted))
      # A result that lies within its bound of the end of the normal range may be flushed too.
      flushed = (got == 0) & (np.abs(wanted) - 8 * unit < limits.tiny)
      self.assertLessEqual((np.abs(got - wanted) / unit)[~flushed].max(), 8)

  @harness.product(name=NAMES, dtype=("float16", "float32", "float64"))
  def test_limits(self, name, dtype):
    with jax.enable_x64(dtype == "float64"):
      values, slopes = derivatives(function_in(nn, name), 1)(jnp.array([-INF, INF, np.nan], dtype))
    self.assert_close((values[:2], slopes[:2]), tuple(map(np.array, LIMITS[name])), 1e-7)
    self.assertTrue(np.isnan(values[2]))

  def test_limits_of_parameters_and_gates(self):
    self.assert_close(nn.leaky_relu(jnp.array([-INF, np.nan]), 0.0), [0, np.nan])
    self.assert_close(jax.grad(lambda a: nn.leaky_relu(jnp.array([-2, INF]), a).sum())(0.0), -2)
    for function in (nn.elu, nn.celu):
      self.assert_close(jax.grad(lambda a, f=function: f(jnp.array([-INF, INF]), a).sum())(2.0), -1)
    self.assert_close(nn.glu(jnp.array([2, 2, -INF, INF])), [0, 2])
    np.testing.assert_allclose(nn.glu(jnp.array([1e30, -100])), 1e30 * np.exp(-100.0), 2e-5)
    np.testing.assert_allclose(nn.squareplus(jnp.array([-1e30, 1e30]), 8.0), [2e-30, 1e30], 1e-6)


class AgreementTest(harness.TestCase):
  @parameterized.parameters(*NAMES)
  def test_derivatives_of_each_order_and_at_kinks(self, name):
    x = np.float64([*oracle.KINKS, -4.5, -2, -0.4, 0.2, 0.8, 2.5, 7])
    x = x[x > 0] if name == "log1mexp" else x
    with jax.enable_x64():
      ours, theirs = (derivatives(function_in(module, name), 3)(x) for module in (nn, jax.nn))
    if name == "soft_sign":  # At 0 we take the limits from the right. Newer versions of JAX give 0.
      theirs = *theirs[:2], np.where(x == 0, -2, theirs[2]), np.where(x == 0, 6, theirs[3])
    self.assert_close(ours, theirs, 1e-12)
    self.assert_close(derivatives(function_in(nn, name), 3)(np.float32(x)), theirs)

  @parameterized.parameters(*WITH_PARAMETER)
  def test_parameters_broadcast_and_have_derivatives(self, name):
    x, parameter = jnp.array([-3, -0.5, 0.7, 2]), jnp.array([[0.5], [2.0]])

    def results(module):
      def total(*arguments):
        return jnp.sin(getattr(module, name)(*arguments)).sum()

      return jax.value_and_grad(total, (0, 1))(x, parameter), jax.hessian(total, (0, 1))(
        x, parameter
      )

    self.assert_close(*(jax.jit(results, static_argnums=0)(module) for module in (nn, jax.nn)))

  @parameterized.parameters("sigmoid", "tanh")
  def test_a_derivative_leaves_the_value_as_it_is(self, name):
    function, x = function_in(nn, name), np.linspace(-9, 9, 1001, dtype=np.float32)
    np.testing.assert_array_equal(jax.jvp(function, (x,), (x,))[0], function(x))

  def test_glu(self):
    x = jnp.linspace(-4, 4, 24).reshape(4, 6)
    for axis in (0, -1):
      ours, theirs = (
        jax.jit(jax.hessian(lambda x, m=m, axis=axis: (m.glu(x, axis) ** 2).sum()))(x)
        for m in (nn, jax.nn)
      )
      self.assert_close(ours, theirs)

  @parameterized.parameters(*"gelu log_sigmoid mish sigmoid silu softplus tanh".split())
  def test_complex_input(self, name):
    z = jnp.array([0.5 + 1j, -1.5 - 0.2j])
    np.testing.assert_allclose(getattr(nn, name)(z), getattr(jax.nn, name)(z), 1e-5)


class TypesTest(harness.TestCase):
  @parameterized.parameters(*NAMES)
  def test_16_bit_results_are_float32_results_rounded_once(self, name):
    both = derivatives(function_in(nn, name), 1)
    for dtype in (jnp.bfloat16, jnp.float16):
      x = np.arange(2**16, dtype=np.uint16).view(dtype)
      for narrow, wide in zip(both(x), both(x.astype(np.float32)), strict=True):
        self.assertEqual(narrow.dtype, dtype)
        normal = ~(np.abs(x.astype(np.float32)) < np.finfo(np.float32).tiny)
        expected = np.float32(wide.astype(dtype))
        np.testing.assert_array_equal(np.float32(narrow)[normal], expected[normal])

  @parameterized.parameters(*NAMES)
  def test_integers_do_not_wrap(self, name):
    function = function_in(nn, name)
    for x in (
      np.uint8([0, 3, 255]),
      np.int8([-128, 127]),
      np.uint32([2**32 - 1]),
      np.bool_([0, 1]),
    ):
      self.assert_close(function(x), function(np.float32(x)), 1e-7)

  def test_host_integers_beyond_32_bits(self):
    self.assert_close(nn.softplus(np.int64([2**40])), [2.0**40])
    self.assert_close(nn.sigmoid(2**40), 1)

  @harness.product(name=NAMES, x64=(False, True))
  def test_types_and_weakness_are_kept(self, name, x64):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
      for x in (1.5, jnp.float32(1.5), jnp.bfloat16(1.5), jnp.ones((0, 2), jnp.float16)):
        result, given = jax.eval_shape(function_in(nn, name), x), jax.typeof(x)
        self.assertEqual((result.dtype, result.weak_type), (given.dtype, given.weak_type))

  def test_parameters_promote_as_in_jax(self):
    x = jnp.ones(2, jnp.bfloat16)
    self.assertEqual(nn.elu(x, 0.5).dtype, jnp.bfloat16)
    self.assertEqual(nn.elu(x, jnp.float32(0.5)).dtype, jnp.float32)
    self.assertEqual(nn.relu(jnp.int8(3)).dtype, jnp.int8)

  def test_tracing_allocates_nothing(self):
    huge = jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32)
    for name in (*NAMES, "glu", "softmax", "log_softmax", "logsumexp", "logmeanexp", "standardize"):
      total = jax.grad(lambda x, name=name: function_in(nn, name)(x).sum())
      self.assertEqual(jax.make_jaxpr(total)(huge).out_avals[0].shape, huge.shape)

  def test_bad_arguments(self):
    with self.assertRaisesRegex(ValueError, r"^axis: expected an even size.*\(2, 3\)"):
      nn.glu(jnp.ones((2, 3)))
    with self.assertRaisesRegex(ValueError, "^axis: .*rank 2, got 2"):
      nn.glu(jnp.ones((2, 4)), 2)
    with self.assertRaisesRegex(TypeError, "^alpha: expected an array, got str"):
      nn.elu(1.0, "one")
    with self.assertRaisesRegex(TypeError, "^approximate: "):
      nn.gelu(1.0, "none")


if __name__ == "__main__":
  absltest.main()
