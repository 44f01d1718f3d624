"""Linear attention, the diagonal and selective scans, and the causal convolution."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jax_ext
from jax_ext import nn, rnn
from jax_ext._src.fused import target
from jax_ext._src.linear_recurrence.backends import chunked
from tests import DEVICE
from tests.support import harness, linear_recurrence_cases
from tests.support.linear_recurrence_cases import FUNCTIONS, attention, diagonal, selective

# "parallel" is "chunked" as an accelerator runs it.
IMPLEMENTATIONS = (*harness.BEST, "chunked", "parallel", "xla")
SMALL = {
  "attention": functools.partial(attention, 2, 70, 4, 2, 5, 6),
  "selective": functools.partial(selective, 2, 70, 6, 3),
  "diagonal": functools.partial(diagonal, (2, 70, 6)),
}


def drawn(kind, count, types=("float32", "float32", "bfloat16", "float64", "float16")):
  cases = zip(range(count * (6 if harness.THOROUGH else 1)), itertools.cycle(types))
  return [{"seed": seed, "kind": kind, "dtype": dtype} for seed, dtype in cases]


class LinearTestCase(harness.TestCase):
  def compile(self, case, implementation):
    if implementation == "parallel":
      self.enter_context(mock.patch.object(chunked, "_loops_are_faster", lambda _: False))
      self.addCleanup(jax.clear_caches)
      jax.clear_caches()
    return case.compile("chunked" if implementation == "parallel" else implementation)

  def hold(self, case, implementation, expected=None):
    is_wide = case.like_y.dtype in (np.float64, np.complex128)
    with jax.enable_x64(is_wide):
      run, expected = self.compile(case, implementation), expected or case.expected()
      for variant in harness.variants(implementation):
        self.assert_close(found := run(), expected, 1e-13 if is_wide else 1e-5, variant)
        if implementation == "cpu":
          with harness.thread_count(7):
            self.assert_same_bits(run(), found)


class DrawnTest(LinearTestCase):
  @parameterized.parameters(
    case | {"implementation": implementation}
    for cases in (
      drawn("attention", 16),
      drawn("selective", 8),
      drawn("diagonal", 12, ("float32", "complex64", "bfloat16", "complex128", "float64")),
    )
    for implementation in IMPLEMENTATIONS
    for case in (cases if implementation == "cpu" else harness.sample(cases, 6))
  )
  def test_values_and_gradients(self, seed, kind, dtype, implementation):
    self.hold(linear_recurrence_cases.drawn(seed, kind, dtype), implementation)

  @parameterized.parameters(*harness.BEST, "chunked")
  def test_empty_axes(self, implementation):
    cases = [
      attention(*sizes) for sizes in ((0, 9, 2, 1, 3, 4), (2, 0, 2, 1, 3, 4), (2, 9, 2, 1, 3, 0))
    ]
    cases += [selective(2, 0, 3, 4), selective(2, 9, 3, 0), selective(2, 9, 0, 4)]
    for case in [*cases, diagonal((2, 0, 7), (7,)), diagonal((2, 9, 0))]:
      self.assert_close(case.compile(implementation)(), case.expected())


class TrapsTest(LinearTestCase):
  @parameterized.product(decay=("head", "channel"), implementation=(*harness.BEST, "chunked"))
  def test_strong_decays_neither_overflow_nor_cancel(self, decay, implementation):
    case = attention(1, 64, 2, 2, 16, 17, decay)
    log_decay = case.arrays["log_decay"]
    log_decay[:, :, 0] -= 5  # Over a chunk, the inverse of this overflows.
    log_decay[:, 3, 1], log_decay[:, 40, 1] = -1e4, -np.inf
    self.hold(case, implementation)

  @parameterized.parameters(*harness.BEST, "chunked")
  def test_identical_keys(self, implementation):
    case = attention(1, 64, 1, 1, 8, 32, None)
    case.arrays["key"][:], case.arrays["beta"][:] = case.arrays["key"][:, :1], 0.9
    self.hold(case, implementation)

  @parameterized.parameters(*harness.BEST, "chunked")
  def test_16_bits_keep_the_state_and_the_decay_in_float32(self, implementation):
    ones, decay = jnp.ones((1, 2000, 1, 1), jnp.bfloat16), jnp.full((1, 2000, 1), -1.001e-3)
    with harness.strict_mode():
      y, state = nn.linear_attention(
        ones, ones, ones, decay.astype("float32"), implementation=implementation
      )
    self.assertEqual((y.dtype, state.dtype), (jnp.bfloat16, np.float32))
    self.assert_close(state.ravel(), [np.exp(-1.001e-3 * np.arange(2000)).sum()], 1e-4)

  @harness.product(decay=("head", "channel"), implementation=(*harness.BEST, "chunked", "xla"))
  def test_a_decay_of_minus_infinity_forgets_anything(self, decay, implementation):
    case = attention(1, 20, 2, 1, 16, 17, decay)
    case.arrays["log_decay"][:, 0] = -np.inf
    expected = case.expected()
    case.arrays["state"][0, 0], case.arrays["state"][0, 1] = np.nan, np.inf
    self.hold(case, implementation, expected)

  def test_a_rate_of_minus_infinity_in_the_selective_scan(self):
    case = selective(1, 9, 3, 2)
    case.arrays["a"][0] = -1e30
    expected = case.expected()
    case.arrays["a"][0] = -np.inf
    for implementation in (*harness.BEST, "xla"):
      self.hold(case, implementation, expected)

  @harness.product(kind=list(SMALL), implementation=IMPLEMENTATIONS)
  def test_nan_stays_in_its_padding_or_episode(self, kind, implementation):
    resets = np.tile(np.isin(np.arange(70), (20, 30)), (2, 1))
    case = SMALL[kind](lengths=np.int32([66, 0]), resets=resets)
    run, expected, cotangents = (
      self.compile(case, implementation),
      case.expected(),
      case.cotangents(),
    )
    timed = [name for name, x in case.arrays.items() if x.shape[:2] == (2, 70)]
    for array in (cotangents[0], *map(case.arrays.get, timed)):
      array[0, 66:] = array[1] = np.nan
    self.assert_close(run(case, cotangents), expected)

    def outside(results):
      series = [results["training"][0], *map(results["gradients"].get, timed)]
      return (
        [x[0, np.r_[:20, 30:70]] for x in series],
        results["training"][1],
        results["gradients"]["state"],
      )

    for array in (cotangents[0], *map(case.arrays.get, timed)):
      array[0, 25] = np.nan
    self.assert_close(outside(found := run(case, cotangents)), outside(expected))
    self.assert_close(found["inference"][0][0, :25], expected["inference"][0][0, :25])
    self.assertTrue(np.isnan(found["inference"][0][0, 25:30]).all())


class UseTest(LinearTestCase):
  @parameterized.parameters(*SMALL)
  def test_decoding_equals_one_run(self, kind):
    case = SMALL[kind]()
    series = {
      n: x.swapaxes(0, 1)[:, :, None] for n, x in case.arrays.items() if x.shape[:2] == (2, 70)
    }

    def step(state, now):
      return FUNCTIONS[kind](**(case.arrays | now | {"state": state}))[::-1]

    state, y = jax.lax.scan(step, case.arrays["state"], series)
    self.assert_close((y[:, :, 0].swapaxes(0, 1), state), case.expected()["inference"])

  def test_a_traced_scale(self):
    case = attention(2, 9, 2, 1, 3, 4, scale=0.3, lengths=np.int32([9, 5]))
    y = case.expected()["inference"][0]
    case.arrays["query"][1, 5:] = np.nan

    def total(scale):
      return nn.linear_attention(**case.arrays, scale=scale, lengths=[9, 5])[0].sum()

    self.assert_close(jax.jit(jax.value_and_grad(total))(0.3), (y.sum(), y.sum() / 0.3))

  @parameterized.parameters(harness.sample(SMALL, 3))
  def test_second_derivatives_and_mapped_chunks(self, kind):
    case = SMALL[kind](lengths=np.int32([66, 3]))

    def transformed(implementation):
      def loss(arrays):
        return (
          FUNCTIONS[kind](**arrays, **case.options, implementation=implementation)[0] ** 2
        ).mean()

      def each(state):
        return jax.grad(loss)(case.arrays | {"state": state})

      states = np.stack([case.arrays["state"], -case.arrays["state"]])
      return jax.jvp(jax.grad(loss), (case.arrays,), (case.arrays,)), jax.vmap(each)(states)

    expected = jax.jit(transformed, static_argnums=0)("xla")
    for implementation in (None, "chunked"):
      self.assert_close(jax.jit(transformed, static_argnums=0)(implementation), expected)

  def test_errors(self):
    cases = {kind: make().arrays for kind, make in SMALL.items()}
    cases["convolution"] = {
      name: np.ones(shape, np.float32)
      for name, shape in {
        "x": (2, 70, 6),
        "weights": (4, 6),
        "bias": (6,),
        "state": (2, 3, 6),
      }.items()
    }
    for kind, arrays in cases.items():
      function = FUNCTIONS.get(kind, rnn.causal_conv)
      wrong = [
        {name: np.ones((1, 1, 1, 7, 1), np.float32)}
        for name in arrays
        if (kind, name) != ("diagonal", "b")
      ]
      wrong += [{name: x.astype(np.int32)} for name, x in arrays.items()]
      wrong += [{"lengths": [71, 0]}, {"lengths": [1]}, {"resets": np.ones((2, 70))}]
      wrong += [{"implementation": "cudnn"}] * (kind in FUNCTIONS)
      wrong += (
        [{"scale": np.inf}, {"value": arrays["value"][:, :, :3]}] if kind == "attention" else []
      )
      for change in wrong:
        with (
          self.subTest(f"{kind} {list(change)}"),
          self.assertRaisesRegex(ValueError, f"^{min(change)}: expected .*, got "),
        ):
          function(**(arrays | change))


class ElsewhereTest(LinearTestCase):
  """These need the CPU's eight devices, or no device at all."""

  def setUp(self):
    super().setUp()
    if DEVICE != "cpu":
      self.skipTest("It runs in the CPU's suite.")

  @parameterized.product(kind=list(SMALL), platform=("cuda", "tpu"))
  def test_accelerators_get_chunks(self, kind, platform):
    with target.assume(platform):
      step = jax.grad(lambda arrays: FUNCTIONS[kind](**arrays)[0].sum())
      self.assertEqual(harness.backends(step, SMALL[kind]().arrays, platform=platform), {"chunked"})

  @parameterized.product(kind=("attention", "selective"), implementation=("cpu", "chunked"))
  def test_no_state_is_kept_for_every_step(self, kind, implementation):
    case = (
      attention(1, 2048, 1, 1, 128, 128) if kind == "attention" else selective(1, 2048, 128, 128)
    )
    step = jax.grad(lambda x: (FUNCTIONS[kind](**x, implementation=implementation)[0] ** 2).sum())
    used = jax.jit(step).lower(case.arrays).compile().memory_analysis().temp_size_in_bytes
    self.assertLess(used, 2048 * case.arrays["state"].nbytes / 3)

  @harness.product(
    kind=list(SMALL), axes=(AxisType.Auto, AxisType.Explicit), implementation=("cpu", "chunked")
  )
  def test_batch_and_heads_shard_without_a_gather(self, kind, axes, implementation):
    case = SMALL[kind]()
    mesh = jax.make_mesh((2, 2), ("b", "h"), (axes,) * 2, devices=jax.devices()[:4])
    specs = {"state": P("b", "h")} | (
      {"a": P("h"), "b": P("b"), "c": P("b")} if kind == "selective" else {}
    )
    shardings = {
      name: jax.NamedSharding(mesh, specs.get(name, P("b", None, "h"))) for name in case.arrays
    }
    step = jax.jit(
      jax.value_and_grad(
        lambda x: (FUNCTIONS[kind](**x, implementation=implementation)[0] ** 2).mean()
      )
    )
    compiled = step.lower(placed := jax.device_put(case.arrays, shardings)).compile()
    self.assertNotIn("all-gather", compiled.as_text())
    self.assert_close(compiled(placed), step(case.arrays))

  @parameterized.parameters(*SMALL)
  def test_export_with_any_batch_and_length(self, kind):
    arrays, (batch, steps) = SMALL[kind]().arrays, jax.export.symbolic_shape("b, t")
    shapes = {
      name: jax.ShapeDtypeStruct(
        [{(0, 2): batch, (1, 70): steps}.get(each, each[1]) for each in enumerate(x.shape)], x.dtype
      )
      for name, x in arrays.items()
    }
    step = jax.jit(jax.value_and_grad(lambda x: (FUNCTIONS[kind](**x)[0] ** 2).mean()))
    program = jax.export.export(step, disabled_checks=jax_ext.export_checks())(shapes)
    self.assertIn("_backward_v1", program.mlir_module())
    self.assert_close(program.call(arrays), step(arrays))

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_a_sharded_convolution(self, axes):
    mesh = jax.make_mesh((2, 2), ("b", "h"), (axes,) * 2, devices=jax.devices()[:4])
    x, weights = (
      np.random.default_rng(0).standard_normal(s, np.float32) for s in ((2, 9, 6), (3, 6))
    )
    step = jax.jit(
      jax.grad(lambda x: sum((y**2).sum() for y in rnn.causal_conv(*x, lengths=[9, 4])))
    )
    placed = jax.device_put(
      (x, weights), tuple(jax.NamedSharding(mesh, s) for s in (P("b", None, "h"), P(None, "h")))
    )
    self.assert_close(step(placed), step((x, weights)))


