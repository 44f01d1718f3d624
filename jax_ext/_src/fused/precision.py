"""What a call's `precision`, or JAX's default for it, asks of the matrix products."""

import jax
from jax.lax import PrecisionLike

from jax_ext._src import checks

_COARSE = {"none", "default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x"}
_COARSE |= {"tf32_tf32_f32", "bf16_bf16_f32", "bf16_bf16_bf16"}


def in_force(given: PrecisionLike) -> PrecisionLike:
  """Call this while tracing: a back end is chosen later, perhaps outside the user's context."""
  if given is None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
  return checks.precision(given)


def is_coarse(precision: PrecisionLike) -> bool:
  """Whether `jnp.dot` may round float32 inputs, as to TF32."""
  sides = precision if isinstance(precision, tuple) else (precision,)
  return all(str(getattr(side, "name", side)).lower() in _COARSE for side in sides)


def rounds_to_bfloat16(precision: PrecisionLike) -> bool:
  """Whether it asks, on every device, for products of bfloat16 operands with float32 sums."""
  return getattr(precision, "name", precision) == "BF16_BF16_F32"
