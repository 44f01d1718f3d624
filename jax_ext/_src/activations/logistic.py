"""The activations that are built on the logistic function.

Each is written in e = exp(-|x|), which neither overflows nor cancels. Both branches of each are
smooth, and `abs` differentiates as the branch `x >= 0`, so derivatives at 0 are right too.
"""

import math

import jax
import jax.numpy as jnp

from jax_ext._src.calculus import at_least, on_complex, with_derivatives, within
from jax_ext._src.decay import decay

# Past this, even the square root of exp(-|x|) is 0 in float64. It stands in for infinity.
FAR = 2000.0


def _e(x: jax.Array) -> jax.Array:
  return decay(jnp.abs(x), -1)


def _root_e(x: jax.Array) -> jax.Array:
  """For `(factor * root) * root`, which can be a normal number where e itself is flushed to 0."""
  return decay(jnp.abs(x), -0.5)


@with_derivatives(lambda x: -_tanh(0.5 * x) * _sigmoid_slope(x))
def _sigmoid_slope(x: jax.Array) -> jax.Array:
  e = _e(x)
  return e / jnp.square(1 + e)


@on_complex(jax.lax.logistic)
@with_derivatives(_sigmoid_slope)
def sigmoid(x: jax.Array) -> jax.Array:
  e = _e(x)
  return jnp.where(x >= 0, 1, e) / (1 + e)


@with_derivatives(lambda x: -2 * _tanh(x) * _tanh_slope(x))
def _tanh_slope(x: jax.Array) -> jax.Array:
  e = _e(x)
  return jnp.square(2 * e / (1 + e * e))


@with_derivatives(_tanh_slope)
def _tanh(x: jax.Array) -> jax.Array:
  return jax.lax.tanh(x)


@on_complex(jax.lax.tanh)
def tanh(x: jax.Array) -> jax.Array:
  return _tanh(x)


@on_complex(lambda x: jnp.logaddexp(x, 0))
@with_derivatives(sigmoid)
def softplus(x: jax.Array) -> jax.Array:
  return at_least(x, 0) + jnp.log1p(_e(x))


def log_sigmoid(x: jax.Array) -> jax.Array:
  return -softplus(-x)


def _gated_slope_in_gate(x: jax.Array, gate: jax.Array) -> jax.Array:
  root = _root_e(gate)
  return x * root * (root / jnp.square(1 + root * root))


@on_complex(lambda x, gate: x * jax.lax.logistic(gate))
@with_derivatives(lambda _, gate: sigmoid(gate), _gated_slope_in_gate)
def gated(x: jax.Array, gate: jax.Array) -> jax.Array:
  """x * sigmoid(gate)."""
  root = _root_e(gate)
  return jnp.where(gate >= 0, x, x * root * root) / (1 + root * root)


def _self_gated_slope(gate: jax.Array, growth: jax.Array) -> jax.Array:
  """The derivative of x * sigmoid(gate(x)), where growth is x * gate'(x)."""
  root = _root_e(gate)
  e = root * root
  top = jnp.where(gate >= 0, 1 + e + growth * e, (1 + e + growth) * root * root)
  return top / jnp.square(1 + e)


@on_complex(lambda x: gated(x, x))
@with_derivatives(lambda x: _self_gated_slope(x, within(x, FAR)))
def silu(x: jax.Array) -> jax.Array:
  return gated(at_least(x, -FAR), x)


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: jax.Array, cubic_times: int = 1) -> jax.Array:
  return x * (_GELU_LINEAR + cubic_times * _GELU_CUBIC * (x * x))


def _approximate_gelu_slope(x: jax.Array) -> jax.Array:
  x = within(x, FAR)
  return _self_gated_slope(_gelu_gate(x), _gelu_gate(x, 3))


@on_complex(lambda x: gated(x, _gelu_gate(x)))
@with_derivatives(_approximate_gelu_slope)
def approximate_gelu(x: jax.Array) -> jax.Array:
  """The tanh form, by way of 1 + tanh(u) = 2 sigmoid(2u)."""
  return gated(at_least(x, -FAR), _gelu_gate(x))


def _mish_divisor(x: jax.Array, e: jax.Array) -> jax.Array:
  """tanh(softplus(x)) is 1 + 2e over this for x >= 0, and e (e + 2) over this below."""
  return jnp.where(x >= 0, 1 + 2 * e * (1 + e), 2 + e * (2 + e))


def _mish_slope(x: jax.Array) -> jax.Array:
  x = within(x, FAR)
  root = _root_e(x)
  e = root * root
  divisor, growth = _mish_divisor(x, e), 4 * x * (1 + e)
  above = (growth - 2 * divisor) * e * e
  below = ((2 + e) * divisor + growth) * root * root
  part = jnp.where(x >= 0, above, below) / jnp.square(divisor)
  return part + jnp.where(x >= 0, 1, jnp.zeros_like(x))


@on_complex(lambda x: x * tanh(softplus(x)))
@with_derivatives(_mish_slope)
def mish(x: jax.Array) -> jax.Array:
  root = _root_e(x)
  e = root * root
  top = jnp.where(x >= 0, x * (1 + 2 * e), at_least(x, -FAR) * (2 + e) * root * root)
  return top / _mish_divisor(x, e)
