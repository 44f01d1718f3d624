"""The converters, on plain mappings. The real libraries check their layouts in other suites."""

import pathlib
import tempfile

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import rnn
from tests import harness

STACK = rnn.LSTM(4, 5, 2, bidirectional=True)
FORMATS = {
  "torch": (rnn.to_torch, rnn.from_torch),
  "keras": (rnn.to_keras, rnn.from_keras),
  "onnx": (rnn.to_onnx, lambda *arguments: rnn.from_onnx(*arguments, linear_before_reset=1)),
}


def weights_for(layer, dtype=np.float32, seed=0):
  return np.random.default_rng(seed).standard_normal(layer.num_params).astype(dtype)


def without(mapping, *parts):
  return {key: x for key, x in mapping.items() if not any(part in key for part in parts)}


class CheckpointsTest(harness.TestCase):
  @parameterized.product(
    name=list(FORMATS),
    layer=(
      STACK,
      rnn.GRU(5, 5, 11),
      rnn.GRU(1, 2, bidirectional=True),
      rnn.Elman(3, 3, bias=False),
    ),
    dtype=(np.float32, jnp.bfloat16, np.float16, np.float64),
  )
  def test_round_trips_among_other_keys_in_any_order(self, name, layer, dtype):
    write, read = FORMATS[name]
    weights, prefix = weights_for(layer, dtype), "module.encoder.rnn."
    stored = write(layer, weights, prefix)
    others = {"head.weight": np.ones((2, 2)), "head/kernel": np.ones(3), "fc.W": 1, "step": "first"}
    found, flat = read(dict(reversed((stored | others).items())))
    self.assertEqual(found, layer)
    self.assert_same_bits(write(found, flat, prefix), stored)
    if name != "keras" or not isinstance(layer, rnn.LSTM):  # Keras's has only the biases' sum.
      self.assert_same_bits(flat, weights)

  def test_a_projection(self):
    layer = rnn.LSTM(4, 6, 2, bidirectional=True, proj_size=2)
    found, flat = rnn.from_torch(rnn.to_torch(layer, weights_for(layer)))
    self.assertEqual(found, layer)
    self.assert_same_bits(flat, weights_for(layer))

  def test_cells_stack_in_the_order_given(self):
    layer = rnn.Elman(3, 3, 2, nonlinearity="relu")
    stored = rnn.to_torch(layer, weights_for(layer))
    cells = {"cells": {n: {k[:-3]: x for k, x in stored.items() if k[-1] == n} for n in "10"}}
    found, flat = rnn.from_torch(cells, ["cells.0", "cells.1"], nonlinearity="relu")
    self.assertEqual(found, layer)
    self.assert_same_bits(flat, weights_for(layer))

  def test_mixed_types_are_widened(self):
    stored = rnn.to_torch(STACK, weights_for(STACK, jnp.bfloat16))
    stored["bias_hh_l0"] = stored["bias_hh_l0"].astype(np.float16)
    self.assert_same_bits(rnn.from_torch(stored)[1], np.float32(weights_for(STACK, jnp.bfloat16)))

  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_an_npz_file(self, dtype):
    path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "model.npz")
    np.savez(path, **rnn.to_torch(STACK, weights_for(STACK, dtype), "lstm."))
    self.assert_same_bits(rnn.from_torch(path)[1], weights_for(STACK, dtype))

  @parameterized.parameters(*FORMATS)
  def test_two_networks_need_a_prefix(self, name):
    write, read = FORMATS[name]
    layer = rnn.GRU(3, 3)
    both = write(layer, weights_for(layer), "model.rnn.")
    both |= write(layer, weights_for(layer, seed=1), "model.rnn_1.")
    for prefix, count in ((None, 2), ("model", 2), ("decoder", 0)):
      with self.assertRaisesRegex(ValueError, rf"fits {count}.*'model.rnn\.\w+', 'model.rnn_1\."):
        read(both, prefix)
    for seed, prefix in enumerate(("model.rnn.", "rnn_1")):
      self.assert_same_bits(read(both, prefix)[1], weights_for(layer, seed=seed))

  @parameterized.parameters(*FORMATS)
  def test_any_missing_key_or_wrong_shape_is_named(self, name):
    write, read = FORMATS[name]
    stored = write(STACK, weights_for(STACK), "rnn.")
    for key, array in stored.items():
      for damaged in ({k: x for k, x in stored.items() if k != key}, stored | {key: array[1:]}):
        with self.subTest(key), self.assertRaises(ValueError) as caught:
          read(damaged)
        self.assertIn(repr(key), str(caught.exception))

  def test_other_errors(self):
    torch, gru = rnn.to_torch(STACK, weights_for(STACK)), rnn.GRU(2, 3, reset_after=False)
    onnx = rnn.to_onnx(rnn.LSTM(2, 3), np.ones(84))
    for call, pattern in (
      (lambda: rnn.from_torch({"a": 1}), "expected keys that match .*weight.*, got 'a'"),
      (lambda: rnn.from_torch("model.pt"), "npz or .safetensors file, got 'model.pt'"),
      (lambda: rnn.from_torch(without(torch, "_l0")), "expected the key 'weight_hh_l0'"),
      (lambda: rnn.from_torch(torch | {"bias_ih_l99999999999": 0}), "the key 'weight_ih_l2'"),
      (lambda: rnn.from_torch(torch | {"bias_ih_l0": np.ones(20, "i1")}), "floating.*got int8"),
      (lambda: rnn.from_keras([np.ones(2)] * 5), "2, 3, 4 or 6 arrays, got 5"),
      (lambda: rnn.from_onnx(rnn.to_onnx(gru, np.ones(63))), "linear_before_reset: expected"),
      (lambda: rnn.from_onnx(onnx | {"P": np.ones((1, 9))}), "'P': .*no peepholes"),
      (lambda: rnn.to_torch(gru, np.ones(63)), "expected reset_after=True, as PyTorch has it"),
      (lambda: rnn.to_keras(rnn.LSTM(2, 3, proj_size=2), 0), "expected proj_size=0"),
      (lambda: rnn.to_onnx(gru, np.ones(62)), r"weights: expected .*\(63,\), got .*\(62,\)"),
    ):
      with self.subTest(pattern), self.assertRaisesRegex(ValueError, pattern):
        call()


if __name__ == "__main__":
  absltest.main()
