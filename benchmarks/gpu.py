"""cuDNN attention and recurrent layers beside JAX's own and PyTorch: python -m benchmarks.gpu.

It needs an NVIDIA GPU. A peer that is not installed, or that fails, is reported and left out.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import rnn as jax_rnn

from benchmarks import report, timing
from benchmarks.timing import OURS, Contender
from jax_ext import nn, rnn

ROUNDS = 3
QUEUED = 10  # Calls before each wait, as in a real loop. Waking the host can outlast a call.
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

  compiled = jax.jit(step if training else function)

  def run() -> Any:
    for _ in range(QUEUED):
      results = compiled(*arrays)
    return jax.block_until_ready(results)

  return Contender(run, lambda results: [jax.tree.leaves(results)[0][-1, -512:]])


def _in_torch(function: Callable[[], Any], varied: list[Any], training: bool) -> Contender:
  torch = importlib.import_module("torch")

  def run() -> Any:
    for _ in range(QUEUED):
      with torch.set_grad_enabled(training):
        output = function()
      if training:
        torch.autograd.grad(output, varied, output)
    torch.cuda.synchronize()
    return output

  return Contender(run, lambda output: [output[-1, -512:].detach().float().cpu()])


def _normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
  return jax.random.normal(jax.random.key(seed), shape)


def _tensor(array: jax.Array) -> Any:
  return importlib.import_module("torch").from_dlpack(array).clone().requires_grad_()


def attention_ways(sizes: tuple[Any, ...], training: bool) -> Ways:
  batch, length, heads, key_heads, width, causal = sizes
  shapes = [(batch, length, count, width) for count in (heads, key_heads, key_heads)]
  arrays = [_normal(seed, shape).astype(jnp.bfloat16) for seed, shape in enumerate(shapes)]

  def in_jax(module: Any, implementation: str | None) -> Contender:
    options = {"is_causal": causal, "implementation": implementation}
    return _in_jax(functools.partial(module.dot_product_attention, **options), arrays, training)

  def in_torch() -> Contender:
    attend = importlib.import_module("torch").nn.functional.scaled_dot_product_attention
    tensors = [_tensor(array.swapaxes(1, 2)) for array in arrays]
    options = {"is_causal": causal, "enable_gqa": heads != key_heads}
    return _in_torch(lambda: attend(*tensors, **options).transpose(1, 2), tensors, training)

  return {
    OURS: lambda: in_jax(nn, None),
    "jax.nn, cuDNN": lambda: in_jax(jax.nn, "cudnn"),
    "PyTorch": in_torch,
  }


def recurrent_ways(cell: str, sizes: tuple[Any, ...], training: bool) -> Ways:
  batch, steps, *widths, bidirectional = sizes
  layer = getattr(rnn, cell)(*widths, bidirectional=bidirectional)
  x = _normal(0, (batch, steps, widths[0]))
  arrays = [layer.init(jax.random.key(0)), x]

  def ours(weights: Any, x: Any) -> Any:
    return layer(weights, x)[0]

  def in_jax(weights: Any, x: Any) -> Any:
    state = jnp.zeros((widths[2] * (1 + bidirectional), batch, widths[1]))
    lengths = jnp.full(batch, steps, jnp.int32)
    return jax_rnn.lstm(x, state, state, weights, lengths, *widths, 0.0, bidirectional)[0]

  def in_torch() -> Contender:
    torch = importlib.import_module("torch")
    module = getattr(torch.nn, cell)(*widths, bidirectional=bidirectional, batch_first=True)
    parts = getattr(rnn, f"unpack_{cell.lower()}_weights")(arrays[0], *widths, bidirectional)
    for position, parameter in enumerate(module.parameters()):
      parameter.data = _tensor(parts[position % 4][position // 4])
    module, tensor = module.cuda().train(training), _tensor(x)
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
  seconds = timing.race(contenders, ROUNDS, tolerance=2**-5)
  return report.Row(name, {way: each / QUEUED for way, each in seconds.items()})


def main() -> None:
  warnings.filterwarnings("error", "jax_ext is running plain JAX")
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
