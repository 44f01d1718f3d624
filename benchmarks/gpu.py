"""cuDNN attention and recurrent layers beside JAX's own and PyTorch: python -m benchmarks.gpu.

It needs an NVIDIA GPU. A peer that is not installed, or that fails, is reported and left out.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import rnn as jax_rnn

from benchmarks import report, timing
from benchmarks.timing import OURS, Contender
from jax_ext import nn, rnn

ROUNDS = 3
# Batch, length, heads, key heads, width, and whether it is causal.
ATTENTION = {
  "bert": (32, 512, 12, 12, 64, False),
  "gpt2": (8, 1024, 12, 12, 64, True),
  "gqa": (2, 8192, 32, 8, 128, True),
}
# Batch, steps, inputs, hidden units, layers, and whether it is bidirectional.
RECURRENT = {
  "small": (32, 100, 32, 64, 2, False),
  "tagger": (64, 128, 256, 256, 2, True),
  "large": (256, 500, 512, 256, 1, True),
}
Ways = dict[str, Callable[[], Contender]]


def _in_jax(function: Callable[..., Any], arrays: list[Any], training: bool) -> Contender:
  def step(*arrays: Any) -> Any:
    output, pullback = jax.vjp(function, *arrays)
    return output, pullback(output)

  run = timing.jitted(step if training else function, *arrays).run
  return Contender(run, lambda results: [jax.tree.leaves(results)[0].astype(jnp.float32)])


def _in_torch(function: Callable[[], Any], varied: list[Any], training: bool) -> Contender:
  torch = importlib.import_module("torch")

  def run() -> Any:
    with torch.set_grad_enabled(training):
      output = function()
    if training:
      torch.autograd.grad(output, varied, output)
    if output.is_cuda:
      torch.cuda.synchronize()
    return output

  return Contender(run, lambda output: [output.detach().float().cpu()])


def _tensor(array: Any, device: str) -> Any:
  torch = importlib.import_module("torch")
  dtype = getattr(torch, str(array.dtype))
  return torch.tensor(np.asarray(array, np.float32), dtype=dtype, device=device).requires_grad_()


def attention_ways(sizes: tuple[Any, ...], training: bool, device: str = "cuda") -> Ways:
  batch, length, heads, key_heads, width, causal = sizes
  random = np.random.default_rng(0)
  shapes = [(batch, length, count, width) for count in (heads, key_heads, key_heads)]
  arrays = [random.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes]

  def in_jax(module: Any, implementation: str | None) -> Contender:
    options = {"is_causal": causal, "implementation": implementation}
    return _in_jax(functools.partial(module.dot_product_attention, **options), arrays, training)

  def in_torch() -> Contender:
    attend = importlib.import_module("torch").nn.functional.scaled_dot_product_attention
    tensors = [_tensor(array.swapaxes(1, 2), device) for array in arrays]
    options = {"is_causal": causal, "enable_gqa": heads != key_heads}
    return _in_torch(lambda: attend(*tensors, **options).transpose(1, 2), tensors, training)

  return {
    OURS: lambda: in_jax(nn, "cudnn"),
    "jax.nn, cuDNN": lambda: in_jax(jax.nn, "cudnn"),
    "PyTorch": in_torch,
  }


def recurrent_ways(cell: str, sizes: tuple[Any, ...], training: bool, device: str = "cuda") -> Ways:
  batch, steps, *widths, bidirectional = sizes
  layer = getattr(rnn, cell)(*widths, bidirectional=bidirectional)
  x = np.random.default_rng(0).standard_normal((batch, steps, widths[0]), np.float32)
  arrays = [layer.init(jax.random.key(0)), x]

  def ours(weights: Any, x: Any) -> Any:
    return dataclasses.replace(layer, implementation="cudnn")(weights, x)[0]

  def in_jax(weights: Any, x: Any) -> Any:
    state = jnp.zeros((widths[2] * (1 + bidirectional), batch, widths[1]))
    lengths = jnp.full(batch, steps, jnp.int32)
    return jax_rnn.lstm(x, state, state, weights, lengths, *widths, 0.0, bidirectional)[0]

  def in_torch() -> Contender:
    torch = importlib.import_module("torch")
    module = getattr(torch.nn, cell)(*widths, bidirectional=bidirectional, batch_first=True)
    parts = getattr(rnn, f"unpack_{cell.lower()}_weights")(arrays[0], *widths, bidirectional)
    for position, parameter in enumerate(module.parameters()):
      parameter.data = _tensor(parts[position % 4][position // 4], "cpu")
    module, tensor = module.to(device).train(training), _tensor(x, device)
    return _in_torch(lambda: module(tensor)[0], [tensor, *module.parameters()], training)

  ways: Ways = {OURS: lambda: _in_jax(ours, arrays, training), "PyTorch": in_torch}
  if cell == "LSTM":
    ways["jax.experimental.rnn"] = lambda: _in_jax(in_jax, arrays, training)
  return ways


def measure(name: str, ways: Ways) -> report.Row:
  contenders = {}
  for way, make in ways.items():
    try:
      contender = make()
      contender.run()
      contenders[way] = contender
    except Exception as error:
      if way == OURS:
        raise
      print(f"{name}: {way} is left out: {str(error)[:200]}", flush=True)
  # Everyone runs in bfloat16 or TF32.
  return report.Row(name, timing.race(contenders, ROUNDS, tolerance=2**-5))


def main() -> None:
  print(f"{jax.devices('cuda')[0].device_kind}, jax {jax.__version__}.\n", flush=True)
  for stage, training in (("forward", False), ("training step", True)):
    rows = [measure(name, attention_ways(sizes, training)) for name, sizes in ATTENTION.items()]
    print(report.Comparison(f"attention, bfloat16, {stage}", rows), end="\n\n", flush=True)
    for cell in ("LSTM", "GRU"):
      ways = {name: recurrent_ways(cell, sizes, training) for name, sizes in RECURRENT.items()}
      rows = [measure(name, each) for name, each in ways.items()]
      print(report.Comparison(f"{cell}, float32, {stage}", rows), end="\n\n", flush=True)


if __name__ == "__main__":
  main()
