"""The activations in mpmath, and errors against them in float32 units in the last place."""

import functools
from typing import NamedTuple

import jax
import mpmath
import numpy as np
from mpmath import exp, expm1, log1p, mpf

mpmath.mp.prec = 400
LARGEST, SMALLEST = (mpf(float(x)) for x in (np.finfo("f4").max, np.finfo("f4").tiny))


def _exp(x):
  """Saturates far beyond any float's range, where mpmath would only be slow."""
  return exp(max(min(x, 10**5), -(10**5)))


def _sigmoid(x):
  return 1 / (1 + _exp(-x))


def _softplus(x):
  return max(x, 0) + log1p(_exp(-abs(x)))


def _clip(x, low, high):
  return max(min(x, mpf(high)), mpf(low))


def _elu(x, alpha=1):
  return x if x > 0 else alpha * expm1(max(x, -(10**5)))


def _gelu_gate(x):
  return mpmath.sqrt(8 / mpmath.pi) * (x + mpf("0.044715") * x**3)


DEFINITIONS = {
  "celu": _elu,
  "elu": _elu,
  "gelu": lambda x: x * _sigmoid(_gelu_gate(x)),
  "gelu_exact": lambda x: x * mpmath.ncdf(_clip(x, -100, 100)),
  "hard_sigmoid": lambda x: _clip(x + 3, 0, 6) / 6,
  "hard_silu": lambda x: x * _clip(x + 3, 0, 6) / 6,
  "hard_tanh": lambda x: _clip(x, -1, 1),
  "identity": lambda x: x,
  "leaky_relu": lambda x: x if x >= 0 else x / 100,
  "log1mexp": lambda x: mpmath.log(-expm1(-x)) if x < 1 else log1p(-_exp(-x)),
  "log_sigmoid": lambda x: -_softplus(-x),
  "mish": lambda x: x * mpmath.tanh(min(_softplus(x), 10**4)),
  "relu": lambda x: max(x, 0),
  "relu6": lambda x: _clip(x, 0, 6),
  "selu": lambda x: mpf("1.05070098735548049342") * _elu(x, mpf("1.67326324235437728482")),
  "sigmoid": _sigmoid,
  "silu": lambda x: x * _sigmoid(x),
  "soft_sign": lambda x: x / (1 + abs(x)),
  "softplus": _softplus,
  "sparse_plus": lambda x: x if x >= 1 else (max(x, -1) + 1) ** 2 / 4,
  "sparse_sigmoid": lambda x: (_clip(x, -1, 1) + 1) / 2,
  "squareplus": lambda x: (x + mpmath.hypot(x, 2)) / 2 if x > 0 else 2 / (mpmath.hypot(x, 2) - x),
  "tanh": lambda x: mpmath.tanh(_clip(x, -(10**4), 10**4)),
}
KINKS = np.float32([-3, -1, 0, 1, 3, 6])


def function_in(module, name):
  if name == "gelu_exact":
    return functools.partial(module.gelu, approximate=False)
  return getattr(module, name)


def sample_points(count):
  """Normal float32 numbers: every size, the busy middle, and the edges of kinks and underflow."""
  random = np.random.default_rng(0)
  sizes = np.concatenate(
    [
      2.0 ** random.uniform(-126, 127.9, count),
      2.0 ** random.uniform(-14, 0, count // 2),
      random.uniform(0, 20, 2 * count),
      random.uniform(20, 105, count // 2),
      *(np.linspace(*ends, count // 4) for ends in ((9.5, 10.5), (12.8, 13.5), (43, 45), (86, 93))),
      np.float32(float(SMALLEST)) * np.array([1, 1.5, 2.5, 5]),
      [float(LARGEST), 1.2e19, 1.9e19, 8e37],
      *(np.nextafter(KINKS[KINKS > 0], np.float32(side)) for side in (0, 9)),
    ]
  ).astype(np.float32)
  return np.setdiff1d(np.concatenate([sizes, -sizes]), KINKS)


@functools.cache
def derivatives(name, x):
  """The value and two derivatives, by differences with hundreds of bits to spare."""
  x, function = mpf(x), DEFINITIONS[name]
  step = (abs(x) if name == "log1mexp" or abs(x) > 1 else max(abs(x), mpf(2) ** -20)) / 2**120
  before, value, after = (mpf(function(x + i * step)) for i in (-1, 0, 1))
  return value, (after - before) / (2 * step), (after - 2 * value + before) / step**2


class Error(NamedTuple):
  scaled: float  # Divided by the condition number, where that is above 1.
  plain: float
  x: float


def _error(actual, exact, slope, x):
  if abs(exact) > LARGEST * (1 + mpf(2) ** -25):
    units = 0 if actual == np.copysign(np.inf, float(mpmath.sign(exact))) else np.inf
  elif not np.isfinite(actual):
    units = np.inf
  elif abs(exact) < SMALLEST and abs(actual) <= SMALLEST:
    units = 0
  else:
    spacing = mpf(2) ** (mpmath.frexp(max(abs(exact), SMALLEST))[1] - 24)
    units = float(abs(actual - exact) / spacing)
  condition = float(abs(x * slope / exact)) if abs(exact) >= SMALLEST else 1
  return Error(units / max(1, condition), units, x)


def errors(module, name, order, points):
  """The error at each point of the value (order 0) or the derivative (order 1), under `jit`."""
  points = points[points > 0] if name == "log1mexp" else points
  function = function_in(module, name)
  actual = np.asarray(jax.jit(jax.vmap(jax.grad(function) if order else function))(points))
  return [
    _error(got, *derivatives(name, x)[order : order + 2], x)
    for got, x in zip(actual.tolist(), points.tolist(), strict=True)
  ]
