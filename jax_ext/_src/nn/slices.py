"""Maxima and sums along axes, in the form that XLA runs fastest.

On a CPU, XLA runs a softmax as a pipeline of library kernels. Each operation costs a call for each
row, and a selection breaks the pipeline. So a bound goes into a reduction as its first value, and
the shortest axes are taken apart into columns, between which everything is elementwise.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ext._src.arrays import add_all
from jax_ext._src.nn.calculus import Formula, with_unit_slope

Axes = tuple[int, ...]
_MOST_COLUMNS = 5
_LONGEST_PRODUCT = 16


def _on_cpu() -> bool:
  """It changes only the speed, so a program for another platform is still right."""
  return jax.default_backend() == "cpu"


def is_short(x: jax.Array, axes: Axes, most: int) -> bool:
  """Whether there is one axis, of at most that length, which is not split between devices."""
  if len(axes) != 1 or jax.typeof(x).sharding.spec[axes[0]] is not None:
    return False
  return isinstance(size := x.shape[axes[0]], int) and 0 < size <= most


def sums_by_product(x: jax.Array, axes: Axes) -> bool:
  """A product with ones has no cost for each row, which pays if the rows are short."""
  return _on_cpu() and axes == (x.ndim - 1,) and is_short(x, axes, _LONGEST_PRODUCT)


def total_of(x: jax.Array, axes: Axes) -> jax.Array:
  """A sum that need not be part of a pipeline."""
  if sums_by_product(x, axes):
    return jax.lax.dot(
      x,
      jnp.ones((x.shape[-1], 1), x.dtype),
      dimension_numbers=((axes, (0,)), ((), ())),
      precision="highest",
    )
  return x.sum(axes, keepdims=True)


def _reduce(
  x: jax.Array, first: float, axes: Axes, operation: Formula, reduction: Formula
) -> jax.Array:
  if axes and _on_cpu() and not jax.typeof(x).weak_type:
    # A function of our own keeps JAX from taking `first` out of the reduction.
    found = jax.lax.reduce(x, x.dtype.type(first), lambda a, b: operation(a, b), axes)
    return jax.lax.expand_dims(found, axes)
  return operation(reduction(x, axes, keepdims=True), first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _positive_sum(x: jax.Array, axes: Axes) -> jax.Array:
  return _reduce(x, float(jnp.finfo(x.dtype).tiny), axes, jnp.add, jnp.sum)


@_positive_sum.defjvp
def _positive_sum_jvp(
  axes: Axes, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  return nonzero_divisor(primals[0].sum(axes, keepdims=True)), tangents[0].sum(axes, keepdims=True)


@with_unit_slope
def nonzero_divisor(total: jax.Array) -> jax.Array:
  """A divisor for derivatives. They take powers of it, so its floor is high."""
  if jnp.iscomplexobj(total):
    return total + (total == 0).astype(total.dtype)
  return jnp.maximum(total, 2**-10)


def has_columns(x: jax.Array, axes: Axes) -> bool:
  return _on_cpu() and is_short(x, axes, _MOST_COLUMNS)


class Slices(NamedTuple):
  """An array that is to be reduced, whole or in columns."""

  parts: list[jax.Array]
  axes: Axes  # Those that are left to reduce in each part.
  split: int | None

  @classmethod
  def of(cls, x: jax.Array, axes: Axes) -> "Slices":
    if has_columns(x, axes):
      return cls(jnp.split(x, x.shape[axes[0]], axes[0]), (), axes[0])
    return cls([x], axes, None)

  def map(self, function: Callable[..., jax.Array], *others: "Slices") -> "Slices":
    return self._replace(parts=list(map(function, self.parts, *(each.parts for each in others))))

  def whole(self) -> jax.Array:
    return self.parts[0] if self.split is None else jnp.concatenate(self.parts, self.split)

  def max(self, least: float) -> jax.Array:
    """Of the real parts, with no derivative."""
    largest = functools.reduce(jnp.maximum, (jax.lax.stop_gradient(x).real for x in self.parts))
    reduction = functools.partial(jnp.max, initial=-jnp.inf)
    return _reduce(largest, least, self.axes, jnp.maximum, reduction)

  def sum(self) -> jax.Array:
    return add_all(self.parts).sum(self.axes, keepdims=True)

  def divisor(self) -> jax.Array:
    """The sum of terms of which one is 1 or all are 0, kept above 0."""
    return _positive_sum(add_all(self.parts), self.axes)
