"""Turns matrices into unsigned integers with a scale for each group of inputs, and back.

The arrays here have a row for each output, so that a group lies along the last axis.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Into how many steps 4 bits may cut a group's range. Over 15 clips the ends, but is finer between.
_STEP_COUNTS = 15, 14.25, 14.5, 14.75, 15.25, 15.5, 15.75, 16


@dataclasses.dataclass(frozen=True)
class Quantization:
  bits: int
  group_size: int | None  # None if all the inputs are one group.

  @property
  def middle(self) -> int:
    """The integer that stands for 0, unless there are zero points."""
    return 1 << (self.bits - 1)

  def groups(self, inputs: int) -> int:
    return -(-inputs // self.group_size) if self.group_size else 1

  def in_groups(self, rows: jax.Array) -> jax.Array:
    """`(..., groups, size)`, where zeros pad the last group."""
    *leading, inputs = rows.shape
    groups = self.groups(inputs)
    size = self.group_size if self.group_size and groups > 1 else inputs
    padded = jnp.pad(rows, [(0, 0)] * len(leading) + [(0, groups * size - inputs)])
    return padded.reshape(*leading, groups, size)


class Quantized(NamedTuple):
  """Each weight is `(integer - zero point) * scale`."""

  integers: jax.Array  # (..., inputs), in uint8.
  scales: jax.Array  # (..., groups)
  zero_points: jax.Array | None  # (..., groups), in uint8.


class _Grid(NamedTuple):
  """The values that each group's integers can stand for."""

  scales: jax.Array
  zero_points: jax.Array | int

  def nearest(self, groups: jax.Array, bits: int) -> jax.Array:
    steps = jnp.round(groups / jnp.where(self.scales > 0, self.scales, 1))
    return (steps + self.zero_points).clip(0, 2**bits - 1)


def _best_grid(groups: jax.Array) -> _Grid:
  """For 4 bits: of several grids centred on each group, the one with the least squared error."""
  lowest = groups.min(-1, keepdims=True, initial=0)
  highest = groups.max(-1, keepdims=True, initial=0)
  # Both are halved before they are combined, which could overflow.
  centres, radii = highest / 2 + lowest / 2, highest / 2 - lowest / 2

  def keep_better(
    best: tuple[_Grid, jax.Array], steps: jax.Array
  ) -> tuple[tuple[_Grid, jax.Array], None]:
    scales = jax.lax.reduce_precision(radii / (steps / 2), exponent_bits=8, mantissa_bits=7)
    grid = _Grid(scales, jnp.round(7.5 - centres / jnp.where(scales > 0, scales, 1)).clip(0, 15))
    differences = (grid.nearest(groups, 4) - grid.zero_points) * scales - groups
    errors = jnp.square(differences / jnp.where(radii > 0, radii, 1)).sum(-1, keepdims=True)
    better = errors < best[1]
    return jax.tree.map(lambda new, old: jnp.where(better, new, old), (grid, errors), best), None

  zeros = jnp.zeros_like(radii)
  worst = _Grid(zeros, zeros), jnp.full_like(radii, np.finfo(np.float32).max)
  (grid, _), _ = jax.lax.scan(keep_better, worst, jnp.array(_STEP_COUNTS, np.float32))
  return grid


def quantize(rows: jax.Array, quantization: Quantization) -> tuple[Quantized, jax.Array]:
  """Also says whether every weight was finite. A group that is not gets a scale of NaN."""
  groups = quantization.in_groups(rows.astype(np.float32))
  finite = jnp.isfinite(groups)
  groups = jnp.where(finite, groups, 0)
  if quantization.bits == 4:
    grid = _best_grid(groups)
    # Beside so few bits, scales of 32 would cost much and add nothing.
    scales = grid.scales[..., 0].astype(jnp.bfloat16)
    zero_points = jnp.squeeze(grid.zero_points, -1).astype(np.uint8)
  else:
    grid = _Grid(jnp.abs(groups).max(-1, keepdims=True, initial=0) / 127, quantization.middle)
    scales, zero_points = grid.scales[..., 0], None
  integers = grid.nearest(groups, quantization.bits).astype(np.uint8)
  integers = jax.lax.collapse(integers, rows.ndim - 1)[..., : rows.shape[-1]]
  return Quantized(integers, jnp.where(finite.all(-1), scales, jnp.nan), zero_points), finite.all()


def dequantize(quantized: Quantized, quantization: Quantization) -> jax.Array:
  """The weights in float32."""
  integers, scales, zero_points = quantized
  zeros = quantization.middle if zero_points is None else zero_points[..., None].astype(np.float32)
  groups = quantization.in_groups(integers).astype(np.float32) - zeros
  weights = groups * scales[..., None].astype(np.float32)
  return jax.lax.collapse(weights, weights.ndim - 2)[..., : integers.shape[-1]]


def from_integers(
  integers: jax.Array, scales: jax.Array, zero_points: jax.Array | None, bits: int
) -> tuple[Quantized, jax.Array]:
  """Makes integers of any type unsigned, and says whether they fit. If not, the scales are NaN.

  Moving the integers and the zero points alike leaves every weight as it is.
  """
  middle = 1 << (bits - 1)
  integers = integers.astype(np.int32)
  if zero_points is None:
    integers += middle
    fits = jnp.array(True)
  else:
    zero_points = zero_points.astype(np.int32)
    shift = jnp.where((integers < 0).any() | (zero_points < 0).any(), middle, 0).astype(np.int32)
    integers, zero_points = integers + shift, zero_points + shift
    fits = ((zero_points >= 0) & (zero_points < 256)).all()
    zero_points = zero_points.astype(np.uint8)
  fits &= ((integers >= 0) & (integers < 2 * middle)).all()
  return Quantized(integers.astype(np.uint8), jnp.where(fits, scales, jnp.nan), zero_points), fits
