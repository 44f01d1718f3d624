"""How far a training step raises the peak memory of a fresh process."""

import concurrent.futures
import math
import multiprocessing
import pathlib
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jax_ext
from benchmarks import report

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
from peak_memory import peak_bytes  # noqa: E402


def peak_mebibytes() -> float:
  return peak_bytes() / 2**20


def _rise(function: Callable[..., jax.Array], *shapes: tuple[int, ...]) -> float:
  def loss(operands: list[jax.Array]) -> jax.Array:
    return (function(*operands) ** 2).sum()

  jnp.zeros(()).block_until_ready()
  before = peak_mebibytes()
  operands = [jnp.full(shape, 0.01 * (i + 1)) for i, shape in enumerate(shapes)]
  jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(operands))
  return peak_mebibytes() - before


def attention_rise(length: int, relative: bool = False) -> float:
  def attend(query: jax.Array, key: jax.Array, value: jax.Array, table: jax.Array) -> jax.Array:
    options = {"relative_bias": table} if relative else {}
    return jax_ext.nn.dot_product_attention(query, key, value, is_causal=True, **options)

  return _rise(attend, *[(1, length, 8, 64)] * 3, (8, 257))


def delta_rule_overhead() -> float:
  """Beyond the inputs and their gradients."""
  shapes = [(1, 1024, 16, 128)] * 3 + [(1, 1024, 16)] * 2
  own = 2 * sum(4 * math.prod(shape) for shape in shapes) / 2**20
  return _rise(lambda *arrays: jax_ext.nn.linear_attention(*arrays)[0], *shapes) - own


def in_fresh_process(function: Callable[..., float], *arguments: object) -> float:
  # A fork server starts small. Except on Windows, a spawned child inherits this process's peak.
  context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
  with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
    return pool.submit(function, *arguments).result()


def tables(rounds: int) -> Iterator[str]:
  del rounds  # Memory does not vary as time does.
  lines = [
    [
      f"(1, {n}, 8, 64)" + ", with T5's bias" * relative,
      f"{in_fresh_process(attention_rise, n, relative):.0f}",
    ]
    for n, relative in ((4096, False), (8192, False), (8192, True), (16384, False))
  ]
  yield report.markdown(["causal training step", "rise in peak memory, MiB"], lines)
