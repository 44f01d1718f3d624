"""Every public function under JAX's debugging and strictness modes, and on every platform."""

import contextlib
import functools
import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import initializers, nn, rnn
from tests.support import harness

SIZES = 4, 3, 1, False  # Inputs, units, layers, and whether there are two directions.
# These compute nothing on a device.
ON_THE_HOST = r"^(get_|from_|to_|initializers$|Initializer$|Prepared|Quantized)"


@functools.cache
def given():
  """All is on the device beforehand, so that a transfer is the function's own."""
  random = np.random.default_rng(0)
  arrays = {
    "x": random.uniform(0.5, 2, (2, 4, 4)).astype(np.float32),
    "where": np.arange(4) < 3,
    "lengths": np.int32([4, 2]),
    "ids": np.int32([[0, 0, 1, 1], [0, 1, 1, 2]]),
    "table": np.int32([[0], [1]]),
    "state": np.zeros((1, 2, 3), np.float32),
    "first": np.zeros((2, 4), np.float32),
    "scales": np.ones((2, 4, 1), np.float32),
    "gates": np.full((2, 4, 1), -0.5, np.float32),
    "rates": np.full((4, 4), -0.5, np.float32),
    "buckets": np.ones((4, 1), np.float32),
    "integers": np.arange(12, dtype=np.int8).reshape(4, 3),
    "steps": np.full((1, 3), 0.5, np.float32),
    "key": jax.random.key(0),
  }
  for cell in ("lstm", "gru", "elman"):
    size = getattr(rnn, f"get_num_params_in_{cell}")(*SIZES)
    arrays[cell] = random.normal(0, 0.3, size).astype(np.float32)
  arrays["matrix"] = random.normal(0, 1, (4, 3)).astype(np.float32)
  return types.SimpleNamespace(**jax.device_put(arrays))


@jax.jit
def heads(x):
  return (x[:, :, None],) * 3


def attention(**options):
  def call(module, x, a):
    own = {name: getattr(a, v) if isinstance(v, str) else v for name, v in options.items()}
    return module.dot_product_attention(*heads(x), **own)

  return call


def ring(_, x, a):
  mesh = jax.make_mesh((1,), ("ring",), (jax.sharding.AxisType.Auto,))
  return nn.ring_attention(*heads(x), axis_name="ring", mesh=mesh, is_causal=True)


def recurrent(cell, function):
  def call(_, x, a):
    states = [a.state] * (2 if cell == "lstm" else 1)
    return function(x, *states, getattr(a, cell), a.lengths, *SIZES[:3], 0.0, False)

  return call


def lstm_ref(_, x, a):
  parts = rnn.unpack_lstm_weights(a.lstm, *SIZES)
  return rnn.lstm_ref(x, a.state, a.state, *parts, a.lengths, *SIZES[:3], 0.0, False)


def running_sum(module, x, a):
  if module is nn:
    return rnn.scan_cell(lambda _, h, x: (h + x, h + x), None, a.first, x)
  return jax.lax.scan(lambda h, x: (h + x, h + x), a.first, x.swapaxes(0, 1))


def repacked(cell):
  def call(_, x, a):
    parts = getattr(rnn, f"unpack_{cell}_weights")(getattr(a, cell), *SIZES)
    return getattr(rnn, f"pack_{cell}_weights")(*parts)

  return call


def drawn(name):
  def call(module, x, a):
    made = getattr(module.initializers, name)
    settings = {"constant": (a.scales.size,), "variance_scaling": (1.0, "fan_in", "normal")}
    init = made if name in ("zeros", "ones") else made(*settings.get(name, ()))
    return init(a.key, (3, 4, 4))

  return call


