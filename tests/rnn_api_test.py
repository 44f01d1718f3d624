"""The recurrent layers' stored format, long signatures, own cells and errors."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import rnn as jax_rnn

from jax_ext import rnn
from jax_ext._src.fused import target
from tests.support import harness
from tests.support.recurrent_cases import sized

SIZES = (3, 5, 2, True)


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


class FormatTest(harness.TestCase):
  def test_the_flat_layout_is_pinned(self):
    """Users' checkpoints depend on these offsets. They must never change."""
    for unpack, options, size, starts in (
      (
        rnn.unpack_lstm_weights,
        {},
        240,
        [[0, 40, 80, 128], [24, 64, 112, 160], [176, 192, 208, 224], [184, 200, 216, 232]],
      ),
      (
        rnn.unpack_gru_weights,
        {},
        180,
        [[0, 30, 60, 96], [18, 48, 84, 120], [132, 144, 156, 168], [138, 150, 162, 174]],
      ),
      (rnn.unpack_elman_weights, {"bias": False}, 44, [[0, 10, 20, 32], [6, 16, 28, 40], [], []]),
      (
        rnn.unpack_lstm_weights,
        {"proj_size": 1},
        184,
        [
          [0, 34, 68, 94],
          [24, 58, 84, 110],
          [120, 136, 152, 168],
          [128, 144, 160, 176],
          [32, 66, 92, 118],
        ],
      ),
    ):
      parts = unpack(jnp.arange(float(size)), 3, 2, 2, True, **options)
      self.assertEqual([[x.ravel()[0] for x in part.values()] for part in parts], starts)
      self.assertEqual(parts[0][0][1].tolist(), [3, 4, 5])

  def test_lstm_helpers_agree_with_jax(self):
    key = jax.random.key(3)
    for sizes in (SIZES, (2, 7, 3, False)):
      weights = jax_rnn.init_lstm_weight(key, *sizes)
      self.assert_same_bits(rnn.init_lstm_weight(key, *sizes), weights)
      self.assertEqual(rnn.get_num_params_in_lstm(*sizes), len(weights))
      for name in ("unpack_lstm_weights", "swap_lstm_gates"):
        self.assert_same_bits(*(getattr(m, name)(weights, *sizes) for m in (rnn, jax_rnn)))

  @parameterized.product(
    cell=("lstm", "gru", "elman"),
    sizes=(SIZES, (3, 5, 1, True), (3, 5, 2, False), (5, 5, 4, False)),
  )
  def test_pack_inverts_unpack(self, cell, sizes):
    for options in ({}, {"bias": False}, *[{"proj_size": 2}] * (cell == "lstm")):
      weights = getattr(rnn, f"init_{cell}_weight")(
        jax.random.key(0), *sizes, **options, dtype=jnp.bfloat16
      )
      self.assertLen(weights, getattr(rnn, f"get_num_params_in_{cell}")(*sizes, **options))
      parts = getattr(rnn, f"unpack_{cell}_weights")(weights, *sizes, **options)
      self.assert_same_bits(getattr(rnn, f"pack_{cell}_weights")(*parts), weights)

  def test_pack_names_what_is_wrong(self):
    parts = rnn.unpack_gru_weights(zeros(rnn.get_num_params_in_gru(*SIZES)), *SIZES)
    with self.assertRaisesRegex(ValueError, r"^W_hh\[3\]: expected shape \(15, 5\).*\(5, 15\)"):
      rnn.pack_gru_weights(parts[0], {**parts[1], 3: zeros(5, 15)}, *parts[2:])
    with self.assertRaisesRegex(ValueError, r"^b_hh: expected the keys \[0, 1, 2, 3\], got \[\]"):
      rnn.pack_gru_weights(*parts[:3], {})

  def test_swapping_gates_warns_on_rocm(self):
    with mock.patch.object(target, "local", return_value=target.Target("rocm")):
      with self.assertWarnsRegex(UserWarning, "ROCm"):
        rnn.swap_lstm_gates(zeros(16), 1, 1, 1, False)


