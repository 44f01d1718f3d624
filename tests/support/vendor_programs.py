"""Programs of realistic sizes for the vendors' back ends, to lower or compile but not to run."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import nn, rnn


@dataclasses.dataclass
class Program:
  function: object  # Takes an implementation and then float arrays.
  shapes: list
  targets: dict  # By implementation, the forward and the backward custom call.

  def forward(self, implementation):
    return functools.partial(self.function, implementation)

  def training_step(self, implementation):
    def step(*arrays):
      outputs, pullback = jax.vjp(self.forward(implementation), *arrays)
      return outputs, pullback(outputs)

    return step


def _attention(
  queries=512, keys=512, *, dtype=jnp.bfloat16, bias=None, biased=False, mapped=False, **options
):
  def attend(implementation, *arrays):
    function = functools.partial(nn.dot_product_attention, implementation=implementation, **options)
    return (jax.vmap(function, (0, None, None)) if mapped else function)(*arrays)

  shapes = [(3,) * mapped + (4, queries, 8, 64), *[(4, keys, 2, 64)] * 2, *[bias] * bool(bias)]
  target = "__cudnn$fmha" + "ScaleBias" * bool(bias or biased) + "Softmax"
  targets = {"cudnn": (target, target + "Backward")}
  if dtype != jnp.float16 and "return_residual" not in options:
    targets["pallas"] = ("tpu_custom_call",) * 2
  return Program(attend, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes], targets)


def _recurrent(layer, batch=8, steps=50, dtype=jnp.float32, lengths=None, miopen=True):
  def recur(implementation, x, weights):
    named = dataclasses.replace(layer, implementation=implementation)
    return named(weights, x, None, lengths, dropout_key=jax.random.key(0))[0]

  shapes = (batch, steps, layer.input_size), (layer.num_params,)
  targets = {
    name: (f"jax_ext_{name}_rnn_forward_v1", f"jax_ext_{name}_rnn_backward_v1")
    for name in ("cudnn", "miopen")[: 1 + miopen]
  }
  return Program(recur, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes], targets)


_LENGTHS = {"query_seq_lengths": [512, 0, 7, 100], "key_value_seq_lengths": [300, 5, 0, 512]}
PROGRAMS = {
  "plain": _attention(77, 333, dtype=jnp.float16),
  "causal": _attention(is_causal=True),
  "lengths_and_window": _attention(is_causal=True, local_window_size=100, **_LENGTHS),
  "window_on_both_sides": _attention(local_window_size=(100, 20), biased=True),
  "window_with_more_queries": _attention(512, 99, is_causal=True, local_window_size=9, biased=True),
  "one_pair": _attention(1, 1, biased=True),
  "mask": _attention(77, 77, mask=np.tri(77, dtype=bool).T, biased=True),
  "bias_of_each_row": _attention(bias=(4, 1, 512, 512)),
  "bias_of_each_head": _attention(bias=(8, 1, 512), is_causal=True),
  "log_sum_exp": _attention(return_residual=True),
  "shared_keys": _attention(mapped=True),
  "lstm": _recurrent(rnn.LSTM(512, 256, bidirectional=True), 256, 500),
  "projected_lstm": _recurrent(rnn.LSTM(9, 32, 2, proj_size=8), dtype=jnp.bfloat16, miopen=False),
  "ragged_gru": _recurrent(rnn.GRU(9, 32, 2, dropout=0.1), lengths=[50, 0, 3, 9, 1, 2, 50, 4]),
  "reversed_elman": _recurrent(rnn.Elman(9, 32, reverse=True, bias=False), dtype=jnp.float16),
}
