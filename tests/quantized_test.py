"""Version 2 of prepared weights and rounded activations, against float64 NumPy."""

import functools
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jax_ext
from jax_ext import nn, rnn
from jaxlib_ext import _cpu
from tests import DEVICE
from tests.support import harness

IMPLEMENTATIONS = (*harness.BEST, "xla")
INT8 = {"dtype": "int8", "activations": "int8"}
INT4 = {"dtype": "int4", "activations": "int8"}
FORMATS = INT8, INT4, {"dtype": "int4", "group_size": 48}, {"dtype": "int8", "group_size": 16}


def normal(*shape, seed=0):
  return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def eight_bits(x, how):
  fraction, exponent = np.frexp(x)
  return np.ldexp(how(fraction * 256), exponent - 8)


def as_multiplied(x, weights):
  """The activations, rounded as the reference manual says."""
  if not weights.activations:
    return np.float64(x)
  run, pieces = math.gcd(weights.group_size or 128, 128), []
  for piece in np.split(np.float32(x), range(run, x.shape[-1], run), -1):
    pairs = np.add.reduceat(piece / 2, range(0, piece.shape[-1], 2), -1) if piece.size else piece
    sizes = np.abs(np.concatenate([np.float64(piece), 2 * np.float64(pairs)], -1))
    peaks = sizes.max(-1, keepdims=True, initial=2.0**-110)
    factors = eight_bits(126 / eight_bits(peaks, np.floor), np.round)
    pieces.append(np.round(piece * np.float32(factors)) / factors)
  return np.concatenate(pieces, -1)


def instruction_sets(implementation):
  """All of them, since each has integer products of its own."""
  if implementation != "cpu":
    yield implementation
    return
  for name in _cpu.supported_instruction_sets():
    with harness.instruction_set(name):
      yield name


