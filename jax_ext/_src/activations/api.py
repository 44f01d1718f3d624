"""The public activations.

Each acts on every element of an array of any shape, keeps a floating type, and computes narrower
types in float32. Integers give floats, except in `identity`, `relu` and `hard_tanh`.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.activations import algebraic, exponential, gaussian, logistic
from jax_ext._src.promotion import elementwise, number

_relu, _hard_tanh = jax.jit(algebraic.relu), jax.jit(algebraic.hard_tanh)


def identity(x: ArrayLike) -> jax.Array:
  """`x` itself, as an array.

  >>> nn.identity(2).item()
  2
  """
  return checks.as_array("x", x)


def relu(x: ArrayLike) -> jax.Array:
  """`max(x, 0)`. Its derivative at 0 is 0.

  >>> nn.relu(jnp.array([-1, 2])).tolist()
  [0, 2]
  """
  return _relu(checks.as_array("x", x))


def relu6(x: ArrayLike) -> jax.Array:
  """`min(max(x, 0), 6)`. Its derivative at 0 and 6 is 0.

  >>> round(float(nn.relu6(7)), 4)
  6.0
  """
  return elementwise(algebraic.relu6)(x=x)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> jax.Array:
  """`x` where `x >= 0`, and `negative_slope * x` below.

  >>> round(float(nn.leaky_relu(-2.0)), 4)
  -0.02
  """
  return elementwise(algebraic.leaky_relu)(x=x, negative_slope=negative_slope)


def hard_tanh(x: ArrayLike) -> jax.Array:
  """`x` clipped to `[-1, 1]`.

  >>> nn.hard_tanh(jnp.array([-3.0, 0.5])).tolist()
  [-1.0, 0.5]
  """
  return _hard_tanh(checks.as_array("x", x))


def hard_sigmoid(x: ArrayLike) -> jax.Array:
  """`relu6(x + 3) / 6`.

  >>> round(float(nn.hard_sigmoid(1.5)), 4)
  0.75
  """
  return elementwise(algebraic.hard_sigmoid)(x=x)


def hard_silu(x: ArrayLike) -> jax.Array:
  """`x * hard_sigmoid(x)`. Also called `hard_swish`.

  >>> round(float(nn.hard_silu(1.5)), 4)
  1.125
  """
  return elementwise(algebraic.hard_silu)(x=x)


def sparse_sigmoid(x: ArrayLike) -> jax.Array:
  """`(x + 1) / 2` clipped to `[0, 1]`.

  >>> round(float(nn.sparse_sigmoid(0.5)), 4)
  0.75
  """
  return elementwise(algebraic.sparse_sigmoid)(x=x)


def sparse_plus(x: ArrayLike) -> jax.Array:
  """0 up to -1, `x` from 1 on, and `(x + 1)² / 4` between.

  >>> round(float(nn.sparse_plus(0.0)), 4)
  0.25
  """
  return elementwise(algebraic.sparse_plus)(x=x)


def soft_sign(x: ArrayLike) -> jax.Array:
  """`x / (1 + |x|)`.

  >>> round(float(nn.soft_sign(3.0)), 4)
  0.75
  """
  return elementwise(algebraic.soft_sign)(x=x)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> jax.Array:
  """`(x + sqrt(x² + b)) / 2`.

  >>> round(float(nn.squareplus(1.5)), 4)
  2.0
  """
  return elementwise(algebraic.squareplus)(x=x, b=b)


def sigmoid(x: ArrayLike) -> jax.Array:
  """`1 / (1 + exp(-x))`.

  >>> round(float(nn.sigmoid(1)), 4)
  0.7311
  """
  return elementwise(logistic.sigmoid)(x=x)


def tanh(x: ArrayLike, /) -> jax.Array:
  """The hyperbolic tangent, with a derivative that stays accurate in the tails.

  >>> round(float(nn.tanh(1.0)), 4)
  0.7616
  """
  return elementwise(logistic.tanh)(x=x)


def softplus(x: ArrayLike) -> jax.Array:
  """`log(1 + exp(x))`.

  >>> round(float(nn.softplus(0.0)), 4)
  0.6931
  """
  return elementwise(logistic.softplus)(x=x)


def log_sigmoid(x: ArrayLike) -> jax.Array:
  """`log(sigmoid(x))`.

  >>> round(float(nn.log_sigmoid(3)), 4)
  -0.0486
  """
  return elementwise(logistic.log_sigmoid)(x=x)


def silu(x: ArrayLike) -> jax.Array:
  """`x * sigmoid(x)`. Also called `swish`.

  >>> round(float(nn.silu(1.0)), 4)
  0.7311
  """
  return elementwise(logistic.silu)(x=x)


def mish(x: ArrayLike) -> jax.Array:
  """`x * tanh(softplus(x))`.

  >>> round(float(nn.mish(1.0)), 4)
  0.8651
  """
  return elementwise(logistic.mish)(x=x)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> jax.Array:
  """`x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere.

  >>> round(float(nn.elu(-1.0)), 4)
  -0.6321
  """
  return elementwise(exponential.elu)(x=x, alpha=alpha)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> jax.Array:
  """`x` where `x > 0`, and `alpha * (exp(x / alpha) - 1)` elsewhere.

  >>> round(float(nn.celu(-2.0, 2.0)), 4)
  -1.2642
  """
  return elementwise(exponential.celu)(x=x, alpha=alpha)


def selu(x: ArrayLike) -> jax.Array:
  """`1.0507 * elu(x, 1.6733)`: the constants that keep zero mean and unit variance.

  >>> round(float(nn.selu(1.0)), 4)
  1.0507
  """
  return elementwise(exponential.selu)(x=x)


def log1mexp(x: ArrayLike) -> jax.Array:
  """`log(1 - exp(-x))`, for `x >= 0`.

  >>> round(float(nn.log1mexp(1.0)), 4)
  -0.4587
  """
  return elementwise(exponential.log1mexp)(x=x)


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
  """`x Φ(x)`, where Φ is the normal distribution function.

  With `approximate`, Φ(x) is taken as `(1 + tanh(sqrt(2 / π) (x + 0.044715 x³))) / 2`.

  >>> round(float(nn.gelu(1.0, approximate=False)), 4)
  0.8413
  """
  tanh_form = checks.flag("approximate", approximate)
  return elementwise(logistic.approximate_gelu if tanh_form else gaussian.exact_gelu)(x=x)


def glu(x: ArrayLike, axis: int = -1) -> jax.Array:
  """The first half of `x` along `axis`, times the sigmoid of the second half.

  >>> nn.glu(jnp.array([3.0, 0.0])).tolist()
  [1.5]
  """
  array = jnp.asarray(number("x", x))
  axis = checks.axis("axis", axis, array.ndim)
  if array.shape[axis] % 2 != 0:
    raise ValueError(f"axis: expected an even size along axis {axis}, got shape {array.shape}")
  first, second = jnp.split(array, 2, axis)
  return elementwise(logistic.gated)(x=first, gate=second)
