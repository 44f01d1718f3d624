"""The activations that need only arithmetic. Their derivatives at kinks are JAX's."""

import jax
import jax.numpy as jnp

from jax_ext._src.nn.calculus import at_least, at_most, with_derivatives, within


def _pass_where(inside: jax.Array, tangent: jax.Array) -> jax.Array:
  """A selection, not a product with 0, so that a flat piece stops NaN and infinity too."""
  return jnp.where(inside, tangent, jnp.zeros_like(tangent))


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
  return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, _, x: _pass_where(x > 0, tangent))


@jax.custom_jvp
def relu6(x: jax.Array) -> jax.Array:
  return at_most(at_least(x, 0), 6)


relu6.defjvps(lambda tangent, _, x: _pass_where((x > 0) & (x < 6), tangent))


def leaky_relu(x: jax.Array, slope: jax.Array) -> jax.Array:
  flat = (x >= 0) | ((slope == 0) & (x == -jnp.inf))
  return jnp.where(x >= 0, x, slope * jnp.where(flat, 0, x))


def hard_tanh(x: jax.Array) -> jax.Array:
  if jnp.issubdtype(x.dtype, jnp.unsignedinteger) or x.dtype == bool:
    return at_most(x, 1)
  return within(x, 1)


@jax.custom_jvp
def hard_sigmoid(x: jax.Array) -> jax.Array:
  return (within(x, 3) + 3) / 6


hard_sigmoid.defjvps(lambda tangent, _, x: _pass_where(jnp.abs(x) < 3, tangent / 6))


@with_derivatives(lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) / 3)))
def hard_silu(x: jax.Array) -> jax.Array:
  return at_least(x, -3) * hard_sigmoid(x)


def sparse_sigmoid(x: jax.Array) -> jax.Array:
  return (jnp.clip(x, -1, 1) + 1) / 2


@with_derivatives(lambda x: jnp.where(x <= -1, 0, jnp.where(x >= 1, 1, (x + 1) / 2)))
def sparse_plus(x: jax.Array) -> jax.Array:
  return jnp.where(x >= 1, x, jnp.square(at_least(x, -1) + 1) / 4)


@with_derivatives(lambda x: jnp.square(1 / (1 + jnp.abs(x))))
def _real_soft_sign(x: jax.Array) -> jax.Array:
  x = within(x, 1e30)
  return x / (1 + jnp.abs(x))


def soft_sign(x: jax.Array) -> jax.Array:
  return x / (1 + jnp.abs(x)).astype(x.dtype) if jnp.iscomplexobj(x) else _real_soft_sign(x)


def _over_root(x: jax.Array, b: jax.Array) -> jax.Array:
  """1 / sqrt(x² + b), for derivatives that have underflowed long before the square overflows."""
  return jax.lax.rsqrt(jnp.square(within(x, float(jnp.finfo(x.dtype).max) ** 0.5 / 2)) + b)


@with_derivatives(
  lambda x, b: b / 2 * _over_root(x, b) ** 3,
  lambda x, b: -within(x, float(jnp.finfo(x.dtype).max)) * _over_root(x, b) ** 3 / 4,
)
def _squareplus_slope(x: jax.Array, b: jax.Array) -> jax.Array:
  square = x * x + b
  below = b / 2 / (square + jnp.abs(x) * jnp.sqrt(square))
  return jnp.where(x >= 0, 1 - below, below)


@with_derivatives(_squareplus_slope, lambda x, b: 0.25 / jnp.hypot(x, jnp.sqrt(b)))
def squareplus(x: jax.Array, b: jax.Array) -> jax.Array:
  # The values at x and -x multiply to b / 4, and the larger has no cancellation.
  square, size = x * x + b, jnp.abs(x)
  larger = jnp.where(square == jnp.inf, size, (jnp.sqrt(square) + size) / 2)
  return jnp.where(x >= 0, larger, b / 4 / larger)