REDUCTIONS = "softmax", "log_softmax", "logsumexp", "logmeanexp", "standardize"
# Each takes `nn` or `jax.nn`, the array to spoil and to differentiate, and the other arrays. A name
# is that of the function, and then any words. Those with a star have no counterpart that runs here.
CALLS = {
  "one_hot": lambda m, x, a: m.one_hot(a.ids, 3),
  "gelu exact": lambda m, x, a: m.gelu(x, approximate=False),
  "dot_product_attention": attention(),
  "dot_product_attention causal": attention(is_causal=True, local_window_size=(1, -1), scale=2.0),
  "dot_product_attention padded": attention(
    mask="where", query_seq_lengths="lengths", key_value_seq_lengths="lengths"
  ),
  "dot_product_attention packed *": attention(
    query_segment_ids="ids", key_value_segment_ids="ids", logits_soft_cap=5.0, query_offset=1
  ),
  "dot_product_attention dropout *": attention(
    dropout_rate=0.1, dropout_key="key", query_offset="lengths", key_value_starts="lengths"
  ),
  "paged_attention *": lambda _, x, a: nn.paged_attention(*heads(x), a.table, a.lengths),
  "merge_attention *": lambda _, x, a: nn.merge_attention(*[(heads(x)[0], a.scales)] * 2),
  "ring_attention *": ring,
  "scaled_matmul *": lambda _, x, a: nn.scaled_matmul(x, x, a.scales, a.scales),
  "scaled_dot_general": lambda m, x, a: m.scaled_dot_general(x, x, (((2,), (2,)), ((0,), (0,)))),
  "linear prepare_weights *": lambda _, x, a: nn.linear(x, nn.prepare_weights(a.matrix, "int8")),
  "linear prepare_quantized *": lambda _, x, a: nn.linear(
    x, nn.prepare_quantized(a.integers, a.steps, activations="int8")
  ),
  "update_cache *": lambda _, x, a: nn.update_cache(*heads(x)[:2], a.lengths),
  "update_pages *": lambda _, x, a: nn.update_pages(*heads(x)[:2], a.table, a.lengths),
  "GRU prepared *": lambda _, x, a: rnn.GRU(4, 3)(rnn.GRU(4, 3).prepare(a.gru, "int8"), x),
  "linear_attention *": lambda _, x, a: nn.linear_attention(*heads(x), a.gates, lengths=a.lengths),
  "selective_scan *": lambda _, x, a: rnn.selective_scan(x, x, a.rates, x, x, lengths=a.lengths),
  "linear_scan *": lambda _, x, a: rnn.linear_scan(a.scales, x, lengths=a.lengths),
  "causal_conv *": lambda _, x, a: rnn.causal_conv(x, a.first, lengths=a.lengths),
  "t5_relative_bias dot_product_attention *": lambda _, x, a: nn.dot_product_attention(
    *heads(x), relative_bias=nn.t5_relative_bias(a.buckets, 3)
  ),
  "lstm_ref *": lstm_ref,
  "scan_cell": running_sum,
  "swap_lstm_gates *": lambda _, x, a: rnn.swap_lstm_gates(a.lstm, *SIZES),
}
for name in REDUCTIONS:
  CALLS[f"{name} masked"] = lambda m, x, a, name=name: getattr(m, name)(x, -1, where=a.where)
for cell, layer in (("lstm", rnn.LSTM), ("gru", rnn.GRU), ("elman", rnn.Elman)):
  CALLS[f"{cell} *"] = recurrent(cell, getattr(rnn, cell))
  CALLS[f"{layer.__name__} *"] = lambda _, x, a, c=cell, f=layer: f(4, 3)(getattr(a, c), x)
  CALLS[f"pack_{cell}_weights unpack_{cell}_weights *"] = repacked(cell)
  init = getattr(rnn, f"init_{cell}_weight")
  CALLS[f"{init.__name__} *"] = lambda _, x, a, init=init: init(a.key, *SIZES)
DRAWN = set(initializers.__all__) - {"Initializer"}
for name in DRAWN:
  CALLS[name] = drawn(name)
NAMED = {word for name in CALLS for word in name.split()}
for name in set(nn.__all__) - NAMED:
  if not re.match(ON_THE_HOST, name):
    CALLS[name] = lambda m, x, a, name=name: getattr(m, name)(x)
