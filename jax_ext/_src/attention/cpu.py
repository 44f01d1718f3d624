"""Attention on the CPU plugin's kernels."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.attention import softmax
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, CpuBackend, Shapes, sum_to


class Cpu(CpuBackend):
  forward_target = "jax_ext_attention_forward_v1"
  backward_target = "jax_ext_attention_backward_v1"

  def scratch_bytes(self, operation: Problem, operands: Shapes, backward: bool) -> int:
    # The kernels size their blocks to a second-level cache, whatever the problem.
    return (os.cpu_count() or 1) * ((1 << 20) if backward else (1 << 19))

  def attributes(self, operation: Problem) -> dict[str, Any]:
    kinds = {
      **dict.fromkeys(("scale", "gain", "soft_cap", "dropout_rate"), np.float64),
      **dict.fromkeys(("left_window", "right_window", "page_size"), np.int64),
    }
    values = {name: getattr(operation, name) for name in kinds}
    return {name: kinds[name](value) for name, value in values.items() if value is not None}

  def backward(self, operation: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    return softmax.with_sink_gradient(self._backward, operation, arrays, results)

  def _backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    if "d_output" not in arrays:
      arrays = {**arrays, "d_output": jnp.zeros_like(arrays["output"])}
    asked = dict(results)
    if (slopes := asked.pop("d_slopes", None)) is not None:
      rows = jnp.broadcast_shapes(*(x.shape[: len(slopes.shape) - 1] for x in arrays.values()))
      asked["d_row_slopes"] = jax.ShapeDtypeStruct(
        (*rows, *arrays["row_sum"].shape[-2:], 1), slopes.dtype
      )
    gradients = super().backward(problem, arrays, asked)
    if slopes is not None:
      gradients["d_slopes"] = sum_to(gradients.pop("d_row_slopes").sum((-3, -1)), slopes.shape)
    return gradients