class ConvolutionTest(harness.TestCase):
  @parameterized.parameters(
    harness.sample(itertools.product((1, 2, 4), (0, 1, 9), (False, True), (None, "xla")), 4)
    + [(4, 19, True, None), (4, 9, True, "xla"), (2, 0, True, "xla")]
  )
  def test_values_and_gradients(self, taps, steps, ragged, implementation):
    self.enter_context(jax_ext.default_implementation(implementation))
    random = np.random.default_rng(taps)
    shapes = (3, steps, 5), (taps, 5), (5,), (3, taps - 1, 5), (3, steps, 5), (3, taps - 1, 5)
    x, weights, bias, state, d_y, d_final = (random.standard_normal(s, np.float32) for s in shapes)
    lengths = np.minimum([steps, 2, 0], steps) if ragged else np.full(3, steps)
    resets = random.random((3, steps)) < 0.25 * ragged

    def oracle(x, weights, bias, state):
      y, final = np.zeros(x.shape), np.float64(state)
      for i, length in enumerate(lengths):
        for t in range(length):
          window = np.concatenate([final[i] * ~resets[i, t], x[i, t : t + 1]])
          y[i, t], final[i] = (window * weights).sum(0) + bias, window[1:]
      return y, final

    timing = {"lengths": lengths, "resets": resets} if ragged else {}
    arrays, padded = [x, weights, bias, state], x.copy()
    padded[np.arange(steps) >= lengths[:, None]] = np.nan
    found, pullback = jax.vjp(
      lambda x, w, b, s: rnn.causal_conv(x, w, b, state=s, **timing), padded, *arrays[1:]
    )
    self.assert_close(found, base := oracle(*arrays))
    # It is linear in each argument, so a unit's difference is the exact derivative.
    for position, gradient in enumerate(pullback((d_y, d_final))):
      expected = np.zeros(gradient.shape)
      for index in np.ndindex(gradient.shape):
        moved = [np.float64(array) for array in arrays]
        moved[position][index] += 1
        y, final = oracle(*moved)
        expected[index] = ((y - base[0]) * d_y).sum() + ((final - base[1]) * d_final).sum()
      self.assert_close(gradient, expected)

  @parameterized.parameters(None, "xla")
  def test_nan_does_not_cross_a_reset(self, implementation):
    self.enter_context(jax_ext.default_implementation(implementation))
    x = np.float32([[[np.nan], [1], [2]]])
    y, state = rnn.causal_conv(x, np.ones((4, 1), np.float32), resets=[[False, True, False]])
    self.assert_close((y[0, :, 0], state[0, :, 0]), (np.array([np.nan, 1, 3]), np.array([0, 1, 2])))


if __name__ == "__main__":
  absltest.main()
