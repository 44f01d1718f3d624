"""Dense layers for inference, on weights that are packed once and may be narrowed."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.dense import reference, storage
from jax_ext._src.dense.backends import cpu
from jax_ext._src.dense.problem import Problem
from jax_ext._src.dense.weights import PreparedMatrix, operands
from jax_ext._src.fused import primitives
from jax_ext._src.fused.operation import Arrays, Operation
from jax_ext._src.fused.precision import in_force
from jax_ext._src.nn.promotion import common_type, compute_type

Implementation = Literal["xla", "cpu"]
DENSE = Operation("dense", reference.multiply, (cpu.Cpu(),))


def linear(
  x: ArrayLike,
  weights: PreparedMatrix | ArrayLike,
  bias: ArrayLike | None = None,
  *,
  implementation: Implementation | None = None,
) -> jax.Array:
  """``x @ weights + bias``, summed in float32 or wider whatever the weights are stored in.

  Derivatives reach ``x`` and ``bias``. Asking for that of prepared weights raises ``TypeError``.
  They pass straight through any rounding of the activations.

  Args:
    x: ``(..., inputs)``.
    weights: from :func:`prepare_weights` or :func:`prepare_quantized`. An ordinary
      ``(inputs, outputs)`` matrix is left to XLA.
    bias: ``(outputs,)``, or None.
    implementation: None for the best on the platform, ``"cpu"`` for the CPU kernel, or ``"xla"``
      for plain JAX. One that cannot serve raises ``ValueError``.

  Returns:
    ``(..., outputs)``, in the common type of ``x``, ``bias`` and the matrix as it was given.

  Examples:
    >>> weights = nn.prepare_weights(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.float16)
    >>> nn.linear(jnp.array([1.0, 10.0]), weights, jnp.array([0.5, 0.0])).tolist()
    [31.5, 42.0]
  """
  arrays = {"x": checks.floating_array("x", x)}
  if bias is not None:
    arrays["bias"] = checks.floating_array("bias", bias)
  chosen = DENSE.implementation(implementation)
  if not isinstance(weights, PreparedMatrix):
    if implementation == "cpu":
      raise ValueError("implementation='cpu' cannot serve this call: the weights are not prepared")
    matrix = checks.floating_array("weights", weights)
    if matrix.ndim != 2:
      raise ValueError(f"weights: expected shape (inputs, outputs), got {matrix.shape}")
    _check_sizes(arrays, *matrix.shape)
    return _with_plain_weights(matrix, **arrays)
  stored = operands(weights)
  _check_sizes(arrays, *weights.shape)
  problem = Problem(
    padding=-weights.outputs % storage.WIDTH,
    precision=in_force(None),
    quantization=weights._quantization(),
    run_length=weights._run_length(),
  )
  dtype = common_type(*arrays.values(), np.zeros(0, jnp.dtype(weights.given_type)))
  return _with_prepared_weights(chosen, problem, dtype, arrays, stored)


def _check_sizes(arrays: Arrays, inputs: int, outputs: int) -> None:
  if arrays["x"].shape[-1:] != (inputs,):
    raise ValueError(f"x: expected shape (..., {inputs}), got {arrays['x'].shape}")
  if "bias" in arrays:
    checks.has_shape("bias", arrays["bias"], (outputs,), "outputs")


@jax.jit
def _with_plain_weights(
  matrix: jax.Array, x: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
  dtype = common_type(x, matrix) if bias is None else common_type(x, matrix, bias)
  y = jnp.dot(x.astype(dtype), matrix.astype(dtype), preferred_element_type=compute_type(dtype))
  if bias is not None:
    y += jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
  return y.astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _with_prepared_weights(
  chosen: str | None, problem: Problem, dtype: np.dtype, arrays: Arrays, stored: Arrays
) -> jax.Array:
  wide = {name: array.astype(compute_type(dtype)) for name, array in arrays.items()}
  if arrays["x"].dtype == dtype == jnp.bfloat16:  # Some processors multiply in this type.
    wide["x"] = arrays["x"]
    # The kernel can round the sums too, unless shards of the inputs may have to add theirs up.
    problem = dataclasses.replace(problem, rounds_y="bias" in arrays or jax.device_count() == 1)
  frozen = jax.tree.map(storage.frozen, stored)
  return primitives.run(DENSE, chosen, problem, wide | frozen)["y"].astype(dtype)
