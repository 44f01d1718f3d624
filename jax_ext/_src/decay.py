"""The exponential of a number that is not positive."""

import functools
import math

import jax
import jax.numpy as jnp

# (2^x - 1) / x for |x| <= 1/2, highest power first. A minimax fit with a relative error of 7.5e-9.
_TERMS = (1.53375804e-4, 1.33903662e-3, 9.61844251e-3, 5.55035844e-2, 0.240226492, 0.693147182)
_BIAS, _MANTISSA_BITS = 127, 23
# Added to a small whole number, this leaves its biased exponent in the lowest bits.
_EXPONENT_IN_LOW_BITS = 1.5 * 2**_MANTISSA_BITS + _BIAS


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def decay(x: jax.Array, rate: float) -> jax.Array:
  """exp(rate * x), where that is at most 1.

  In float32 this takes about two thirds of the operations of XLA's `exp`, which pays for the care
  that its callers take. It is within 1 + |rate * x| units in the last place.
  """
  if x.dtype != jnp.float32 or jax.typeof(x).weak_type:  # A bit cast would make the type strong.
    return jnp.exp(rate * x)
  power = x * (rate / math.log(2))
  power = jnp.where(power < -_BIAS, -_BIAS, power)
  whole = jax.lax.round(power, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
  fraction = power - whole
  series = _TERMS[0] * fraction + _TERMS[1]
  for term in (*_TERMS[2:], 1.0):
    series = series * fraction + term
  bits = jax.lax.bitcast_convert_type(whole + _EXPONENT_IN_LOW_BITS, jnp.int32) << _MANTISSA_BITS
  return series * jax.lax.bitcast_convert_type(bits, jnp.float32)


@decay.defjvp
def _decay_jvp(
  rate: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  result = decay(*primals, rate)
  return result, tangents[0] * (result if rate == 1 else rate * result)
