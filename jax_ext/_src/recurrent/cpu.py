"""The recurrent layers on the CPU plugin's kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.operation import Arrays, CpuBackend, Shapes, sum_to
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent.problem import Problem


class Cpu(CpuBackend):
  forward_target = "jax_ext_rnn_forward_v1"
  backward_target = "jax_ext_rnn_backward_v1"

  def scratch_bytes(self, operation: Problem, operands: Shapes, backward: bool) -> int:
    layout, (batch, steps, _) = operation.layout, operands["x"].shape
    packed = max(layout.one_layer(layer).size for layer in range(layout.num_layers))
    between = min(layout.num_layers - 1, 2) * layout.output_size
    gates = (layout.gates + 1) * layout.hidden_size if backward else 0
    elements = packed + batch * steps * layout.directions * (between + gates)
    return elements * compute_type(operation.dtype).itemsize

  def attributes(self, operation: Problem) -> dict[str, Any]:
    layout = operation.layout
    return {
      "cell": operation.cell.name,
      "layers": np.int64(layout.num_layers),
      "units": np.int64(layout.hidden_size),
      "projection": np.int64(layout.proj_size),
      "bidirectional": layout.bidirectional,
      "reverse": operation.reverse,
      "biases": layout.bias,
    }

  def backward(self, operation: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    # The kernel sums only the weights' gradient over mapped axes. The others are no larger than
    # what it has saved.
    count = arrays["x"].ndim - 3
    mapped = jnp.broadcast_shapes(*(array.shape[:count] for array in arrays.values()))
    whole = {
      name: shape
      if name == "d_weights"
      else jax.ShapeDtypeStruct(mapped + shape.shape[count:], shape.dtype)
      for name, shape in results.items()
    }
    gradients = super().backward(operation, arrays, whole)
    return {name: sum_to(gradients[name], shape.shape) for name, shape in results.items()}
