"""Top-p sampling without a sort, which on a CPU would take longer than a small model does.

The *nucleus* is the likeliest tokens, up to and including the one that takes their total
probability to p. To draw from it, draw from all the tokens. If those that are likelier than the
one drawn already total p, it lies outside, so draw again from those alone. Every draw gives the
nucleus's tokens their right proportions, so the result is exact. A draw succeeds with a chance of
at least p, and one that fails rules out half of the remaining probability on average.
"""

import jax
import jax.numpy as jnp

_BLOCK = 256


def _from_row(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
  chances = jnp.exp(logits - logits.max())
  chances = jnp.pad(chances, (0, -len(chances) % _BLOCK)).reshape(-1, _BLOCK)
  tokens = jnp.arange(chances.size).reshape(chances.shape)
  block_totals = chances.sum(1)
  limit = top_p * block_totals.sum()

  def likelier_than(token: jax.Array, chance: jax.Array, block: jax.Array | slice) -> jax.Array:
    """Their chances, and 0 for the rest. Of equally likely tokens, the earlier comes first."""
    own = chances[block]
    return jnp.where((own > chance) | ((own == chance) & (tokens[block] < token)), own, 0)

  def draw(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """A block and then a token in it, so that it takes few random numbers."""
    attempt, token, chance, totals = state
    noise = jax.random.gumbel(jax.random.fold_in(key, attempt), (len(totals) + _BLOCK,))
    block = jnp.argmax(jnp.log(totals) + noise[_BLOCK:])
    place = jnp.argmax(jnp.log(likelier_than(token, chance, block)) + noise[:_BLOCK])
    token, chance = tokens[block, place], chances[block, place]
    return attempt + 1, token, chance, likelier_than(token, chance, slice(None)).sum(1)

  def is_outside(state: tuple[jax.Array, ...]) -> jax.Array:
    attempt, *_, totals = state
    return (attempt == 0) | ((totals.sum() >= limit) & (totals.sum() > 0))

  first = jnp.int32(0), tokens[0, 0], jnp.zeros((), chances.dtype), block_totals
  return jax.lax.while_loop(is_outside, draw, first)[1]


def top_p(key: jax.Array, logits: jax.Array, p: float) -> jax.Array:
  """A token from the nucleus of each row of `(batch, vocabulary)` logits."""
  keys = jax.random.split(key, len(logits))
  return jax.lax.map(lambda row: _from_row(*row, p), (keys, logits))