class LongFormTest(harness.TestCase):
  @parameterized.parameters(
    (rnn.lstm, rnn.LSTM, {"proj_size": 2, "reverse": True}),
    (rnn.gru, rnn.GRU, {"reset_after": False, "bias": False}),
    (rnn.elman, rnn.Elman, {"nonlinearity": "relu", "precision": "highest"}),
  )
  def test_matches_the_oracle(self, function, kind, options):
    lengths, resets = np.array([4, 1]), np.eye(2, 4, 2, bool)
    case = sized(kind(3, 5, 2, bidirectional=True, **options), 2, 4, lengths=lengths, resets=resets)
    actual = function(
      *case.arrays.values(), lengths, 3, 5, 2, False, True, resets=resets, **options
    )
    self.assert_close(list(actual), case.outputs)

  def test_lstm_ref_agrees_with_jaxs(self):
    *arrays, weights = sized(rnn.LSTM(3, 5, 2, bidirectional=True), 2, 4).arrays.values()
    arguments = (
      *arrays,
      *rnn.unpack_lstm_weights(weights, *SIZES),
      jnp.array([4, 2]),
      3,
      5,
      2,
      0.0,
      True,
    )
    self.assert_close(rnn.lstm_ref(*arguments), jax_rnn.lstm_ref(*arguments))

  @parameterized.parameters(
    ("x", zeros(2, 4, 4), r"\(batch, time, 3\), got \(2, 4, 4\)"),
    ("x", zeros(2, 4, 3, dtype=np.int32), "floating"),
    ("h_0", zeros(2, 2, 5), r"\(1, 2, 5\).*got \(2, 2, 5\)"),
    ("c_0", zeros(1, 3, 5), r"\(1, 2, 5\).*got \(1, 3, 5\)"),
    ("weights", zeros(201), r"\(200,\).*got \(201,\)"),
    ("seq_lengths", [-1, 2], "0 to 4, got -1"),
    ("seq_lengths", np.array([5, 2]), "0 to 4, got 5"),
    ("seq_lengths", [2], r"\(2,\).*got \(1,\)"),
    ("hidden_size", 0, "at least 1"),
    ("num_layers", 0, "at least 1"),
    ("proj_size", -1, "at least 0"),
    ("dropout", 1.0, "below 1"),
    ("dropout_key", None, "dropout is 0.1"),
    ("dropout_key", 3, "random key"),
    ("resets", zeros(2, 4), "boolean"),
    ("resets", zeros(4, 2, dtype=bool), r"\(2, 4\)"),
    ("precision", "best", "got 'best'"),
    ("implementation", "fast", "got 'fast'"),
  )
  def test_bad_arguments(self, name, value, pattern):
    good = {
      **{"x": zeros(2, 4, 3), "h_0": None, "c_0": None, "weights": zeros(200), "seq_lengths": None},
      **{"input_size": 3, "hidden_size": 5, "num_layers": 1, "bidirectional": False},
      **{"dropout": 0.1, "dropout_key": jax.random.key(0)},
    }
    with self.assertRaisesRegex(ValueError, f"^{name}: expected .*{pattern}"):
      rnn.lstm(**{**good, name: value})

  def test_bad_descriptions(self):
    with self.assertRaisesRegex(ValueError, "^nonlinearity: .*got 'gelu'"):
      rnn.Elman(3, 5, nonlinearity="gelu")
    with self.assertRaisesRegex(TypeError, r"^state: expected a pair"):
      rnn.LSTM(3, 5)(zeros(200), zeros(2, 4, 3), zeros(2, 1, 2, 5))

  @absltest.skipUnless(harness.DEVICE == "cpu", "Elsewhere the work space is in XLA's buffers.")
  def test_inference_keeps_nothing(self):
    layer = rnn.LSTM(512, 256, bidirectional=True)
    shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((layer.num_params,), (256, 500, 512))]
    compiled = jax.jit(layer).lower(*shapes).compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2**20)


def leaky_sum(decay, state, x):
  total = decay * state["total"] + x["a"] * x["b"][:, None]
  return {"total": total, "steps": state["steps"] + 1}, (total, state["steps"])


class ScanCellTest(harness.TestCase):
  @parameterized.parameters(
    (False, [[3, 2.5, 1, 0], [0, 0, 0, 0]], [[5, 6, 0, 0], [0] * 4], [1, 4]),
    (True, [[1.5, 1, 3, 0], [0, 0, 0, 0]], [[1, 0, 5, 0], [0] * 4], [1.5, 4]),
  )
  def test_pytrees_lengths_resets_and_reversal(self, reverse, totals, steps, final):
    state = {"total": jnp.full((2, 1), 4.0), "steps": jnp.array([5, 5])}
    inputs = {"a": jnp.ones((2, 4, 1)).at[0, 3].set(jnp.nan), "b": jnp.ones((2, 4))}
    resets = np.array([[0, 0, 1, 1], [1, 0, 0, 0]], bool)

    def run(decay, remat=False):
      options = {"resets": resets, "reverse": reverse, "remat": remat}
      return rnn.scan_cell(leaky_sum, decay, state, inputs, [3, 0], **options)

    outputs, last = run(0.5)
    self.assert_close((outputs[0][..., 0], outputs[1], last["total"][:, 0]), (totals, steps, final))
    for remat in (False, True):
      self.assert_close(
        jax.grad(lambda d, r=remat: run(d, r)[0][0].sum())(0.5), 5 if reverse else 9
      )

  def test_remat_keeps_less(self):
    def cell(weight, state, x):
      state = jnp.tanh(state[..., None] * weight).sum(-1) + x
      return state, state

    def kept(remat):
      _, pullback = jax.vjp(
        lambda weight: rnn.scan_cell(cell, weight, zeros(2, 3), zeros(2, 50, 3), remat=remat),
        zeros(40),
      )
      return sum(x.size for x in jax.tree.leaves(pullback))

    self.assertLess(10 * kept(True), kept(False))

  def test_bad_shapes(self):
    with self.assertRaisesRegex(ValueError, r"^inputs\['b'\]: .*\(2, 4\).*got \(2, 3\)"):
      rnn.scan_cell(leaky_sum, 0.5, zeros(2), {"a": zeros(2, 4), "b": zeros(2, 3)})
    with self.assertRaisesRegex(ValueError, r"^state: .*\(2,\).*got \(3,\)"):
      rnn.scan_cell(leaky_sum, 0.5, zeros(3), zeros(2, 4))


if __name__ == "__main__":
  absltest.main()