class LinearTest(harness.TestCase):
  @parameterized.parameters(*FORMATS)
  def test_values_and_gradients(self, **options):
    x, matrix, bias, d_y = normal(2, 9, 150), normal(150, 35), normal(35), normal(2, 9, 35)
    weights = nn.prepare_weights(matrix, **options)
    kept = np.float64(weights.unpack())
    for implementation in IMPLEMENTATIONS:
      layer = functools.partial(nn.linear, weights=weights, implementation=implementation)
      for variant in instruction_sets(implementation):
        self.assert_close(
          layer(x, bias=bias), as_multiplied(x, weights) @ kept + bias, 2e-6, variant
        )
      self.assert_close(jax.jit(lambda x, f=layer: jax.vjp(f, x)[1](d_y)[0])(x), d_y @ kept.T)

  @parameterized.product(sizes=[(0, 4, 4), (2, 0, 4), (2, 4, 0)], implementation=IMPLEMENTATIONS)
  def test_empty_arrays(self, sizes, implementation):
    rows, inputs, outputs = sizes

    @jax.jit
    def run(x, matrix):
      return nn.linear(x, nn.prepare_weights(matrix, **INT4), implementation=implementation)

    self.assert_same_bits(run(normal(rows, inputs), normal(inputs, outputs)), jnp.zeros(sizes[::2]))

  @parameterized.parameters(*IMPLEMENTATIONS)
  def test_extreme_rows(self, implementation):
    """The first two would saturate sums of 16 bits. The last three are tiny, huge and hidden."""
    integers = np.stack([np.full(256, -128), np.full(256, 127), np.arange(256) - 128], 1)
    weights = nn.prepare_quantized(integers, 2.0**-20, activations=jnp.int8)
    x = np.float32([np.ones(256), -np.ones(256), np.zeros(256), *normal(3, 256)])
    x[3] *= 1e-25
    x[4] *= 5e37
    x[5, 0] = 1e6
    expected = as_multiplied(x, weights) @ integers * 2.0**-20
    sizes = np.abs(expected).max(1, keepdims=True, initial=1e-30)
    for variant in instruction_sets(implementation):
      found = nn.linear(x, weights, implementation=implementation)
      self.assert_close(np.float64(found) / sizes, expected / sizes, 2e-6, variant)

  @parameterized.parameters(32, 64, 128)
  def test_the_largest_products_of_4_bits_add_up(self, group_size):
    """Short runs are summed in 16 bits, which the longest would overflow."""
    integers, scales = np.full((256, 1), 15), np.ones((256 // group_size, 1), np.float32)
    options = {"bits": 4, "group_size": group_size, "activations": jnp.int8}
    weights = nn.prepare_quantized(integers, scales, 0, **options)
    x = np.float32(np.linspace(-2, 2, 200)[:, None] * np.ones(256))
    for variant in instruction_sets("cpu"):
      found = nn.linear(x, weights, implementation="cpu")
      self.assert_close(found, as_multiplied(x, weights) @ integers, 2e-6, variant)

  def test_no_pair_of_products_saturates(self):
    """Each row is one pair, at sizes around the rounding's steps and the ends of the range."""
    random = np.random.default_rng(0)
    sizes = random.choice([2.0**-119, 2.0**-111, 1, 1.7e38], (4000, 1)) * random.choice(
      [-1, 1], (4000, 1)
    )
    x = np.float32(sizes * random.uniform(0, 2, (4000, 2)))
    weights = nn.prepare_quantized(np.full((2, 1), 127), 2.0**-8, activations=jnp.int8)
    expected = as_multiplied(x, weights).sum(1, keepdims=True) * 127 * 2.0**-8
    units = np.maximum(np.abs(sizes), 2.0**-110)
    for variant in instruction_sets("cpu"):
      found = np.float64(nn.linear(x, weights, implementation="cpu"))
      self.assert_close(found / units, expected / units, 2e-6, variant)

  def test_an_outlier_spoils_only_its_run(self):
    x = normal(1, 256)
    x[0, 0] = 1e4
    found = nn.linear(x, nn.prepare_weights(np.eye(256, dtype=np.float32), **INT8))
    run = x[0, 128:]
    peak = np.abs([*run, *run[::2] + run[1::2]]).max()
    self.assertLess(np.abs(found[0, 128:] - run).max(), peak / 250)

  @parameterized.parameters(*IMPLEMENTATIONS)
  def test_what_is_not_finite_stays_in_its_row_and_column(self, implementation):
    x, matrix = normal(4, 200), normal(200, 20)
    x[1, 199], x[2, 0], matrix[40, 17] = np.nan, np.inf, np.inf
    weights = jax.jit(functools.partial(nn.prepare_weights, **INT4))(matrix)
    expected = np.zeros((4, 20), bool)
    expected[1:3], expected[:, 17] = True, True
    for variant in instruction_sets(implementation):
      found = nn.linear(x, weights, implementation=implementation)
      np.testing.assert_array_equal(np.isnan(found), expected, variant)

  def test_a_row_has_the_same_bits_in_any_batch(self):
    if DEVICE != "cpu":
      self.skipTest("Only the CPU kernel promises that.")
    x, weights = normal(40, 150), nn.prepare_weights(normal(150, 35), **INT4)
    self.assert_same_bits(nn.linear(x[7:8], weights), nn.linear(x, weights)[7:8])

  def test_bfloat16_throughout(self):
    x, matrix, d_y = (each.astype(jnp.bfloat16) for each in map(normal, (20, 70, 20), (70, 35, 35)))
    weights, bias = nn.prepare_weights(matrix), d_y[0]
    for _ in harness.variants(harness.BEST[0]):
      y, pullback = jax.vjp(lambda x, bias: nn.linear(x, weights, bias), x, bias)
      self.assertEqual(y.dtype, jnp.bfloat16)
      self.assert_close(y, np.float64(x) @ np.float64(matrix) + np.float64(bias))
      expected = np.float64(d_y) @ np.float64(matrix).T, np.float64(d_y).sum(0)
      self.assert_close(pullback(d_y), expected)

  def test_stacked_layers(self):
    x, matrices = normal(2, 40), normal(3, 40, 20)
    weights = nn.prepare_weights(matrices, **INT4)
    self.assertEqual(weights.shape, (3, 40, 20))
    expected = as_multiplied(x, weights) @ np.float64(weights.unpack())
    self.assert_close(jax.vmap(nn.linear, (None, 0))(x, weights), expected)
    self.assert_close(jax.lax.map(lambda each: nn.linear(x, each), weights), expected)


class StorageTest(harness.TestCase):
  def test_four_bits_beat_rounding_to_the_peak(self):
    matrix = normal(150, 35)
    groups = np.pad(matrix, [(0, 10), (0, 0)]).reshape(5, 32, 35)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / -8
    simple = np.round(groups / scales).clip(-8, 7) * scales - groups
    error = nn.prepare_weights(matrix, jnp.int4).unpack() - matrix
    self.assertLess(np.square(error).sum(), 0.85 * np.square(simple).sum())

  def test_four_bits_at_any_size(self):
    sizes = np.float32([0, 1e-30, 1e-10, 1, 1e20, 3e38])
    matrix = np.tanh(normal(40, 6)) * sizes
    error = np.abs(nn.prepare_weights(matrix, jnp.int4).unpack() - np.float64(matrix))
    self.assertTrue((error <= sizes / 7).all())

  @parameterized.parameters(
    ("int8", -128, 127, False, {}),
    ("uint8", 0, 255, True, {"group_size": 32}),
    ("int8", -128, 127, True, {"activations": "int8"}),
    (jnp.int4, -8, 7, False, {"group_size": 16}),
    ("int64", 0, 15, True, {"bits": 4, "group_size": 32, "activations": "int8"}),
  )
  def test_quantized_weights_are_not_rounded_again(self, dtype, low, high, has_zeros, options):
    random, size = np.random.default_rng(0), options.get("group_size", 70)
    integers = random.integers(low, high + 1, (70, 20))
    zeros = random.integers(low, high + 1, (-(-70 // size), 20)) * has_zeros
    scales = normal(*zeros.shape).astype(np.float16 if size == 32 else np.float32)
    weights = nn.prepare_quantized(
      integers.astype(dtype), scales, zeros.astype(dtype) if has_zeros else None, **options
    )
    own_zeros, own_scales = (np.repeat(each, size, 0)[:70] for each in (zeros, scales))
    expected = np.float32(integers - own_zeros) * np.float32(own_scales)
    np.testing.assert_array_equal(weights.unpack(), expected)
    x = normal(3, 70)
    self.assert_close(nn.linear(x, weights), as_multiplied(x, weights) @ expected, 2e-6)

  @parameterized.parameters({"dtype": "bfloat16"}, {"dtype": "int8"}, INT8, INT4)
  def test_columns(self, **options):
    weights = nn.prepare_weights(normal(150, 35), **options)
    expected = np.asarray(weights.unpack()).T[[[0, 34, 17], [-1, 0, 0]]]
    expected[1, 1:] = np.nan
    np.testing.assert_array_equal(weights.columns([[0, 34, 17], [-1, 35, -36]]), expected)

  def test_errors(self):
    matrix, integers = normal(40, 4), np.arange(160).reshape(40, 4)
    prepare, quantized = nn.prepare_weights, nn.prepare_quantized
    stacked = jax.eval_shape(lambda: prepare(jnp.ones((2, 40, 4)), **INT4))
    stacked = jax.tree.map(jnp.zeros_like, stacked)
    for message, call in {
      "dtype: expected int8 or int4, as activations": lambda: prepare(matrix, activations="int8"),
      "dtype: expected int8 or int4, as group_size": lambda: prepare(matrix, group_size=32),
      "activations: expected None or int8, got int4": lambda: prepare(matrix, activations="int4"),
      "group_size: expected a multiple of 16 .* 24": lambda: prepare(matrix, "int4", group_size=24),
      "matrix: expected finite .* for int4": lambda: prepare(matrix * np.inf, "int4"),
      "integers: expected values from -128 to 127, got 0 to 159": lambda: quantized(integers, 1.0),
      "integers: expected integers, got float32": lambda: quantized(matrix, 1.0),
      "zero_points: expected them for uint8": lambda: quantized(np.uint8(integers), 1.0),
      r"scales: expected shape \(1, 4\).*group_size": lambda: quantized(integers, matrix[:2]),
      "bits: expected 4 or 8, got 3": lambda: quantized(integers, 1.0, bits=3),
      "stacked ones need vmap or scan": lambda: stacked.columns(0),
      "indices: expected integers": lambda: stacked.columns(0.5),
    }.items():
      self.assertRaisesRegex(ValueError, message, call)

  def test_the_weights_have_no_derivative(self):
    weights = nn.prepare_weights(normal(150, 35), **INT4)
    for use in (functools.partial(nn.linear, normal(150)), lambda weights: weights.columns(1)):
      with self.assertRaisesRegex(TypeError, "prepared weights have no derivative"):
        jax.grad(lambda weights, use=use: use(weights).sum(), allow_int=True)(weights)

  @parameterized.parameters(4, 8)
  def test_the_stored_format(self, bits):
    random = np.random.default_rng(0)
    integers, zeros = (random.integers(0, 2**bits, (rows, 20)) for rows in (40, 2))
    scales = normal(2, 20)
    weights = nn.prepare_quantized(integers, scales, zeros, bits=bits, group_size=32)
    self.assertEqual(weights.panels_v2.shape, (2, 48 * bits // 32, 64))
    i, j = np.indices(integers.shape)
    stored = np.asarray(weights.panels_v2)[j // 16, i // (32 // bits), j % 16 * 4 + i % 4]
    np.testing.assert_array_equal(stored if bits == 8 else stored >> (i & 4) & 15, integers)
    for found, given in ((weights.scales, scales), (weights.zero_points, zeros)):
      np.testing.assert_array_equal(np.asarray(found)[j // 16, i // 32, j % 16], given[i // 32, j])
    self.assertEqual(
      weights.label.text, f"int{bits}_group_32_scales_float32_zero_points_1_inputs_40_outputs_20"
    )

  def test_pickles_and_export(self):
    x, weights = normal(2, 9, 150), nn.prepare_weights(normal(150, 35), **INT4)
    expected = nn.linear(x, weights)
    self.assert_same_bits(nn.linear(x, pickle.loads(pickle.dumps(weights))), expected)
    export = jax.export.export(jax.jit(nn.linear), disabled_checks=jax_ext.export_checks())
    restored = jax.export.deserialize(export(x, weights).serialize())
    self.assert_close(restored.call(x, weights), expected)

  def test_pickles_of_version_2(self):
    stored = (harness.ROOT / "tests/exported/prepared_v2.pickle").read_bytes()
    (dense, matrix), (recurrent, flat) = pickle.loads(stored)
    layer, x = rnn.LSTM(40, 5), normal(2, 1, 40)
    self.assert_close(nn.linear(x, dense), as_multiplied(x, dense) @ matrix)
    self.assert_close(layer(recurrent, x), layer(flat, x))

  @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
  def test_outputs_shard_without_a_gather(self, kind):
    if jax.device_count() < 2:
      self.skipTest("It needs two devices.")
    x, matrix = normal(3, 40), normal(40, 64)
    whole = nn.prepare_weights(matrix, **INT4)
    expected, looked_up = nn.linear(x, whole), whole.columns([5, 60])
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,))):
      weights = nn.prepare_weights(jax.device_put(matrix, P(None, "model")), **INT4)
      self.assertNotIn("all-gather", jax.jit(nn.linear).lower(x, weights).compile().as_text())
      self.assert_close(nn.linear(x, weights), expected)
      self.assert_close(weights.columns([5, 60]), looked_up)

  @parameterized.parameters("cuda", "tpu")
  def test_other_devices_round_in_plain_jax(self, platform):
    weights = nn.prepare_weights(normal(150, 35), **INT4)
    text = harness.lowered(nn.linear, normal(2, 150), weights, platform=platform).as_text()
    self.assertIn("round_nearest_even", text)


def lstm_step(parameters, weights, x, h, c):
  terms = (
    as_multiplied(row, weights) @ parameters[f"weight_{kind}_l0"].T + parameters[f"bias_{kind}_l0"]
    for kind, row in (("ih", x), ("hh", h))
  )
  i, f, g, o = np.split(sum(terms), 4, -1)
  c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
  return np.tanh(c) / (1 + np.exp(-o)), c


class RecurrentTest(harness.TestCase):
  @parameterized.product(options=FORMATS[:3], implementation=IMPLEMENTATIONS)
  def test_each_step_of_an_lstm(self, options, implementation):
    """A state that is a little off can round another way, so each step starts from the layer's."""
    layer, x = rnn.LSTM(40, 37, implementation=implementation), normal(3, 6, 40)
    weights = layer.prepare(normal(layer.num_params) / 6, **options)
    parameters = jax.tree.map(np.float64, jax.jit(layer.unpack)(weights))
    for variant in instruction_sets(implementation):
      y, h, c = np.asarray(layer(weights, x)[0]), np.zeros((3, 37)), np.zeros((3, 37))
      for step in range(6):
        expected, c = lstm_step(parameters, weights, x[:, step], h, c)
        self.assert_close(h := y[:, step], expected, 2e-6, variant)

  @parameterized.parameters(
    (rnn.LSTM(20, 18, 2, proj_size=7),),
    (rnn.GRU(20, 18, bidirectional=True, reset_after=False, bias=False),),
  )
  def test_stacks_and_their_gradients_stay_near_the_unrounded_ones(self, layer):
    x, weights = normal(3, 5, 20), layer.prepare(normal(layer.num_params) / 6, **INT8)
    run = jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(layer(w, x, None, [5, 2, 0])[0]).sum()))
    found, unrounded = run(x, weights), run(x, jax.jit(layer.pack)(weights))
    self.assert_close(found, unrounded, 0.03)
    self.assertGreater(np.abs(found[1] - unrounded[1]).max(), 1e-5)

  def test_dropout_between_layers_still_rounds(self):
    layer, x = rnn.GRU(20, 18, 2, dropout=1e-9), normal(3, 2, 20)
    weights = layer.prepare(normal(layer.num_params) / 6, **INT8)
    found = layer(weights, x, dropout_key=jax.random.key(0))
    self.assert_close(found, layer(weights, x, deterministic=True))

  def test_no_vendor_kernel_ignores_the_rounding(self):
    layer = rnn.LSTM(20, 18, implementation="cudnn")
    weights = layer.prepare(normal(layer.num_params), **INT8)
    with self.assertRaisesRegex(ValueError, "it has no run_length"):
      harness.lowered(layer, weights, normal(3, 2, 20), platform="cuda")


if __name__ == "__main__":
  absltest.main()
