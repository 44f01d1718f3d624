"""The activations that are built on exp(x) - 1."""

import math

import jax
import jax.numpy as jnp

from jax_ext._src.nn.activations.logistic import FAR
from jax_ext._src.nn.calculus import at_least, at_most, with_derivatives
from jax_ext._src.nn.decay import decay, decay_less_one

_LIFT = 24
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


# JAX's derivative is expm1(x) + 1, which has no digits left for very negative x.
@with_derivatives(jnp.exp)
def _expm1(x: jax.Array) -> jax.Array:
  # XLA's halves x on the way, and so flushes the smallest normal numbers to 0.
  return jnp.where(jnp.abs(x) < 1e-30, x, jnp.expm1(x))


def _below_zero(x: jax.Array) -> jax.Array:
  """exp(x) - 1 there, and 0 above. Its slope shares most of the work."""
  return jnp.where(jnp.abs(x) < 1e-30, x, decay_less_one(at_most(x, 0), 1, _LIFT))


def _elu_slope(x: jax.Array, alpha: jax.Array | float) -> jax.Array:
  return jnp.where(x > 0, 1, alpha * 2.0**-_LIFT * decay(at_most(x, 0), 1, _LIFT))


@with_derivatives(_elu_slope, lambda x, _: _expm1(at_most(x, 0)))
def elu(x: jax.Array, alpha: jax.Array) -> jax.Array:
  return jnp.where(x > 0, x, alpha * _below_zero(x))


def _selu_slope(x: jax.Array) -> jax.Array:
  return jnp.where(x > 0, _SELU_SCALE, _elu_slope(x, _SELU_SCALE * _SELU_ALPHA))


@with_derivatives(_selu_slope)
def selu(x: jax.Array) -> jax.Array:
  return jnp.where(x > 0, _SELU_SCALE * x, _SELU_SCALE * _SELU_ALPHA * _below_zero(x))


def _celu_slope(x: jax.Array, alpha: jax.Array) -> jax.Array:
  # JAX halves both pieces at 0, which shows in the second derivative there.
  below = jnp.exp(jnp.minimum(x, 0) / alpha)
  return jnp.where(x == 0, 0.5 + 0.5 * below, below)


def _celu_slope_in_alpha(x: jax.Array, alpha: jax.Array) -> jax.Array:
  ratio = at_least(at_most(x, 0) / alpha, -FAR)
  return _expm1(ratio) - ratio * jnp.exp(ratio)


@with_derivatives(_celu_slope, _celu_slope_in_alpha)
def celu(x: jax.Array, alpha: jax.Array) -> jax.Array:
  ratio = x / alpha
  return jnp.where((x > 0) | (jnp.abs(ratio) < 1e-30), x, alpha * jnp.expm1(ratio))


@with_derivatives(lambda x: -_log1mexp_slope(x) * (1 + _log1mexp_slope(x)))
def _log1mexp_slope(x: jax.Array) -> jax.Array:
  return 1 / _expm1(x)


@with_derivatives(_log1mexp_slope)
def log1mexp(x: jax.Array) -> jax.Array:
  return jnp.where(x < math.log(2), jnp.log(-_expm1(-x)), jnp.log1p(-jnp.exp(-x)))
