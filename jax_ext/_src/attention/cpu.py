"""Attention on the CPU plugin's kernels."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, CpuBackend, Shapes


class Cpu(CpuBackend):
  forward_target = "jax_ext_attention_forward_v1"
  backward_target = "jax_ext_attention_backward_v1"

  def attributes(self, operation: Problem) -> dict[str, Any]:
    windows = {"left_window": operation.left_window, "right_window": operation.right_window}
    return {
      "scale": np.float64(operation.scale),
      "gain": np.float64(operation.gain),
      **{name: np.int64(size) for name, size in windows.items() if size is not None},
    }

  def backward(self, operation: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    if "d_output" not in arrays:
      arrays = {**arrays, "d_output": jnp.zeros_like(arrays["output"])}
    return super().backward(operation, arrays, results)
