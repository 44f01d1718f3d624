"""Decides which weights dropout keeps, from a head's seed, a query's position and a key's index.

jaxlib_ext/cpu/attention/dropout.h makes the same decisions, and the two must stay equal.
"""

import jax
import numpy as np

_STRIDE = np.uint32(0x9E3779B9)


def _scramble(word: jax.Array, salt: jax.Array) -> jax.Array:
  word = (word ^ word >> 16) * np.uint32(0x21F0AAAD) ^ salt
  word = (word ^ word >> 15) * np.uint32(0x735A2D97)
  return word ^ word >> 15


def kept(seeds: jax.Array, positions: jax.Array, key_index: jax.Array, rate: float) -> jax.Array:
  """`(..., N, T, S)` booleans, from seeds of shape `(..., N, 2)`."""
  first, second = seeds[..., 0, None, None], seeds[..., 1, None, None]
  step = positions.astype(np.uint32) * _STRIDE
  start, salt = _scramble(first + step, second), _scramble(second + step, first)
  keys = jax.lax.broadcast_to_rank(key_index.astype(np.uint32), start.ndim)
  return _scramble(start + keys * _STRIDE, salt) >= np.uint32(int(rate * 2**32))
