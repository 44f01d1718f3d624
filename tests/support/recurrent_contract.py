"""The recurrent layers' contract for each kind of GPU kernel, and the checks that all share."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

from jax_ext import rnn
from jax_ext._src.fused import target
from tests.support import harness, recurrent_cases, transforms
from tests.support.recurrent_cases import KINDS, sized

TYPES = {"cudnn": ("float32", "float64", "bfloat16", "float16"), "miopen": ("float32", "float16")}
CUDA_KINDS = [kind for kind in KINDS if kind != "lstm_projected"]


class RecurrentTestCase(harness.TestCase):
  def assert_meets(self, actual, expected, tolerance, label=""):
    self.assert_close(actual, expected, tolerance, label)
    # Against their own size, however small: in 16 bits the bound above could pass anything.
    weights = (each["gradients"]["weights"] for each in (actual, expected))
    self.assert_close(*weights, tolerance, f"{label} weights", floor=0)

  def check(self, case, implementation, tolerance=None):
    dtype, expected = case.arrays["x"].dtype, case.expected()
    tolerance = tolerance or (1e-13 if dtype == np.float64 else 1e-5)
    with jax.enable_x64(bool(dtype == np.float64)):
      run = case.compile(implementation)
      if implementation and case.arrays["x"].size:
        self.assert_fused(*run.program, kernel=implementation)
      for variant in harness.variants(implementation):
        actual = run()
        self.assert_meets(actual, expected, tolerance, variant)
        if implementation in ("cpu", "cuda"):
          with harness.thread_count(7):
            self.assert_same_bits(run(), actual)
    if expected["gradients"]["weights"].any():
      self.check_that_an_error_would_show(actual, expected, tolerance)

  def check_that_an_error_would_show(self, actual, expected, tolerance):
    right = np.asarray(actual["gradients"]["weights"])
    planted = actual["gradients"] | {"weights": (np.float64(right) * 1.05).astype(right.dtype)}
    with self.assertRaises(AssertionError, msg="a gradient that is 5% too large passes"):
      self.assert_meets(actual | {"gradients": planted}, expected, tolerance)

  def check_that_padding_may_hold_anything(self, kind, implementation):
    lengths = np.array([6, 0, 3, 1])
    case = sized(KINDS[kind](3, 5, 2, bidirectional=True), 4, 6, lengths=lengths)
    run, padding = case.compile(implementation), np.arange(6) >= lengths[:, None]
    clean = jax.tree.map(np.array, run())
    case.arrays["x"][padding] = case.cotangents[0][padding] = np.nan
    self.assert_same_bits(run(), clean)
    np.testing.assert_array_equal(clean["inference"][0][padding], 0)
    np.testing.assert_array_equal(clean["gradients"]["x"][padding], 0)
    np.testing.assert_array_equal(clean["inference"][1][:, 1], case.arrays["h_0"][:, 1])

  def check_that_nan_lasts_until_a_reset(self, kind, implementation):
    case = sized(KINDS[kind](3, 5), 2, 8, resets=np.broadcast_to(np.arange(8) == 5, (2, 8)))
    expected = case.outputs
    case.arrays["x"][1, 2, 0] = expected[0][1, 2:5] = np.nan
    for _ in harness.variants(implementation):
      self.assert_close(case.apply(implementation, case.arrays), expected)

  def check_that_episodes_are_sealed(self, kind, implementation, draws=6):
    """NaN and infinity in some episodes change nothing in the others, nor do they in padding."""
    layer, (batch, steps) = KINDS[kind](3, 5, 2, bidirectional=True), (4, 7)
    run, rows = None, np.arange(batch)
    for seed in range(draws):
      random = np.random.default_rng(seed)
      lengths, resets = random.integers(1, steps + 1, batch), random.random((batch, steps)) < 0.35
      case = sized(layer, batch, steps, seed=seed, lengths=lengths, resets=resets)
      run, expected = run or case.compile(implementation), case.expected()
      # Without a spoilt episode, even the weights' gradient must be as it was.
      episodes = random.random((batch, steps + 1)) < 0.4 * (seed % 3 > 0)
      valid = np.arange(steps) < lengths[:, None]
      spoilt = np.take_along_axis(episodes, resets.cumsum(1), 1) & valid
      first, last = spoilt[:, 0], spoilt[rows, lengths - 1]
      # By layer and direction. A reset at step 0 hides the forward direction's initial state.
      starts, ends = np.stack([first, last] * 2), np.stack([last, first] * 2)
      hidden = np.stack([resets[:, 0], np.zeros(batch, bool)] * 2)
      (d_y, *d_finals), names = case.cotangents, sorted(case.arrays.keys() - {"x", "weights"})
      places = [(case.arrays["x"], spoilt | ~valid), (d_y, spoilt | ~valid)]
      places += [(case.arrays[name], starts | hidden) for name in names]
      for array, where in (*places, *((each, ends) for each in d_finals)):
        chosen = where[..., None] & (random.random(array.shape) < 0.5)
        array[chosen] = random.choice([np.nan, np.inf, -np.inf], chosen.sum())

      outputs = [spoilt, *[ends] * len(names)]
      gradients = {"x": spoilt, "weights": spoilt.any()} | dict.fromkeys(names, starts & ~hidden)
      reached = {"inference": outputs, "training": outputs, "gradients": gradients}
      for variant in harness.variants(implementation):
        pair = (
          jax.tree.map(lambda x, where: np.where(where[..., None], 0, x), each, reached)
          for each in (run(case), expected)
        )
        self.assert_close(*pair, label=f"{variant}, seed {seed}")

  def check_named_weights(self, kind, implementation):
    layer = KINDS[kind](3, 18, 2, bidirectional=True, bias=kind != "elman_tanh")
    case = sized(layer, 3, 6, lengths=np.array([6, 0, 4]))
    expected = case.expected()
    case.arrays["weights"] = layer.unpack(case.arrays["weights"])
    expected["gradients"]["weights"] = layer.unpack(expected["gradients"]["weights"])
    run = case.compile(implementation)
    if implementation:
      self.assert_fused(*run.program, kernel=implementation)
    for _ in harness.variants(implementation):
      self.assert_close(run(), expected)

  def check_saturated_gates(self, kind, implementation):
    for size in (1e4, 1e30):
      case = sized(KINDS[kind](3, 20), 4, 5)
      case.arrays["x"] *= size
      run = case.compile(implementation)
      for _ in harness.variants(implementation):
        actual = run()
        self.assert_close(actual["inference"], case.outputs, 1e-5)
        self.assertLess(np.abs(actual["gradients"]["weights"]).max(), 1e6)

  def check_that_small_values_keep_their_digits(self, implementation):
    layer = rnn.Elman(1, 1, bias=False, implementation=implementation)
    x = np.float32([-1e-30, 1e-10, -1e-4, 0.1, 5]).reshape(-1, 1, 1)
    np.testing.assert_allclose(layer(jnp.ones(2), x)[0], np.tanh(np.float64(x)), 5e-7)

  def check_that_packed_documents_equal_separate_ones(self, implementation):
    layer = rnn.LSTM(3, 5, 2, bidirectional=True, implementation=implementation)
    weights, x = (sized(layer, 1, 9).arrays[name] for name in ("weights", "x"))
    apart = [layer(weights, part)[0] for part in np.split(x, 3, 1)]
    self.assert_close(layer(weights, x, resets=np.arange(9)[None] % 3 == 0)[0], np.hstack(apart))

  def check_that_single_steps_equal_one_run(self, kind, implementation):
    layer = KINDS[kind](19, 21, 2, implementation=implementation)
    case, state, outputs = sized(layer, 2, 10, states=False), None, []
    for step in np.split(case.arrays["x"], 10, 1):
      y, state = layer(case.arrays["weights"], step, state)
      outputs.append(y)
    self.assert_close([np.hstack(outputs), *jax.tree.leaves(state)], case.outputs)

  def check_that_mixed_types_promote(self, types, implementation):
    case = sized(rnn.GRU(3, 5), 2, 4)
    for name, dtype in zip(("x", "weights"), types, strict=True):
      case.arrays[name] = case.arrays[name].astype(jnp.dtype(dtype))
    with jax.enable_x64():
      outputs = case.apply(implementation, case.arrays)
      self.assertEqual(outputs[0].dtype, jnp.promote_types(*types))
    self.assert_close(outputs, case.outputs)


class GpuContract(RecurrentTestCase):
  """A subclass names the implementation."""

  implementation = None

  @parameterized.parameters("lstm", "gru")
  def test_padding_may_hold_anything(self, kind):
    self.check_that_padding_may_hold_anything(kind, self.implementation)

  def test_named_weights(self):
    self.check_named_weights("gru", self.implementation)

  @parameterized.parameters((0, 4, 3), (2, 0, 3), (2, 4, 0))
  def test_empty_axes(self, batch, steps, inputs):
    self.check(sized(rnn.LSTM(inputs, 5, 2), batch, steps), self.implementation)

  def agrees_with_the_reference(self, transform, batch=3, dropout=0):
    layer = rnn.LSTM(3, 4, 2, bidirectional=True, dropout=dropout)

    def transformed(implementation):
      def recur(x, h, c, weights):
        named = dataclasses.replace(layer, implementation=implementation)
        lengths = (jnp.abs(jax.lax.stop_gradient(x[:, 0, 0])) * 5).astype(int)
        return named(weights, x, (h, c), lengths, dropout_key=jax.random.key(0))[0]

      return transform(recur)

    arrays = jax.device_put(list(sized(layer, batch, 5).arrays.values()))
    ours = transformed(self.implementation)
    self.assert_fused(ours, *arrays, kernel=self.implementation)
    self.assert_close(ours(*arrays), transformed("xla")(*arrays))

  def test_one_key_drops_the_same_everywhere(self):
    self.agrees_with_the_reference(transforms.with_gradients, dropout=0.5)

  @parameterized.parameters(*transforms.VMAPS)
  def test_vmap(self, name):
    self.agrees_with_the_reference(transforms.VMAPS[name])

  @parameterized.parameters(*transforms.SHARDINGS)
  def test_sharding(self, name):
    specs = P("x"), P(None, "x"), P(None, "x"), P()
    sharded = functools.partial(transforms.SHARDINGS[name], specs=specs)
    self.agrees_with_the_reference(sharded, 2 * jax.device_count())


class VendorContract(GpuContract):
  @parameterized.parameters(range(60))
  def test_drawn_problems(self, seed):
    types, projects = TYPES[self.implementation], self.implementation == "cudnn"
    kind = ("lstm", "gru", "elman_tanh", "elman_relu", "lstm_projected")[seed % 5]
    dtype = jnp.dtype(types[seed % len(types)])
    if kind == "elman_relu" and dtype.itemsize == 2:  # A rounded state could cross the corner.
      dtype = jnp.dtype(jnp.float32)
    case = recurrent_cases.drawn(seed, kind, dtype, small=True)
    if kind == "lstm_projected" and not (
      projects and case.layer.proj_size < case.layer.hidden_size
    ):
      case = recurrent_cases.drawn(seed, "lstm", dtype, small=True)
    # Vendors round the state at every step.
    tolerance = 4 * float(jnp.finfo(dtype).eps) if dtype.itemsize == 2 else None
    self.check(dataclasses.replace(case, resets=None), self.implementation, tolerance)


class CudaContract(GpuContract):
  """Our own kernels meet the whole contract, to the CPU's tolerances."""

  implementation = "cuda"

  @parameterized.parameters(harness.sample(range(60), 8))
  def test_drawn_problems(self, seed):
    dtype = jnp.dtype(("float32", "bfloat16", "float32", "float16")[seed % 4])
    self.check(recurrent_cases.drawn(seed, CUDA_KINDS[seed % 5], dtype), "cuda")

  @parameterized.parameters(
    [("lstm", 128), ("gru", 128), ("gru_reset_before", 127), ("lstm", 256), ("elman_relu", 129)]
    + harness.sample(itertools.product(CUDA_KINDS, (64, 65, 100, 113, 130, 255)), 30)
  )
  def test_each_placement_of_the_weights(self, kind, units):
    if units > 128 and target.expected().capability < 9:
      self.skipTest("This GPU has no clusters.")
    layer, resets = KINDS[kind](3, units, bidirectional=True), np.eye(3, 6, 2, dtype=bool)
    self.check(sized(layer, 3, 6, lengths=np.array([6, 0, 5]), resets=resets), "cuda")

  def test_a_long_sequence(self):
    resets = np.random.default_rng(0).random((2, 300)) < 0.02
    self.check(sized(rnn.GRU(3, 5, reverse=True), 2, 300, resets=resets), "cuda")

  def test_more_than_65535_sequences(self):
    case = sized(rnn.Elman(1, 1), 66_000, 1)
    self.assert_close(case.apply("cuda", case.arrays), case.outputs)

  @parameterized.parameters(harness.sample(("gru", "gru_reset_before"), 2))
  def test_seeds_have_their_own_weights_lengths_and_resets(self, kind):
    layer, random = KINDS[kind](3, 5, bidirectional=True), np.random.default_rng(0)
    cases = [
      sized(layer, 2, 6, seed=i, lengths=np.array([6, i]), resets=random.random((2, 6)) < 0.3)
      for i in range(3)
    ]
    programs = [case.compile("cuda").program for case in cases]
    stacked = jax.tree.map(lambda *each: np.stack(each), *(each[1:] for each in programs))
    actual = jax.jit(jax.vmap(programs[0][0]))(*stacked)
    for i, case in enumerate(cases):
      self.assert_meets(jax.tree.map(lambda x, i=i: x[i], actual), case.expected(), 1e-5)

  @parameterized.parameters(harness.sample(CUDA_KINDS, 3))
  def test_nan_lasts_until_a_reset_in_its_own_sequence(self, kind):
    self.check_that_nan_lasts_until_a_reset(kind, "cuda")

  @parameterized.parameters(harness.sample(CUDA_KINDS, 5))
  def test_episodes_are_sealed(self, kind):
    self.check_that_episodes_are_sealed(kind, "cuda", draws=3)

  @parameterized.parameters(harness.sample(("lstm", "gru", "elman_tanh"), 3))
  def test_saturated_gates(self, kind):
    self.check_saturated_gates(kind, "cuda")

  def test_small_values_keep_their_digits(self):
    self.check_that_small_values_keep_their_digits("cuda")

  def test_packed_documents_equal_separate_ones(self):
    self.check_that_packed_documents_equal_separate_ones("cuda")

  @parameterized.parameters(harness.sample(CUDA_KINDS, 5))
  def test_single_steps_equal_one_run(self, kind):
    self.check_that_single_steps_equal_one_run(kind, "cuda")

  @parameterized.parameters(("bfloat16", "float32"), ("float32", "float16"))
  def test_mixed_types_promote(self, *types):
    self.check_that_mixed_types_promote(types, "cuda")

  def test_strict_mode(self):
    case = sized(rnn.GRU(3, 5, 2), 2, 4, lengths=np.array([4, 2]), resets=np.eye(2, 4, 1) > 0)
    with harness.strict_mode():
      self.assert_meets(case.compile("cuda")(), case.expected(), 1e-5)
