"""Attention in plain JAX, with the whole array of logits. It defines what back ends must give."""

import jax.numpy as jnp

from jax_ext._src.attention import pages, softmax
from jax_ext._src.attention.block import Block, by_query
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays


def attend(problem: Problem, operands: Arrays) -> Arrays:
  query_index = jnp.arange(operands["query"].shape[-3], dtype=jnp.int32)
  key_index = jnp.arange(pages.key_count(problem, operands), dtype=jnp.int32)
  block = Block(problem, pages.gather(problem, operands, key_index), query_index, key_index)

  logits = block.logits()
  peak = softmax.with_sinks(problem, operands, softmax.peak_of(logits))
  weights = softmax.weights(problem, logits, peak)
  total, log_sum_exp = softmax.normaliser(problem, operands, peak, weights.sum(-1, keepdims=True))

  results = {"output": by_query(block.mix(weights / total)).astype(operands["query"].dtype)}
  if problem.return_residual:
    results["log_sum_exp"] = by_query(log_sum_exp)[..., 0]
  return results
