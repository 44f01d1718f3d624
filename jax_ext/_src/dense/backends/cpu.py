"""Products with prepared weights on the CPU plugin's kernel."""

import math

import jax
import jax.numpy as jnp

from jax_ext._src.dense import reference, storage
from jax_ext._src.dense.problem import Problem
from jax_ext._src.fused.cpu import CpuBackend
from jax_ext._src.fused.operation import Arrays, Shapes, sum_to
from jax_ext._src.nn.promotion import compute_type


def _mapped_axes(arrays: Arrays) -> int:
  """How many leading axes `vmap` has added, before the three of the panels."""
  return arrays["panels"].ndim - 3


class Cpu(CpuBackend):
  targets = ("jax_ext_dense_forward_v1",)
  types = "float32", "bfloat16", "float16"

  def attributes(self, problem: Problem) -> dict[str, object]:
    return storage.attributes(problem.quantization, rounds=bool(problem.run_length))

  def forward(self, problem: Problem, operands: Arrays, results: Shapes) -> Arrays:
    # Mapped axes that share the weights join the rows, so that the weights are read once.
    x, y = operands["x"], results["y"]
    weights = {name: array for name, array in operands.items() if name != "x"}
    mapped = kept = _mapped_axes(operands)
    while kept and all(array.shape[kept - 1] == 1 for array in weights.values()):
      kept -= 1
    arrays = {name: array.squeeze(range(kept, mapped)) for name, array in weights.items()}
    rows = math.prod(x.shape[kept:-1])
    arrays["x"] = x.reshape(*x.shape[:kept], rows, x.shape[-1])
    folded = {"y": jax.ShapeDtypeStruct((*y.shape[:kept], rows, y.shape[-1]), y.dtype)}
    return {"y": super().forward(problem, arrays, folded)["y"].reshape(y.shape)}

  def backward(self, problem: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    """Prepared weights are for inference, so this unpacks them and leaves the product to XLA."""
    d_y, mapped = arrays["d_y"].astype(compute_type(arrays["x"].dtype)), _mapped_axes(arrays)
    sizes = jnp.broadcast_shapes(*(array.shape[:mapped] for array in arrays.values()))
    inner = d_y.shape[mapped:-1]
    rows = d_y.reshape(*d_y.shape[:mapped], math.prod(inner), d_y.shape[-1])
    # With such an `x`, the cotangent has come from bfloat16 too, so this rounds nothing.
    is_narrow = arrays["x"].dtype == arrays["panels"].dtype == jnp.bfloat16
    dtype = arrays["x"].dtype if is_narrow else d_y.dtype
    d_x = jnp.matmul(
      rows.astype(dtype),
      reference.matrix(problem, arrays, dtype).mT,
      precision=problem.precision,
      preferred_element_type=d_y.dtype,
    )
    gradients = {
      "d_x": d_x.reshape(*d_x.shape[:mapped], *inner, d_x.shape[-1]),
      "d_bias": rows.sum(-2),
    }
    return {
      name: sum_to(jnp.broadcast_to(gradients[name], (*sizes, *like.shape[mapped:])), like.shape)
      for name, like in results.items()
    }
