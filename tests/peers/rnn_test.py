"""The recurrent layers held to PyTorch, and trained at a large size."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import absltest, parameterized

from jax_ext import rnn
from tests.support import harness
from tests.support.recurrent_cases import sized


class RecurrentTest(harness.TestCase):
  @parameterized.product(
    (
      {"name": "LSTM", "options": {}},
      {"name": "LSTM", "options": {"proj_size": 3}},
      {"name": "GRU", "options": {}},
      {"name": "GRU", "options": {"bias": False}},
      {"name": "Elman", "options": {}},
      {"name": "Elman", "options": {"nonlinearity": "relu"}},
    ),
    bidirectional=(False, True),
    implementation=("xla", *harness.BEST),
  )
  def test_outputs_and_gradients(self, name, options, bidirectional, implementation):
    options, lengths = {**options, "bidirectional": bidirectional}, [3, 7, 1, 7]
    case = sized(getattr(rnn, name)(5, 18, 2, **options), 4, 7, lengths=np.array(lengths))
    module = getattr(torch.nn, name.replace("Elman", "RNN"))(5, 18, 2, **options)
    stored = [x for _, x in sorted(module.named_parameters(), key=lambda item: "bias" in item[0])]
    torch.nn.utils.vector_to_parameters(torch.tensor(case.arrays["weights"]), stored)
    leaves = {key: torch.tensor(x, requires_grad=True) for key, x in case.arrays.items()}
    packed = torch.nn.utils.rnn.pack_padded_sequence(leaves["x"], lengths, True, False)
    y, finals = module(packed, (leaves["h_0"], leaves["c_0"]) if name == "LSTM" else leaves["h_0"])
    outputs = [torch.nn.utils.rnn.pad_packed_sequence(y, True)[0], *jax.tree.leaves(finals)]
    torch.autograd.backward(outputs, list(map(torch.tensor, case.cotangents)))
    gradients = {key: x.grad for key, x in leaves.items()}
    gradients["weights"] = torch.cat([x.grad.ravel() for x in stored])

    actual = case.compile(implementation)()
    expected = [x.detach() for x in outputs], gradients
    for got, wanted in zip(
      *map(jax.tree.leaves, ((actual["inference"], actual["gradients"]), expected)), strict=True
    ):
      np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)

  def test_a_large_problem_trains(self):
    """Its saved values take more than 2^30 bytes. Equal rows must give equal gradients."""
    layer = rnn.LSTM(512, 256, bidirectional=True)
    weights, row = (sized(layer, 1, 500).arrays[name] for name in ("weights", "x"))
    gradients = jax.jit(jax.grad(lambda w, x: (layer(w, x)[0] ** 2).sum(), (0, 1)))
    d_weights, d_x = gradients(weights, jnp.broadcast_to(row, (256, 500, 512)))
    self.assert_close((d_weights / 256, d_x[-1:]), gradients(weights, row))


if __name__ == "__main__":
  absltest.main()
