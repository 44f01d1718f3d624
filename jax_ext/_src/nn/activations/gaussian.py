"""The exact GELU, x Φ(x), where Φ is the normal distribution function and φ its density."""

import math

import jax
import jax.numpy as jnp

from jax_ext._src.nn.calculus import with_derivatives, within
from jax_ext._src.nn.decay import decay

_FAR = 60.0  # Past this, even the square root of the density is 0 in float64.
_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)

# Φ(-a) exp(a² / 2) = t (1/2 + c1 u + c2 u² + ...), with t = 1 / (1 + a / 4) and u = 1 - t.
# A minimax fit for 0 <= a <= 14, with a relative error of 6e-8.
_TAIL_TERMS = (
  0.5,
  -1.09576612,
  1.30836195,
  -0.796935487,
  0.0677008663,
  0.195917646,
  -0.0511818397,
  -0.0544450034,
  0.0261471992,
)


def _root_bell(x: jax.Array) -> jax.Array:
  return decay(x * x, -0.25)


def _tail(x: jax.Array, factor: jax.Array | float, added: jax.Array | float) -> jax.Array:
  """factor Φ(-|x|) + added exp(-x² / 2), for |x| <= _FAR.

  In float32, `erfc` is flushed to 0 where such a product is still a normal number.
  """
  a, root = jnp.abs(x), _root_bell(x)
  if x.dtype != jnp.float32:
    return factor * 0.5 * jax.lax.erfc(a * math.sqrt(0.5)) + added * root * root
  t = 4 / (4 + a)
  u, series = 0.25 * a * t, jnp.full_like(t, _TAIL_TERMS[-1])
  for term in reversed(_TAIL_TERMS[:-1]):
    series = series * u + term
  return (factor * t * series + added) * root * root


def _curvature(x: jax.Array) -> jax.Array:
  x = within(x, _FAR)
  return _DENSITY_AT_ZERO * (2 - x * x) * _root_bell(x) * _root_bell(x)


@with_derivatives(_curvature)
def _slope(x: jax.Array) -> jax.Array:
  x = within(x, _FAR)
  below = _tail(x, 1.0, -_DENSITY_AT_ZERO * jnp.abs(x))
  return jnp.where(x >= 0, 1 - below, below)


@with_derivatives(_slope)
def exact_gelu(x: jax.Array) -> jax.Array:
  near = within(x, _FAR)
  positive = x >= 0
  tail = _tail(near, jnp.where(positive, 1, near), 0.0)
  return jnp.where(positive, x * (1 - tail), tail)
