"""How far a causal training step of attention raises the peak memory of a fresh process."""

import concurrent.futures
import multiprocessing
import resource
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jax_ext
from benchmarks import report


def peak_mebibytes() -> float:
  unit = 1 if sys.platform == "darwin" else 1024
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _rise(length: int) -> float:
  def loss(*operands: jax.Array) -> jax.Array:
    return (jax_ext.nn.dot_product_attention(*operands, is_causal=True) ** 2).sum()

  jnp.zeros(()).block_until_ready()
  before = peak_mebibytes()
  operands = [jnp.full((1, length, 8, 64), fill) for fill in (0.1, 0.2, 0.3)]
  jax.block_until_ready(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*operands))
  return peak_mebibytes() - before


def rise_in_fresh_process(length: int) -> float:
  # A fork server starts small. A spawned child would inherit this process's peak.
  with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
    return pool.submit(_rise, length).result()


def tables(rounds: int) -> Iterator[str]:
  del rounds  # Memory does not vary as time does.
  lines = [[f"(1, {n}, 8, 64)", f"{rise_in_fresh_process(n):.0f}"] for n in (4096, 8192, 16384)]
  yield report.markdown(["causal training step", "rise in peak memory, MiB"], lines)
