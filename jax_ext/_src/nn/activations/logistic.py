"""The activations that are built on the logistic function.

Each is written in e = exp(-|x|), which neither overflows nor cancels. Both branches of each are
smooth, and `abs` differentiates as the branch `x >= 0`, so derivatives at 0 are right too.
"""

import math

import jax
import jax.numpy as jnp

from jax_ext._src.nn.calculus import (
  Formula,
  at_least,
  on_complex,
  traced_beside,
  with_derivatives,
  within,
)
from jax_ext._src.nn.decay import decay, decay_less_one

# Past this, even the square root of exp(-|x|) is 0 in float64. It stands in for infinity.
FAR = 2000.0


def _e(x: jax.Array) -> jax.Array:
  return decay(jnp.abs(x), -1)


def _root_e(x: jax.Array) -> jax.Array:
  """For `(factor * root) * root`, which can be a normal number where e itself is flushed to 0."""
  return decay(jnp.abs(x), -0.5)


def _share(e: jax.Array) -> jax.Array:
  """The one division, which a value and its derivatives have in common."""
  return 1 / (1 + e)


def _with_sign_of(x: jax.Array, size: jax.Array) -> jax.Array:
  return jnp.where(x >= 0, size, -size)


def _share_from_value(x: jax.Array) -> jax.Array:
  return jnp.where(x >= 0, sigmoid(x), 1 - sigmoid(x))


def _sigmoid_curvature(x: jax.Array) -> jax.Array:
  e_less_one = decay_less_one(jnp.abs(x), -0.5) * (_root_e(x) + 1)  # By the slope's exponential.
  return _with_sign_of(x, e_less_one) * _share_from_value(x) * _sigmoid_slope(x)


@with_derivatives(_sigmoid_curvature)
def _sigmoid_slope(x: jax.Array) -> jax.Array:
  # It reads the value. If both read `_e(x)`, forward mode would store that in a third pass.
  return jnp.square(_root_e(x) * _share_from_value(x))


@on_complex(jax.lax.logistic)
@with_derivatives(_sigmoid_slope)
@traced_beside(jax.lax.logistic)
def sigmoid(x: jax.Array) -> jax.Array:
  e = _e(x)
  return jnp.where(x >= 0, 1, e) / (1 + e)


@with_derivatives(lambda x: -2 * tanh(x) * _tanh_slope(x))
def _tanh_slope(x: jax.Array) -> jax.Array:
  # This is 4e / (1 + e)², for e = exp(-2|x|). The value has done the division already.
  return decay(jnp.abs(x), -2, 2) * jnp.square(0.5 + 0.5 * jnp.abs(jax.lax.tanh(x)))


@on_complex(jax.lax.tanh)
@with_derivatives(_tanh_slope)
def tanh(x: jax.Array) -> jax.Array:
  return jax.lax.tanh(x)


@on_complex(lambda x: jnp.logaddexp(x, 0))
@with_derivatives(sigmoid)
def softplus(x: jax.Array) -> jax.Array:
  return at_least(x, 0) + jnp.log1p(_e(x))


def log_sigmoid(x: jax.Array) -> jax.Array:
  return -softplus(-x)


def _times_sigmoid_slope(x: jax.Array | float, gate: jax.Array) -> jax.Array:
  root = _root_e(gate)
  return x * root * (root * jnp.square(_share(root * root)))


def _gate(gate: jax.Array, x: jax.Array | float) -> jax.Array:
  root = _root_e(gate)
  return jnp.where(gate >= 0, x, x * root * root) * _share(root * root)


def _half_tanh(gate: jax.Array) -> jax.Array:
  """tanh(gate / 2), to within a rounding of 1."""
  e = jnp.square(_root_e(gate))
  return _with_sign_of(gate, 1 - e) * _share(e)


_gate_slope_in_x = with_derivatives(lambda gate: _times_sigmoid_slope(1, gate))(
  lambda gate: _gate(gate, 1)
)
_gate_slope_in_gate = with_derivatives(
  lambda _, gate: _times_sigmoid_slope(1, gate),
  lambda x, gate: _times_sigmoid_slope(-x * _half_tanh(gate), gate),
)(_times_sigmoid_slope)


@on_complex(lambda x, gate: x * jax.lax.logistic(gate))
@with_derivatives(lambda _, gate: _gate_slope_in_x(gate), _gate_slope_in_gate)
def gated(x: jax.Array, gate: jax.Array) -> jax.Array:
  """x * sigmoid(gate)."""
  return _gate(gate, x)


def _self_gated(linear: float, cubic: float, name: str) -> Formula:
  """x * sigmoid(linear x + cubic x³)."""

  def factor(x: jax.Array, cubic_times: int) -> jax.Array | float:
    return linear + cubic_times * cubic * (x * x) if cubic else linear

  def gate_of(x: jax.Array) -> jax.Array:
    return x * factor(x, 1)

  def curvature(x: jax.Array) -> jax.Array:
    x = within(x, FAR)
    gate, rise = gate_of(x), factor(x, 3)
    return _times_sigmoid_slope(2 * factor(x, 6) - x * rise * rise * _half_tanh(gate), gate)

  @with_derivatives(curvature)
  def slope(x: jax.Array) -> jax.Array:
    x = within(x, FAR)
    gate, growth = gate_of(x), x * factor(x, 3)
    root = _root_e(gate)
    e = root * root
    top = jnp.where(gate >= 0, 1 + e + growth * e, (1 + e + growth) * root * root)
    return top / jnp.square(1 + e)

  def value(x: jax.Array) -> jax.Array:
    return _gate(gate_of(within(x, FAR)), at_least(x, -FAR))

  value.__name__ = name
  return on_complex(lambda x: gated(x, gate_of(x)))(with_derivatives(slope)(value))


silu = _self_gated(1, 0, "silu")
# The tanh form, by way of 1 + tanh(u) = 2 sigmoid(2u).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
approximate_gelu = _self_gated(_GELU_LINEAR, 0.044715 * _GELU_LINEAR, "approximate_gelu")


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
