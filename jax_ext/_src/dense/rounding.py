"""Rounds activations to int8, as the integer products do on every device.

A row is cut into runs, and each run has a scale of its own. An outlier therefore coarsens only its
neighbours, and no row depends on another. jaxlib_ext/cpu/matmul/rounding.simd.cc does the same.

The scale also keeps the sum of each pair of integers within 128. AVX2 adds two products of bytes in
16 bits, and 255 * 128 is about all that fits there.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

_LONGEST_RUN = 128
_UPPER_HALF = np.int32(-0x10000)  # The bits of a float32 that a bfloat16 has.
_LEAST_PEAK = 2.0**-110  # Beside this, it does not matter whether a device flushes subnormals.


def run_length(group_size: int | None) -> int:
  """A run must not cross from one of the weights' groups into the next."""
  return math.gcd(group_size or _LONGEST_RUN, _LONGEST_RUN)


def _to_eight_bits(x: jax.Array, carry: int) -> jax.Array:
  bits = jax.lax.bitcast_convert_type(x, np.int32) + np.int32(carry)
  return jax.lax.bitcast_convert_type(bits & _UPPER_HALF, np.float32)


def _half_peaks(runs: jax.Array) -> jax.Array:
  """Half of the largest magnitude among the values and the pairs' sums. All of it may overflow."""
  halves = runs / 2
  pairs = halves.reshape(*runs.shape[:-1], runs.shape[-1] // 2, 2).sum(-1)
  return jnp.maximum(jnp.abs(halves).max(-1, keepdims=True), jnp.abs(pairs).max(-1, keepdims=True))


def _factors(half_peaks: jax.Array) -> jax.Array:
  """What takes each peak to between 125.5 and 127.5.

  The peak is truncated and the quotient is rounded, both to eight significant bits. That leaves no
  quotient near a tie, so a device whose division is a little off still finds the same factors.
  """
  truncated = _to_eight_bits(jnp.maximum(half_peaks, _LEAST_PEAK / 2), carry=0)
  return _to_eight_bits(63 / truncated, carry=0x8000)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(x: jax.Array, run: int) -> jax.Array:
  """What the integers stand for, in the type of `x`. A run that is not finite is all NaN."""
  *rows, inputs = x.shape
  padded = jnp.pad(x.astype(np.float32), [(0, 0)] * len(rows) + [(0, -inputs % run)])
  runs = padded.reshape(*rows, padded.shape[-1] // run, run)
  finite = jnp.isfinite(runs)
  factors = _factors(_half_peaks(jnp.where(finite, runs, 0)))
  values = jnp.where(finite.all(-1, keepdims=True), jnp.round(runs * factors) / factors, jnp.nan)
  return values.reshape(padded.shape)[..., :inputs].astype(x.dtype)


@rounded.defjvp
def _pass_straight_through(
  run: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  """The true derivative is zero almost everywhere, and would be of no use."""
  return rounded(primals[0], run), tangents[0]