CALLS |= {name: lambda m, x, a, name=name: getattr(m, name)(x) for name in REDUCTIONS}
NO_GRADIENT = re.compile(
  "|".join(["paged", "scaled_matmul", "one_hot", ".*_lstm_|.*weight", *DRAWN])
)
FORMS = [(name, gradient) for name in sorted(CALLS) for gradient in (False, True)]
FORMS = [(name, gradient) for name, gradient in FORMS if not (gradient and NO_GRADIENT.match(name))]

# A mode, and what the first element of the input is.
MODES = (
  (lambda: jax.debug_nans(True), 1.0),
  (lambda: jax.debug_nans(True), np.nan),
  (lambda: jax.debug_infs(True), 1.0),
  (lambda: jax.debug_infs(True), np.inf),
  (lambda: jax.transfer_guard("disallow"), 1.0),
  (lambda: jax.numpy_dtype_promotion("strict"), 1.0),
  (lambda: jax.numpy_rank_promotion("raise"), 1.0),
  (jax.disable_jit, 1.0),
)


def outcome(mode, function, x):
  """The results, or the kind of error."""
  try:
    with mode():
      return jax.block_until_ready(function(x))
  except Exception as error:
    return error


class ModesTest(harness.TestCase):
  def test_the_table_has_every_function(self):
    named = {word for name in CALLS for word in name.split()}
    for name in {*nn.__all__, *rnn.__all__, *initializers.__all__} - named:
      self.assertRegex(name, ON_THE_HOST)

  @parameterized.parameters(
    [("dot_product_attention packed *", False), ("LSTM *", False), ("elu", False)]
    + [("linear prepare_weights *", True), ("GRU prepared *", False)]
    + [("identity", True), ("standardize masked", False)]
    + harness.sample(FORMS, 12)
  )
  def test_modes(self, name, gradient):
    def run(module, x):
      call = functools.partial(CALLS[name], module, a=given())
      if not gradient:
        return call(x)
      results, pullback = jax.vjp(call, x)
      return results, pullback(results)

    ours, theirs = (functools.partial(run, module) for module in (nn, jax.nn))
    for index, (mode, first) in enumerate(MODES):
      x = given().x.at[0, 0, 0].set(first)
      usual, found = outcome(contextlib.nullcontext, ours, x), outcome(mode, ours, x)
      if isinstance(usual, Exception):
        raise usual
      marks = np.isnan if np.isnan(first) else np.isinf
      if not np.isfinite(first) and any(marks(y).any() for y in jax.tree.leaves(usual)):
        # A function that only hands its input on has nothing to report.
        if name.endswith("*") or isinstance(outcome(mode, theirs, x), Exception):
          self.assertIsInstance(found, FloatingPointError, index)
      elif not isinstance(found, Exception):
        self.assert_close(found, usual, label=index)
      elif np.isfinite(first):
        if name.endswith("*") or type(outcome(mode, theirs, x)) is not type(found):
          raise found
      else:
        self.assertIsInstance(found, FloatingPointError, index)

  @parameterized.parameters(
    [("scaled_matmul *", platform) for platform in ("cuda", "rocm", "tpu")]
    + harness.sample(itertools.product(sorted(CALLS), ("cuda", "rocm", "tpu")), 8)
  )
  def test_lowers_on_every_platform(self, name, platform):
    call = jax.jit(functools.partial(CALLS[name], nn, a=given()))
    self.assertNotIn("cpu", harness.backends(call, given().x, platform=platform))

  def test_scaled_products_on_any_device(self):
    random = np.random.default_rng(0)
    left, right = (random.integers(-4, 5, (2, rows, 64)).astype(np.float32) for rows in (3, 5))
    scales = [2.0 ** random.integers(-3, 4, (2, rows, 2)) for rows in (3, 5)]
    expected = (left * scales[0].repeat(32, -1)) @ (right * scales[1].repeat(32, -1)).mT
    narrow = [x.astype(jnp.float8_e4m3fn) for x in (left, right)]
    found = nn.scaled_matmul(*narrow, *(x.astype(jnp.float8_e8m0fnu) for x in scales))
    self.assert_close(found, expected, 1e-7)


if __name__ == "__main__":
  absltest.main()
