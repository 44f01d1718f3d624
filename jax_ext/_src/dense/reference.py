"""The product with prepared weights in plain JAX. It defines what back ends must give."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ext._src.dense import rounding, storage
from jax_ext._src.dense.problem import Problem
from jax_ext._src.fused.operation import Arrays
from jax_ext._src.nn.promotion import compute_type


def matrix(problem: Problem, operands: Arrays, dtype: DTypeLike) -> jax.Array:
  inputs = operands["x"].shape[-1]
  outputs = operands["panels"].shape[-3] * storage.WIDTH - problem.padding
  return storage.Matrix(operands, problem.quantization, inputs, outputs).unpack(dtype)


def multiply(problem: Problem, operands: Arrays) -> Arrays:
  x = operands["x"].astype(compute_type(operands["x"].dtype))
  if problem.run_length:
    x = rounding.rounded(x, problem.run_length)
  y = jnp.dot(x, matrix(problem, operands, x.dtype), precision=problem.precision)
  if "bias" in operands:
    y += jax.lax.broadcast_to_rank(operands["bias"], y.ndim)
  return {"y": y.astype(operands["x"].dtype) if problem.rounds_y else y}
