"""The public activations.

Each acts on every element of an array of any shape, keeps a floating type, and computes narrower
types in float32. Integers give floats, except in ``identity``, ``relu`` and ``hard_tanh``.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._src import checks
from jax_ext._src.nn.activations import algebraic, exponential, gaussian, logistic
from jax_ext._src.nn.promotion import constant_if, elementwise, number

_relu, _hard_tanh = jax.jit(algebraic.relu), jax.jit(algebraic.hard_tanh)


def identity(x: ArrayLike) -> jax.Array:
  """The activation that changes nothing.

  Args:
    x: an array.

  Returns:
    ``x`` itself, as an array.

  Examples:
    >>> nn.identity(2).item()
    2
  """
  x = checks.as_array("x", x)
  # These modes look only at what a compiled function returns.
  return jax.jit(jnp.asarray)(x) if jax.debug_nans.value or jax.debug_infs.value else x


def relu(x: ArrayLike) -> jax.Array:
  r"""The rectifier. Its derivative at 0 is 0.

  .. math:: \max(x, 0)

  Args:
    x: an array.

  Returns:
    An array of the shape and type of ``x``.

  Examples:
    >>> nn.relu(jnp.array([-1, 2])).tolist()
    [0, 2]
  """
  return _relu(checks.as_array("x", x))


def relu6(x: ArrayLike) -> jax.Array:
  r"""The rectifier, capped at 6. Its derivative at 0 and 6 is 0.

  .. math:: \min(\max(x, 0), 6)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.relu6(7)), 4)
    6.0
  """
  return elementwise(algebraic.relu6)(x=x)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> jax.Array:
  r"""A rectifier that keeps a slope below 0.

  .. math:: \begin{cases} x & x \ge 0 \\ \alpha x & x < 0 \end{cases}

  Args:
    x: an array.
    negative_slope: :math:`\alpha`.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.leaky_relu(-2.0)), 4)
    -0.02
  """
  return elementwise(algebraic.leaky_relu)(x=x, negative_slope=constant_if(negative_slope, 0.01))


def hard_tanh(x: ArrayLike) -> jax.Array:
  r"""Clips to the range of :func:`tanh`.

  .. math:: \min(\max(x, -1), 1)

  Args:
    x: an array.

  Returns:
    An array of the shape and type of ``x``.

  Examples:
    >>> nn.hard_tanh(jnp.array([-3.0, 0.5])).tolist()
    [-1.0, 0.5]
  """
  return _hard_tanh(checks.as_array("x", x))


def hard_sigmoid(x: ArrayLike) -> jax.Array:
  r"""A stand-in for :func:`sigmoid` made of three straight pieces.

  .. math:: \mathrm{relu6}(x + 3) / 6

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.hard_sigmoid(1.5)), 4)
    0.75
  """
  return elementwise(algebraic.hard_sigmoid)(x=x)


def hard_silu(x: ArrayLike) -> jax.Array:
  r""":func:`silu` with :func:`hard_sigmoid` as its gate. Also called ``hard_swish``.

  .. math:: x \, \mathrm{relu6}(x + 3) / 6

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.hard_silu(1.5)), 4)
    1.125
  """
  return elementwise(algebraic.hard_silu)(x=x)


def sparse_sigmoid(x: ArrayLike) -> jax.Array:
  r"""The slope of :func:`sparse_plus`: a ramp from 0 to 1.

  .. math:: \min(\max((x + 1) / 2, 0), 1)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.sparse_sigmoid(0.5)), 4)
    0.75
  """
  return elementwise(algebraic.sparse_sigmoid)(x=x)


def sparse_plus(x: ArrayLike) -> jax.Array:
  r"""A rectifier whose corner is rounded by a parabola.

  .. math:: \begin{cases} 0 & x \le -1 \\ (x + 1)^2 / 4 & |x| < 1 \\ x & x \ge 1 \end{cases}

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.sparse_plus(0.0)), 4)
    0.25
  """
  return elementwise(algebraic.sparse_plus)(x=x)


def soft_sign(x: ArrayLike) -> jax.Array:
  """A smooth step from -1 to 1, with slow tails.

  .. math:: x / (1 + |x|)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.soft_sign(3.0)), 4)
    0.75
  """
  return elementwise(algebraic.soft_sign)(x=x)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> jax.Array:
  r"""A smooth rectifier that needs no exponential.

  .. math:: (x + \sqrt{x^2 + b}) / 2

  Args:
    x: an array.
    b: how widely the corner is rounded.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.squareplus(1.5)), 4)
    2.0
  """
  return elementwise(algebraic.squareplus)(x=x, b=constant_if(b, 4))


def sigmoid(x: ArrayLike) -> jax.Array:
  r"""The logistic function.

  .. math:: \sigma(x) = 1 / (1 + e^{-x})

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.sigmoid(1)), 4)
    0.7311
  """
  return elementwise(logistic.sigmoid)(x=x)


def tanh(x: ArrayLike, /) -> jax.Array:
  """The hyperbolic tangent, with a derivative that stays accurate in the tails.

  .. math:: (e^x - e^{-x}) / (e^x + e^{-x})

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.tanh(1.0)), 4)
    0.7616
  """
  return elementwise(logistic.tanh)(x=x)


def softplus(x: ArrayLike) -> jax.Array:
  r"""A smooth rectifier, whose slope is :func:`sigmoid`.

  .. math:: \log(1 + e^x)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.softplus(0.0)), 4)
    0.6931
  """
  return elementwise(logistic.softplus)(x=x)


def log_sigmoid(x: ArrayLike) -> jax.Array:
  r"""The logarithm of :func:`sigmoid`.

  .. math:: -\log(1 + e^{-x})

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.log_sigmoid(3)), 4)
    -0.0486
  """
  return elementwise(logistic.log_sigmoid)(x=x)


def silu(x: ArrayLike) -> jax.Array:
  r"""Gates each element by its own :func:`sigmoid`. Also called ``swish``.

  .. math:: x \, \sigma(x)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.silu(1.0)), 4)
    0.7311
  """
  return elementwise(logistic.silu)(x=x)


def mish(x: ArrayLike) -> jax.Array:
  r"""Gates each element by the :func:`tanh` of its :func:`softplus`.

  .. math:: x \tanh(\log(1 + e^x))

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.mish(1.0)), 4)
    0.8651
  """
  return elementwise(logistic.mish)(x=x)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> jax.Array:
  r"""A rectifier that levels off exponentially below 0.

  .. math:: \begin{cases} x & x > 0 \\ \alpha (e^x - 1) & x \le 0 \end{cases}

  Args:
    x: an array.
    alpha: :math:`\alpha`, the depth at which it levels off.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.elu(-1.0)), 4)
    -0.6321
  """
  return elementwise(exponential.elu)(x=x, alpha=constant_if(alpha, 1.0))


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> jax.Array:
  r"""A form of :func:`elu` whose slope is continuous for any ``alpha``.

  .. math:: \begin{cases} x & x > 0 \\ \alpha (e^{x / \alpha} - 1) & x \le 0 \end{cases}

  Args:
    x: an array.
    alpha: :math:`\alpha`, the depth at which it levels off.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.celu(-2.0, 2.0)), 4)
    -1.2642
  """
  return elementwise(exponential.celu)(x=x, alpha=constant_if(alpha, 1.0))


def selu(x: ArrayLike) -> jax.Array:
  r""":func:`elu` with the constants that keep zero mean and unit variance.

  .. math:: 1.0507 \, \mathrm{elu}(x, 1.6733)

  Args:
    x: an array.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.selu(1.0)), 4)
    1.0507
  """
  return elementwise(exponential.selu)(x=x)


def log1mexp(x: ArrayLike) -> jax.Array:
  r"""Turns a negative log-probability into the log-probability of the complement.

  .. math:: \log(1 - e^{-x})

  Args:
    x: an array of numbers of at least 0.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.log1mexp(1.0)), 4)
    -0.4587
  """
  return elementwise(exponential.log1mexp)(x=x)


def gelu(x: ArrayLike, approximate: bool = True) -> jax.Array:
  r"""Gates each element by the normal distribution function.

  .. math:: x \, \Phi(x)

  Args:
    x: an array.
    approximate: whether to take :math:`\Phi(x)` as
      :math:`(1+\tanh(\sqrt{2/\pi}(x+0.044715x^3)))/2`.

  Returns:
    Floats in the shape of ``x``.

  Examples:
    >>> round(float(nn.gelu(1.0, approximate=False)), 4)
    0.8413
  """
  tanh_form = checks.flag("approximate", approximate)
  return elementwise(logistic.approximate_gelu if tanh_form else gaussian.exact_gelu)(x=x)


def glu(x: ArrayLike, axis: int = -1) -> jax.Array:
  r"""Gates an array's first half :math:`a` by the :func:`sigmoid` of its second half :math:`b`.

  .. math:: a \, \sigma(b)

  Args:
    x: an array.
    axis: the axis to halve, of even size.

  Returns:
    Floats in the shape of one half.

  Examples:
    >>> nn.glu(jnp.array([3.0, 0.0])).tolist()
    [1.5]
  """
  array = jnp.asarray(number("x", x))
  axis = checks.axis("axis", axis, array.ndim)
  if array.shape[axis] % 2 != 0:
    raise ValueError(f"axis: expected an even size along axis {axis}, got shape {array.shape}")
  first, second = jnp.split(array, 2, axis)
  return elementwise(logistic.gated)(x=first, gate=second)
