"""bfloat16 beside our own float32 and PyTorch's bfloat16, in the forward pass."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
import torch
import tqdm

from benchmarks import attention, report, timing
from benchmarks.attention_peers import Shape
from jax_ext import nn


def _contenders(shape: Shape) -> dict[str, timing.Contender]:
  narrow = [x.astype(jnp.bfloat16) for x in shape.inputs()[:3]]
  wide = [x.astype(np.float32) for x in narrow]
  tensors = [torch.from_numpy(x).transpose(1, 2).contiguous().bfloat16() for x in wide]
  options = {"is_causal": shape.causal, "enable_gqa": shape.heads != shape.key_heads}
  ours = functools.partial(nn.dot_product_attention, is_causal=shape.causal)
  return {
    "float32": timing.jitted(ours, *wide),
    "bfloat16": timing.jitted(ours, *narrow),
    "PyTorch": timing.Contender(
      lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, **options),
      lambda output: [output.transpose(1, 2).float()],
    ),
  }


def tables(rounds: int) -> Iterator[str]:
  lines, shapes = [], [shape for shape in attention.SHAPES if shape.window is None]
  for shape in tqdm.tqdm(shapes, "bfloat16", leave=False, disable=None):
    seconds = timing.race(_contenders(shape), rounds, tolerance=2**-6)
    ratios = (f"{seconds[other] / seconds['bfloat16']:.2f}×" for other in ("float32", "PyTorch"))
    lines.append([shape.name, report.milliseconds(seconds["bfloat16"]), *ratios])
  yield report.markdown(["bfloat16, forward", "ms", "over our float32", "over PyTorch"], lines)
