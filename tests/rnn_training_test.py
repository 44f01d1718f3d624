"""What training and streaming need: named weights, initializers, single steps and evaluation."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_ext
from jax_ext import initializers, rnn
from tests.support import harness
from tests.support.recurrent_cases import KINDS, sized
from tests.support.recurrent_contract import RecurrentTestCase

KEY = jax.random.key(0)


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


class NamedWeightsTest(RecurrentTestCase):
  def test_names_and_places(self):
    layer = rnn.LSTM(3, 2, 2, bidirectional=True, proj_size=1)
    flat = jnp.arange(float(layer.num_params))
    named = layer.unpack(flat)
    parts = rnn.unpack_lstm_weights(flat, 3, 2, 2, True, proj_size=1)
    kinds = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
    expected = {
      f"{kind}_{suffix}": part[index]
      for kind, part in zip(kinds, parts, strict=True)
      for index, suffix in enumerate(("l0", "l0_reverse", "l1", "l1_reverse"))
    }
    self.assertEqual(named.keys(), expected.keys())
    self.assert_same_bits(named, expected)
    self.assert_same_bits(layer.pack(dict(sorted(named.items()))), flat)
    self.assert_same_bits((layer.pack(flat), layer.unpack(named)), (flat, named))

  @harness.product(kind=list(KINDS), implementation=("xla", *harness.BEST))
  def test_they_match_the_oracle(self, kind, implementation):
    self.check_named_weights(kind, implementation)

  @harness.product(
    (
      {"mapped": (), "trained": ("weight_hh_l1", "bias_ih_l0")},
      {"mapped": ("weight_ih_l1",), "trained": ("weight_ih_l1", "bias_hh_l0")},
      {"mapped": None, "trained": ("weight_ih_l0", "bias_hh_l1")},
    ),
    per_example=(False, True),
    implementation=harness.BEST,
  )
  def test_any_may_be_mapped_or_frozen(self, mapped, trained, per_example, implementation):
    layer, x = rnn.GRU(3, 5, 2), jax.random.normal(KEY, (4, 2, 6, 3))
    stacked = jax.vmap(lambda key: layer.unpack(layer.init(key)))(jax.random.split(KEY, 4))
    axes = {name: 0 if mapped is None or name in mapped else None for name in stacked}
    named = {name: x if axes[name] == 0 else x[0] for name, x in stacked.items()}

    def gradients(implementation):
      def loss(own, rest, x):
        return jnp.sin(
          dataclasses.replace(layer, implementation=implementation)(rest | own, x)[0]
        ).sum()

      own, in_axes = {n: named[n] for n in trained}, ({n: axes[n] for n in trained}, axes, 0)
      if per_example:
        return jax.jit(jax.vmap(jax.grad(loss), in_axes))(own, named, x)
      return jax.jit(jax.grad(lambda *a: jax.vmap(loss, in_axes)(*a).sum()))(own, named, x)

    self.assert_close(gradients(implementation), gradients("xla"))

  def test_mixed_types_and_dropout(self):
    layer = rnn.LSTM(3, 5, 2, bidirectional=True, dropout=0.5)
    x, flat = sized(layer, 2, 9, states=False).arrays.values()
    named = layer.unpack(flat)
    named["weight_hh_l1"] = named["weight_hh_l1"].astype(jnp.bfloat16)
    self.assert_close(*(layer(w, x, dropout_key=KEY) for w in (named, layer.pack(named))))

  @parameterized.parameters(
    ({"bias_hh_l0": None}, r"^weights: expected the keys \['bias_hh_l0'\], got"),
    ({"weight_ih_l1": zeros(15, 5)}, r"^weights: expected only .* got \['weight_ih_l1'\] too"),
    ({"weight_ih_l0": zeros(3, 15)}, r"^weights\['weight_ih_l0'\]: .*\(15, 3\).*got \(3, 15\)"),
    ({"bias_ih_l0": zeros(15, dtype=int)}, r"^weights\['bias_ih_l0'\]: expected a floating"),
  )
  def test_bad_dicts(self, changes, pattern):
    layer = rnn.GRU(3, 5)
    named = {name: x for name, x in (layer.unpack(zeros(150)) | changes).items() if x is not None}
    for use in (layer.pack, lambda weights: layer(weights, zeros(2, 4, 3))):
      with self.assertRaisesRegex(ValueError, pattern):
        use(named)


class InitTest(harness.TestCase):
  def test_each_gate_is_drawn_alone_with_its_own_fans(self):
    layer = rnn.LSTM(400, 30, 2)
    options = {"input_init": initializers.lecun_normal(), "bias_init": initializers.zeros}
    options["recurrent_init"] = initializers.orthogonal()
    named = jax.device_get(jax.jit(lambda key: layer.unpack(layer.init(key, **options)))(KEY))
    self.assertAlmostEqual(float(named["weight_ih_l0"].std()), 400**-0.5, delta=1e-3)
    gates = np.concatenate([named[f"weight_hh_l{i}"].reshape(4, 30, 30) for i in (0, 1)])
    self.assert_close(gates @ gates.mT, np.broadcast_to(np.eye(30), gates.shape))
    self.assertLen(np.unique(gates[:, 0, 0]), 8)
    np.testing.assert_array_equal(named["bias_hh_l1"], 0)

  @parameterized.parameters(rnn.LSTM, rnn.GRU)
  def test_a_forget_bias_keeps_the_state_and_changes_nothing_else(self, kind):
    layer = kind(3, 5, bidirectional=True)
    default, changed = (layer.init(KEY, jnp.float16, forget_bias=bias) for bias in (None, 30))
    self.assertEqual(changed.dtype, jnp.float16)
    self.assertEqual((default != changed).sum(), 4 * 5)
    state = jax.tree.map(lambda x: x + 100, layer.initial_state(2))
    final = jax.tree.leaves(layer(changed * (jnp.abs(changed) > 1), zeros(2, 9, 3), state)[1])[-1]
    self.assert_close(final, np.full((2, 2, 5), 100))

  @parameterized.parameters(
    (rnn.Elman(2, 3), {"forget_bias": 1}, ValueError, "no gates"),
    (rnn.GRU(2, 3, bias=False), {"forget_bias": 1}, ValueError, "no biases"),
    (rnn.GRU(2, 3), {"forget_bias": "1"}, TypeError, "a number"),
    (rnn.GRU(2, 3), {"recurrent_init": "orthogonal"}, TypeError, "a function"),
    (rnn.GRU(2, 3), {"input_init": lambda *_: zeros(3, 2)}, ValueError, r"\(2, 3\), got \(3, 2\)"),
  )
  def test_bad_arguments(self, layer, options, error, pattern):
    with self.assertRaisesRegex(error, f"^{next(iter(options))}: expected .*{pattern}"):
      layer.init(KEY, **options)


def rollout(layer, weights, x, resets):
  def step(state, now):
    y, state = layer.step(weights, now[0], state, resets=now[1])
    return state, y

  state, y = jax.lax.scan(step, layer.initial_state(len(x), x.dtype), (x.swapaxes(0, 1), resets.T))
  return [y.swapaxes(0, 1), *jax.tree.leaves(state)]


class StepTest(harness.TestCase):
  @harness.product(kind=list(KINDS), implementation=(None, *{*harness.BEST} - {None}))
  def test_a_rollout_equals_one_run(self, kind, implementation):
    layer = KINDS[kind](3, 5, 2, implementation=implementation)
    case = sized(layer, 2, 6, states=False, resets=np.eye(2, 6, 2, dtype=bool))
    expected = case.expected()

    def run(arrays):
      return rollout(layer, layer.unpack(arrays["weights"]), arrays["x"], case.resets)

    outputs, pullback = jax.vjp(jax.jit(run), case.arrays)
    self.assert_close(outputs, expected["inference"])
    self.assert_close(pullback(case.cotangents)[0], expected["gradients"])

  @parameterized.parameters(
    (lambda f: f,),
    (jax.jit,),
    (jax.checkpoint,),
    (lambda f: lambda weights: jax.vmap(f)(jnp.stack([weights, -weights]))[0],),
  )
  def test_a_rollout_unpacks_flat_weights_once(self, wrap):
    layer = rnn.LSTM(3, 5)
    weights, x = layer.init(KEY), jax.random.normal(KEY, (4, 2, 3))

    def rollout(weights):
      step = lambda state, x: layer.step(weights, x, state)[::-1]  # noqa: E731
      return jax.lax.scan(step, layer.initial_state(2), x)[1].sum()

    gradient = jax.value_and_grad(wrap(rollout))
    whole = jax.value_and_grad(lambda weights: layer(weights, x.swapaxes(0, 1))[0].sum())
    with jax.checking_leaks():
      self.assert_close(jax.jit(gradient)(weights), jax.jit(whole)(weights))
    program = jax.make_jaxpr(gradient)(weights).jaxpr
    loops = [each for each in harness.equations(program) if each.primitive.name == "scan"]
    self.assertNotEmpty(loops)
    sizes = {size for loop in loops for each in loop.invars for size in each.aval.shape}
    self.assertEqual(layer.num_params in sizes, harness.DEVICE != "cpu")

  def test_a_16_bit_layer_does_not_drift(self):
    layer = rnn.LSTM(8, 16)
    case = sized(layer, 2, 2000, dtype=jnp.bfloat16, states=False)
    case.arrays["weights"] = np.asarray(layer.init(KEY, jnp.bfloat16, forget_bias=6))
    y, h, c = rollout(layer, case.arrays["weights"], case.arrays["x"], zeros(2, 2000, dtype=bool))
    self.assertEqual((y.dtype, h.dtype, c.dtype), (jnp.bfloat16, jnp.float32, jnp.float32))
    self.assert_close([y, h, c], case.outputs, 1e-4)

  @parameterized.product(dtype=("bfloat16", "float16"), implementation=(*harness.BEST, "xla"))
  def test_chunks_equal_the_whole_call(self, dtype, implementation):
    layer = rnn.LSTM(8, 16, implementation=implementation)
    case = sized(layer, 2, 2000, dtype=jnp.dtype(dtype), states=False)
    weights = case.arrays["weights"] = np.asarray(layer.init(KEY, dtype, forget_bias=6))
    state, chunks = None, []
    for chunk in np.split(case.arrays["x"], 500, axis=1):
      y, state = layer(weights, chunk, state)
      chunks.append(np.asarray(y))
    self.assertEqual([x.dtype for x in (y, *state)], [dtype, "float32", "float32"])
    self.assert_close([np.concatenate(chunks, 1), *state], case.outputs, 1e-4)

  @parameterized.parameters(
    ("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    ("bfloat16", "float16", "float32", "float32"),
    ("float32", "bfloat16", "float32", "float32"),
    ("float16", "float32", "float16", "float32"),
    ("float16", "float64", "float64", "float64"),
    ("float64", "float32", "float64", "float64"),
  )
  def test_the_types_of_the_outputs_and_the_state(self, own, given, *expected):
    layer = rnn.GRU(3, 5, 2, dropout=0.5)
    arrays = zeros(layer.num_params, dtype=own), zeros(2, 4, 3, dtype=own)
    with jax.enable_x64():
      for options in ({"dropout_key": KEY}, {"deterministic": True}):
        call = functools.partial(layer, **options)
        found = jax.eval_shape(call, *arrays, zeros(2, 2, 5, dtype=given))
        self.assertEqual(tuple(x.dtype for x in found), expected)

  def test_bad_arguments(self):
    with self.assertRaisesRegex(ValueError, r"^x: expected shape \(batch, 3\), got \(2, 1, 3\)"):
      rnn.GRU(3, 5).step(zeros(150), zeros(2, 1, 3))
    with self.assertRaisesRegex(ValueError, r"^resets: expected shape \(2,\).*got \(2, 1\)"):
      rnn.GRU(3, 5).step(zeros(150), zeros(2, 3), resets=zeros(2, 1, dtype=bool))
    with self.assertRaisesRegex(ValueError, "^bidirectional: expected False"):
      rnn.GRU(3, 5, bidirectional=True).step(zeros(300), zeros(2, 3))
    with self.assertRaisesRegex(ValueError, "^reverse: expected False"):
      rnn.GRU(3, 5, reverse=True).step(zeros(150), zeros(2, 3))


def mapped(function, weights, count=200):
  """Over `count` sets of weights, or else over as many batches."""
  spread = lambda tree: jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)  # noqa: E731
  if weights:
    return lambda w, x: jax.vmap(function, (0, None))(spread(w), x)
  return lambda w, x: jax.vmap(function, (None, 0))(w, spread(x))


_USES = {
  "value": lambda f: f,
  "gradient": jax.grad,
  "models": lambda f: mapped(f, True),
  "models' gradients": lambda f: mapped(jax.grad(f), True),
  "batches": lambda f: mapped(f, False),
  "batches' gradient": lambda f: jax.grad(lambda w, x: mapped(f, False)(w, x).sum()),
  "each batch's gradient": lambda f: mapped(jax.grad(f), False),
}


@absltest.skipUnless(harness.DEVICE == "cpu", "the rule is that of the CPU's kernels")
class DefaultChoiceTest(harness.TestCase):
  @parameterized.parameters(
    (rnn.LSTM(64, 128), 1, "dict", "value", "largest cost is a pass over the weights"),
    (rnn.LSTM(64, 128), 1, "flat", "value", None),
    (rnn.LSTM(64, 128), 1, "bfloat16", "value", None),
    (rnn.LSTM(64, 128), 1, "flat", "gradient", "a pass over the weights"),
    (rnn.LSTM(4, 8), 1, "flat", "value", "largest cost is the call"),
    (rnn.LSTM(64, 128), 2, "dict", "gradient", None),
    (rnn.LSTM(1, 1), 500, "dict", "gradient", "each step and row"),
    (rnn.LSTM(1000, 1), 50, "dict", "value", None),
    (rnn.GRU(4, 8), 5, "dict", "models", "setting up each set of weights"),
    (rnn.GRU(4, 8), 5, "flat", "models' gradients", "setting up each set of weights"),
    (rnn.GRU(4, 8), 5, "dict", "each batch's gradient", "setting up each set of weights"),
    (rnn.GRU(4, 8), 5, "dict", "batches", None),
    (rnn.GRU(4, 8), 5, "dict", "batches' gradient", None),
    (rnn.GRU(4, 8), 50, "dict", "models' gradients", None),
  )
  def test_plain_jax_runs_where_it_is_faster(self, layer, steps, form, use, reason):
    weights = zeros(layer.num_params, dtype=jnp.bfloat16 if form == "bfloat16" else np.float32)
    weights = weights if form == "flat" else jax.eval_shape(layer.unpack, weights)
    function, x = _USES[use](lambda w, x: layer(w, x)[0].sum()), zeros(2, steps, layer.input_size)
    self.assert_fused(function, weights, x, kernel="xla" if reason else "cpu")
    if reason:
      self.assertIn(reason, str(jax_ext.explain(function, weights, x)))

  def test_dict_weights_are_not_joined(self):
    layer = rnn.LSTM(3, 5, 2, bidirectional=True)
    weights = jax.eval_shape(layer.unpack, zeros(layer.num_params))
    gradient = jax.grad(lambda w, x: layer(w, x)[0].sum())
    text = harness.lowered(gradient, weights, zeros(2, 4, 3)).as_text()
    self.assertIn("d_weight_hh_l1_reverse", text)
    self.assertNotRegex(text, "concatenate|slice")


class DropoutTest(harness.TestCase):
  def test_evaluation(self):
    layer, plain, x = rnn.GRU(3, 5, 2, dropout=0.5), rnn.GRU(3, 5, 2), np.ones((2, 4, 3), "f4")
    weights = layer.init(KEY)
    self.assert_same_bits(layer(weights, x, deterministic=True), plain(weights, x))
    stepped = layer.step(weights, x[:, 0], dropout_key=KEY, deterministic=True)
    self.assert_same_bits(stepped, plain.step(weights, x[:, 0]))
    dropped = layer.step(weights, x[:, 0], dropout_key=KEY)
    self.assertGreater(np.abs(dropped[0] - stepped[0]).max(), 0.01)
    with self.assertRaisesRegex(ValueError, "^dropout_key: expected a random key"):
      layer(weights, x)

  def test_a_single_layer_warns(self):
    with self.assertWarnsRegex(UserWarning, "dropout=0.5 has no effect") as caught:
      rnn.LSTM(3, 5, dropout=0.5)
    self.assertEqual(caught.filename, __file__)
    with warnings.catch_warnings(action="error"):
      rnn.LSTM(3, 5, 2, dropout=0.5)


if __name__ == "__main__":
  absltest.main()
