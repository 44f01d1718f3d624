"""Attention's softmax in plain JAX, in pieces that work on all the keys or on a block of them.

Logits and peaks are divided by the problem's gain, and shaped `(..., k, g, t, s or 1)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src.attention import block
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, Shapes, sum_to


def _sinks(problem: Problem, operands: Arrays) -> jax.Array:
  return block.grouped(operands, operands["sinks"][..., None, None] * (1 / problem.gain))


def peak_of(logits: jax.Array) -> jax.Array:
  """Finite even in a row that sees nothing, so that all its weights are 0."""
  lowest = jnp.finfo(logits.dtype).min
  return jax.lax.stop_gradient(logits).max(-1, keepdims=True, initial=lowest)


def with_sinks(problem: Problem, operands: Arrays, peak: jax.Array) -> jax.Array:
  return jnp.maximum(peak, peak_of(_sinks(problem, operands))) if "sinks" in operands else peak


@jax.custom_jvp
def _below(logits: jax.Array, peak: jax.Array) -> jax.Array:
  # The clamp keeps a compiler from fusing a logit's last multiplication into the subtraction. The
  # difference would then be that product's rounding error, which for huge logits is huge too.
  return jnp.where(logits > peak, peak, logits) - peak


# A logit that is computed twice may exceed its peak by a rounding, and must keep its derivative.
@_below.defjvp
def _below_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
  difference = _below(*primals)
  return difference, jnp.broadcast_to(tangents[0], difference.shape)


def weights(problem: Problem, logits: jax.Array, peak: jax.Array) -> jax.Array:
  return jnp.exp(_below(logits, peak) * problem.gain)


def normaliser(
  problem: Problem, operands: Arrays, peak: jax.Array, total: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """From the keys' total weight, the denominator (1 in place of 0) and the log-sum-exp."""
  if "sinks" in operands:
    total += weights(problem, _sinks(problem, operands), peak)
  empty = total == 0
  total = jnp.where(empty, 1, total)
  return total, jnp.where(empty, -jnp.inf, peak * problem.gain + jnp.log(total))


def total_weight_gradient(arrays: Arrays) -> jax.Array:
  """The part of a logit's gradient, over its weight, that a whole row shares: `(..., t, n)`."""
  if "d_output" not in arrays:
    return arrays["d_log_sum_exp"]
  output = arrays["output"]
  mean = (output * arrays["d_output"].astype(output.dtype)).sum(-1)
  return arrays.get("d_log_sum_exp", 0) - jnp.where(arrays["row_sum"] == 0, 0, mean)


def with_sink_gradient(
  backward: Callable[[Problem, Arrays, Shapes], Arrays],
  problem: Problem,
  arrays: Arrays,
  wanted: Shapes,
) -> Arrays:
  """Adds the sinks' gradient to those that `backward` gives. A sink is a key whose value is 0."""
  others = {name: shape for name, shape in wanted.items() if name != "d_sinks"}
  gradients = backward(problem, arrays, others) if others else {}
  if "d_sinks" in wanted:
    sinks, total = arrays["sinks"][..., None, :], arrays["row_sum"]
    share = weights(problem, sinks * (1 / problem.gain), arrays["row_max"]) / jnp.where(
      total == 0, 1, total
    )
    terms = jnp.where(sinks == -jnp.inf, 0, share * total_weight_gradient(arrays))
    gradients["d_sinks"] = sum_to(terms.sum(-2), wanted["d_sinks"].shape)
  return gradients
