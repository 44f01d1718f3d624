"""The converters held to PyTorch and ONNX Runtime."""

import pathlib
import tempfile

import numpy as np
import onnx
import safetensors.torch
import torch
from absl.testing import absltest, parameterized

from benchmarks import onnx_peer
from jax_ext import rnn
from tests import harness

X = np.random.default_rng(0).standard_normal((3, 7, 4), np.float32)


class PyTorchTest(harness.TestCase):
  @parameterized.parameters(
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    ("GRU", {"num_layers": 3, "bias": False}),
    ("RNN", {"bidirectional": True}),
  )
  def test_modules(self, name, options):
    first, second = (getattr(torch.nn, name)(4, 6, batch_first=True, **options) for _ in range(2))
    model = torch.nn.ModuleDict({"encoder": first, "head": torch.nn.Linear(2, 2)})
    layer, weights = rnn.from_torch(dict(model.named_parameters()))
    second.load_state_dict({k: torch.tensor(x) for k, x in rnn.to_torch(layer, weights).items()})
    expected = first(torch.tensor(X))[0].detach()
    self.assert_close(layer(weights, X)[0], expected)
    self.assertTrue(torch.equal(second(torch.tensor(X))[0], expected))

  @parameterized.parameters(torch.bfloat16, torch.float16)
  def test_a_narrow_cell_from_memory_and_from_safetensors(self, dtype):
    cell = torch.nn.GRUCell(4, 6, dtype=dtype)
    path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "cell.safetensors")
    safetensors.torch.save_file(cell.state_dict(), path)
    layer, weights = rnn.from_torch(str(path))
    self.assertEqual(f"torch.{weights.dtype}", str(dtype))
    self.assert_same_bits(rnn.from_torch(cell.state_dict())[1], weights)
    self.assert_close(layer(weights, X[:, :1])[1][0], cell.float()(torch.tensor(X[:, 0])).detach())


class OnnxTest(harness.TestCase):
  @parameterized.parameters(
    ("LSTM", 4, 2, {}),
    ("GRU", 3, 1, {"linear_before_reset": 0}),
    ("GRU", 3, 2, {"linear_before_reset": 1}),
    ("RNN", 1, 1, {}),
  )
  def test_nodes(self, operator, gates, directions, attributes):
    random, rows = np.random.default_rng(1), 5 * gates
    shapes = {"W": (rows, 4), "R": (rows, 5), "B": (2 * rows,)}
    stored = {
      k: random.standard_normal((directions, *x), np.float32) / 2 for k, x in shapes.items()
    }
    way, feed = ("forward", "bidirectional")[directions - 1], {"X": X.swapaxes(0, 1).copy()}
    node = onnx.helper.make_node(
      operator, ["X", *stored], ["Y"], hidden_size=5, direction=way, **attributes
    )
    (expected,) = onnx_peer.session([node], feed, ["Y"], stored).run(None, feed)
    layer, weights = rnn.from_onnx(stored, **attributes)
    self.assert_close(layer(weights, X)[0], expected.transpose(2, 0, 1, 3).reshape(3, 7, -1))
    self.assert_same_bits(rnn.to_onnx(layer, weights), stored)


if __name__ == "__main__":
  absltest.main()
