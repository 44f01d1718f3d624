"""Attention in float32 beside PyTorch, ONNX Runtime and jax.nn."""

from collections.abc import Iterator

import tqdm

from benchmarks import attention_peers, machine, report, timing
from benchmarks.attention_peers import Shape

SHAPES = (
  Shape("bert", 8, 128, 128, 12, 12, 64),
  Shape("vit", 4, 197, 197, 12, 12, 64),
  Shape("gpt2", 1, 1024, 1024, 12, 12, 64, causal=True),
  Shape("gqa", 1, 2048, 2048, 8, 2, 128, causal=True),
  Shape("window", 1, 4096, 4096, 4, 4, 64, causal=True, window=255),
  Shape("decode", 4, 1, 4096, 32, 8, 128),
)


def measure(shape: Shape, training: bool, rounds: int) -> report.Row:
  seconds = timing.race(attention_peers.contenders(shape, training), rounds)
  limit = shape.flops(training) / machine.peak_flops()
  if shape.queries == 1 and not training:
    cache_bytes = 2 * 4 * shape.batch * shape.keys * shape.key_heads * shape.width
    limit = cache_bytes / machine.read_bandwidth()
  return report.Row(shape.name, seconds, limit, in_mean=shape.window is None)


def tables(rounds: int) -> Iterator[report.Comparison]:
  for title, training in (("forward", False), ("training step", True)):
    shapes = [shape for shape in SHAPES if shape.queries > 1 or not training]
    progress = tqdm.tqdm(shapes, f"attention, {title}", leave=False, disable=None)
    yield report.Comparison(
      f"attention, {title}", [measure(shape, training, rounds) for shape in progress]
    )
