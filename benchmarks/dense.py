"""`nn.linear` on prepared weights, beside float32 in XLA and PyTorch and int8 in ONNX Runtime."""

import random
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
import onnx
import torch
import tqdm

from benchmarks import machine, onnx_peer, report, timing
from benchmarks.timing import Contender
from jax_ext import nn

STORAGES = "float32", "bfloat16", "int8"
NAMED = (1, 576, 49152), (1, 4096, 4096), (8, 4096, 4096), (64, 576, 1536), (1024, 1536, 576)
_GROUP = 128  # Of inputs, to one scale of ONNX Runtime's.


def shapes() -> list[tuple[int, int, int]]:
  """Rows, inputs and outputs."""
  pick = random.Random(0).choice
  widths = 37, 100, 250, 576, 777, 1024, 1999, 3072
  rows = 1, 2, 3, 5, 7, 12, 17, 33, 100, 257, 511, 1024
  return [*NAMED, *((each, pick(widths), pick(widths)) for each in rows)]


def _in_onnx(x: np.ndarray, matrix: np.ndarray, bias: np.ndarray, level: int) -> Contender:
  """At accuracy level 1 it multiplies in float32, and at 4 it rounds `x` to 8 bits too."""
  inputs, outputs = matrix.shape
  groups = np.pad(matrix.T, ((0, 0), (0, -inputs % _GROUP))).reshape(outputs, -1, _GROUP)
  scales = np.abs(groups).max(2) / 127
  steps = (np.round(groups / scales[..., None]) + 128).astype(np.uint8)
  sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _GROUP, "accuracy_level": level}
  names = ["x", "w", "scales", "", "", "bias"]
  node = onnx.helper.make_node("MatMulNBits", names, ["y"], domain="com.microsoft", **sizes)
  session = onnx_peer.session([node], {"x": x}, ["y"], {"w": steps, "scales": scales, "bias": bias})
  return Contender(lambda: session.run(None, {"x": x}))


def measure(rows: int, inputs: int, outputs: int, rounds: int) -> list[str]:
  draw = np.random.default_rng(0).standard_normal
  x, matrix, bias = (draw(s, np.float32) for s in ((rows, inputs), (inputs, outputs), outputs))
  tensors = [torch.tensor(array) for array in (x, matrix, matrix.T.copy(), bias)]
  peers = {
    "XLA/by inputs": timing.jitted(lambda x, w, b: x @ w + b, x, matrix, bias),
    "XLA/by outputs": timing.jitted(lambda x, w, b: jnp.inner(x, w) + b, x, matrix.T.copy(), bias),
    "PyTorch/by inputs": Contender(lambda: torch.addmm(tensors[3], *tensors[:2])),
    "PyTorch/by outputs": Contender(lambda: torch.nn.functional.linear(tensors[0], *tensors[2:])),
  }
  ours = {s: timing.jitted(nn.linear, x, nn.prepare_weights(matrix, s), bias) for s in STORAGES}
  timing.check_agreement(peers | {"ours": ours["float32"]}, 1e-4)
  theirs = {f"level {level}": _in_onnx(x, matrix, bias, level) for level in (1, 4)}
  seconds = timing.race(peers | ours | theirs, rounds, 0.05)
  fastest = min(peers, key=seconds.__getitem__)
  limit = max(
    2 * rows * matrix.size / machine.peak_flops(), matrix.nbytes / machine.read_bandwidth()
  )
  in_cache = matrix.nbytes < 2**26 and rows < 32  # Neither limit says much there.
  return [
    f"{rows} × {inputs} × {outputs}",
    f"{report.milliseconds(seconds[fastest])}, {fastest.partition('/')[0]}",
    *(f"{seconds[fastest] / seconds[name]:.2f}×" for name in (*ours, *theirs)),
    "" if in_cache else f"{limit / seconds['float32']:.0%}",
  ]


def tables(rounds: int) -> Iterator[str]:
  header = ["rows × inputs × outputs", "fastest float32 peer, ms", *STORAGES]
  header += ["ONNX Runtime, int8 weights", "and int8 activations", "float32, of limit"]
  progress = tqdm.tqdm(shapes(), "dense", leave=False, disable=None)
  yield report.markdown(header, [measure(*shape, rounds) for shape in progress])
