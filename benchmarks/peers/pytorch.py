"""The workloads in PyTorch."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jax.typing import ArrayLike
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from benchmarks.timing import Contender
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.linear_recurrence import Convolution, LinearRecurrence
from benchmarks.workloads.recurrent import Recurrent

Tensor = torch.Tensor


def _tensor(array: np.ndarray, dtype: str) -> Tensor:
  """By way of float32, because PyTorch does not know NumPy's bfloat16."""
  return torch.from_numpy(array.astype(np.float32, copy=False)).to(getattr(torch, dtype))


def _attention(workload: Attention, inputs: Sequence[np.ndarray]) -> Contender:
  def heads_first(array: np.ndarray) -> Tensor:
    return _tensor(array, workload.dtype).transpose(1, 2).contiguous()

  *operands, cotangent = map(heads_first, inputs)
  for operand in operands:
    operand.requires_grad_(workload.training)
  mask = None
  if workload.window is not None:
    mask = torch.where(torch.from_numpy(workload.visible()), 0.0, -torch.inf)

  def run() -> list[Tensor]:
    output = torch.nn.functional.scaled_dot_product_attention(
      *operands,
      attn_mask=mask,
      is_causal=workload.causal and mask is None,
      enable_gqa=workload.heads != workload.key_heads,
    )
    gradients = torch.autograd.grad(output, operands, cotangent) if workload.training else ()
    return [output, *gradients]

  return Contender(run, lambda results: [x.detach().transpose(1, 2).float() for x in results])


def attention(workload: Attention) -> list[Contender]:
  query, *others = inputs = workload.inputs()
  ways = [_attention(workload, inputs)]
  if workload.queries == 1 and workload.heads != workload.key_heads and not workload.training:
    # With a group's heads passed as the queries of one head, PyTorch reads each key once.
    groups = query.reshape(workload.batch, workload.key_heads, -1, workload.width).swapaxes(1, 2)
    folded = _attention(dataclasses.replace(workload, heads=workload.key_heads), [groups, *others])
    ways.append(Contender(folded.run, lambda results: [results[0].reshape(query.shape).float()]))
  return ways


def recurrent(workload: Recurrent) -> list[Contender]:
  inputs, training = workload.inputs(), workload.training
  module = getattr(torch.nn, workload.cell)(*workload.sizes, bidirectional=workload.bidirectional)
  parameters = list(module.requires_grad_(training).train(training).parameters())
  parts = workload.unpack(inputs.weights)
  for position, parameter in enumerate(parameters):
    layer, kind = divmod(position, len(parts))
    parameter.data = _tensor(parts[kind][layer], workload.dtype)

  def time_major(array: np.ndarray) -> Tensor | PackedSequence:
    tensor = _tensor(array, workload.dtype).transpose(0, 1).contiguous()
    if not workload.ragged:
      return tensor
    return pack_padded_sequence(tensor, inputs.lengths.tolist(), enforce_sorted=False)

  def elements(value: Tensor | PackedSequence) -> Tensor:
    return value.data if workload.ragged else value

  x, cotangent = time_major(inputs.x), elements(time_major(inputs.cotangent))
  varied = [elements(x).requires_grad_(training), *parameters]
  states = tuple(_tensor(state, workload.dtype) for state in inputs.states)

  def run() -> list[Tensor]:
    y = elements(module(x, states if workload.cell == "LSTM" else states[0])[0])
    return [y, *torch.autograd.grad(y, varied, cotangent)] if training else [y]

  def batch_major(tensor: Tensor) -> Tensor:
    if workload.ragged:
      tensor = pad_packed_sequence(x._replace(data=tensor))[0]
    return tensor.detach().transpose(0, 1).float()

  def arrays(results: list[Tensor]) -> list[Tensor | ArrayLike]:
    if not training:
      return [batch_major(results[0])]
    y, x_gradient, *others = results
    gradients = [gradient.float().numpy() for gradient in others]
    by_kind = [dict(enumerate(gradients[kind :: len(parts)])) for kind in range(len(parts))]
    return [batch_major(y), batch_major(x_gradient), workload.pack(by_kind)]

  return [Contender(run, arrays)]


def _from_transformers(kind: str) -> Callable[..., Tensor]:
  # These take seconds to import, and only one suite needs them.
  from transformers.models.mamba.modeling_mamba import mamba_selective_scan
  from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
  from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

  def delta(*arrays: Tensor) -> Tensor:
    return torch_chunk_gated_delta_rule(*arrays)[0]

  def ssd(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    # Its step sizes scale the values too, so they are taken out again.
    rates, scale = -torch.ones(value.shape[2]), query.shape[-1] ** -0.5
    steps = 1e-30 - log_decay
    return mamba2_chunk_scan(value / steps[..., None], steps, rates, key, query * scale, 64)

  def selective(x: Tensor, step_sizes: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return mamba_selective_scan(x.mT, step_sizes.mT, a, b.mT, c.mT).mT

  return {"delta": delta, "ssd": ssd, "selective": selective}[kind]


def linear_recurrence(workload: LinearRecurrence) -> list[Contender]:
  # The cost of training the selective scan grows as the square of the steps.
  too_slow = workload.kind == "selective" and workload.training and workload.steps > 100
  if workload.kind == "diagonal" or too_slow:
    return []
  function, (arrays, cotangent) = _from_transformers(workload.kind), workload.inputs()
  operands = [torch.tensor(array, requires_grad=workload.training) for array in arrays]

  def run() -> list[Tensor]:
    y = function(*operands)
    if cotangent is None:
      return [y]
    return [y.detach(), *torch.autograd.grad(y, operands, torch.from_numpy(cotangent))]

  # The gradient of Mamba-2's decay loses digits to the division above, so only the output is held.
  return [Contender(run, checks_gradients=False)]


def convolution(workload: Convolution) -> list[Contender]:
  x, weights = workload.inputs()
  operands = [
    torch.tensor(array.copy(), requires_grad=workload.training)
    for array in (x.mT, weights.T[:, None])
  ]
  padding = workload.taps - 1

  def run() -> list[Tensor]:
    y = torch.nn.functional.conv1d(*operands, padding=padding, groups=workload.channels)
    y = y[..., :-padding]
    gradients = torch.autograd.grad(y, operands, operands[0].detach()) if workload.training else ()
    return [y.detach(), *gradients]

  def channels_last(results: list[Tensor]) -> list[Tensor]:
    if not workload.training:
      return [results[0].mT]
    y, x_gradient, weight_gradient = results
    return [y.mT, x_gradient.mT, weight_gradient[:, 0].T]

  return [Contender(run, channels_last)]


def dense(workload: Dense) -> list[Contender]:
  """With the matrix stored by inputs, and by outputs."""
  x, matrix, bias = (_tensor(array, workload.dtype).clone() for array in workload.inputs())
  by_outputs = matrix.T.contiguous()
  return [
    Contender(lambda: torch.addmm(bias, x, matrix), lambda y: [y.float()]),
    Contender(lambda: torch.nn.functional.linear(x, by_outputs, bias), lambda y: [y.float()]),
  ]
