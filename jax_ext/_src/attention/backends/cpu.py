"""Attention on the CPU plugin's kernels."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.arrays import ceil_div
from jax_ext._src.attention import softmax
from jax_ext._src.attention.problem import Problem, batch_shape
from jax_ext._src.fused.cost import LANES, Estimate, Work, library_calls
from jax_ext._src.fused.cpu import CpuBackend
from jax_ext._src.fused.operation import Arrays, Request, Shapes, sum_to

_FEW_ROWS = 4  # For a key head. With no more, the kernels stream the keys, and set up less.
_SMALL_HEAD = 4096  # The most elements in its queries, outputs, keys and values.
_CHUNK = 64  # The queries in a term of the relative bias's gradient.
# With these operands, the kernels may read only a few of the keys.
_SKIPPING = {"key_lengths", "key_starts", "query_offsets", "page_table"}
# The kernel for small heads takes these.
_SIMPLE = {
  *("query", "key", "value", "bias", "mask", "left_windows", "right_windows"),
  *("query_lengths", "query_offsets", "key_lengths", "key_starts"),
}


class Cpu(CpuBackend[Problem]):
  targets = "jax_ext_attention_forward_v1", "jax_ext_attention_backward_v1"
  residuals = staticmethod(softmax.residuals)

  def estimate(self, request: Request[Problem]) -> Estimate:
    """It leaves out the products, in which the kernels are never behind."""
    operands = request.example
    *batch, queries, heads, width = operands["query"].shape
    keys, key_heads = request.problem.key_count(operands), operands["key"].shape[-2]
    examples = request.examples * math.prod(batch)
    rows, groups = examples * queries * heads, examples * key_heads
    # Small heads share vectors, and so their set-up. Calls on many examples are priced so too,
    # which keeps the larger ones from the memory that plain JAX would take.
    is_small = 2 * width * (queries * heads + keys * key_heads) <= _SMALL_HEAD * key_heads
    is_simple = operands.keys() <= _SIMPLE and request.problem.soft_cap is None
    fills_lanes = examples >= LANES // 2 or (is_small and is_simple and groups >= LANES)
    setups = groups / LANES if fills_lanes else groups
    setup = Work(tasks=3 if queries * heads <= _FEW_ROWS * key_heads else 15)
    reads_all = not _SKIPPING & operands.keys() and request.problem.right_window is None
    each_key = Work(vectors=8 if request.gradients else 5) if reads_all else Work()
    arrays = Work(bytes=2 * 4 * width * (rows + groups * keys))
    kernel = {
      "the call": Work(calls=2 if request.gradients else 1),
      "setting up each head": setups * setup,
      "a softmax for each query": rows * Work(vectors=20),
      "a whole vector for each key, with few and narrow queries": setups * keys * each_key,
      "reading the arrays": arrays,
    }
    largest = 4 * max(rows * width, groups * keys * width, rows * keys)
    is_bare = len(operands) == 3 and request.problem.left_window is None and reads_all
    # Tiny arrays help plain JAX only to beat two kernel calls, and only with no mask to guard.
    calls = library_calls(4, largest) if is_bare and request.gradients else Work(handoffs=4)
    plain = calls + Work(vectors=1.5 * rows * keys) + arrays
    if keys > 1:  # Otherwise XLA drops the softmax and the transposes.
      plain += groups * Work(tasks=6) + rows * Work(vectors=25) + 3 * arrays
    if {"mask", "bias"} & operands.keys():  # It takes another pass over the logits.
      plain += Work(handoffs=1, vectors=0.5 * rows * keys)
    return Estimate(kernel, plain)

  def scratch_bytes(self, problem: Problem, operands: Shapes, backward: bool) -> int:
    # The kernels size their blocks to a second-level cache, whatever the problem.
    return (os.cpu_count() or 1) * ((1 << 20) if backward else (1 << 19))

  def attributes(self, problem: Problem) -> dict[str, object]:
    reals = {
      "scale": problem.scale,
      "gain": problem.gain,
      "soft_cap": problem.soft_cap,
      "dropout_rate": problem.dropout_rate,
    }
    integers = {
      "left_window": problem.left_window,
      "right_window": problem.right_window,
      "page_size": problem.page_size,
    }
    return {
      **{name: np.float64(value) for name, value in reals.items() if value is not None},
      **{name: np.int64(value) for name, value in integers.items() if value is not None},
    }

  def backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    return softmax.with_row_gradients(self._backward, problem, arrays, results)

  def _backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    if "d_output" not in arrays:
      arrays = {**arrays, "d_output": jnp.zeros_like(arrays["output"])}
    # The kernel gives terms of these two gradients, so that no two tasks add to one number.
    asked, (queries, heads) = dict(results), arrays["row_sum"].shape[-2:]
    batch = batch_shape(arrays)
    if (slopes := asked.pop("d_slopes", None)) is not None:
      asked["d_row_slopes"] = jax.ShapeDtypeStruct((*batch, queries, heads, 1), slopes.dtype)
    if (table := asked.pop("d_relative_bias", None)) is not None:
      shape = *batch, ceil_div(queries, _CHUNK), *table.shape[-2:]
      asked["d_relative_terms"] = jax.ShapeDtypeStruct(shape, table.dtype)
    gradients = super().backward(problem, arrays, asked)
    if slopes is not None:
      gradients["d_slopes"] = sum_to(gradients.pop("d_row_slopes").sum((-3, -1)), slopes.shape)
    if table is not None:
      gradients["d_relative_bias"] = sum_to(gradients.pop("d_relative_terms").sum(-3), table.shape)
    return gradients
