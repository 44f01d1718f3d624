"""Training steps of two ordinary Flax models, after the one-line change and before it."""

from typing import Any

import jax
import numpy as np
import optax
from flax import linen

import jax_ext.flax
from benchmarks import timing

_VOCABULARY, _WIDTH = 256, 256


class Transformer(linen.Module):
  attention_fn: Any

  @linen.compact
  def __call__(self, tokens: jax.Array) -> jax.Array:
    x = linen.Embed(_VOCABULARY, _WIDTH)(tokens)
    x += linen.Embed(tokens.shape[1], _WIDTH)(np.arange(tokens.shape[1]))
    mask = linen.make_causal_mask(tokens)
    for _ in range(4):
      attention = linen.MultiHeadAttention(4, attention_fn=self.attention_fn)
      x += attention(linen.LayerNorm()(x), mask=mask)
      x += linen.Dense(_WIDTH)(linen.gelu(linen.Dense(4 * _WIDTH)(linen.LayerNorm()(x))))
    return linen.Dense(_VOCABULARY)(linen.LayerNorm()(x))


class Tagger(linen.Module):
  rnn: Any

  @linen.compact
  def __call__(self, tokens: jax.Array) -> jax.Array:
    x = linen.Embed(_VOCABULARY, _WIDTH)(tokens)
    for _ in range(2):
      x = self.rnn(linen.OptimizedLSTMCell(_WIDTH))(x)
    return linen.Dense(_VOCABULARY)(x)


def _training_step(model: linen.Module, batch: int, length: int) -> timing.Contender:
  tokens = np.random.default_rng(0).integers(_VOCABULARY, size=(batch, length + 1))
  optimizer = optax.adam(1e-3)

  def loss(variables: Any, tokens: jax.Array) -> jax.Array:
    logits = model.apply(variables, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

  def step(variables: Any, state: Any, tokens: jax.Array) -> Any:
    value, gradients = jax.value_and_grad(loss)(variables, tokens)
    updates, state = optimizer.update(gradients, state)
    return value, optax.tree.norm(gradients), optax.apply_updates(variables, updates), state

  variables = jax.jit(model.init)(jax.random.key(0), tokens[:, :-1])
  run = timing.jitted(step, variables, optimizer.init(variables), tokens).run
  return timing.Contender(run, lambda results: results[:2])


def transformers() -> list[timing.Contender]:
  functions = jax_ext.flax.attention_fn, linen.dot_product_attention
  return [_training_step(Transformer(function), 2, 1024) for function in functions]


def taggers() -> list[timing.Contender]:
  return [_training_step(Tagger(layer), 32, 128) for layer in (jax_ext.flax.LinenRNN, linen.RNN)]
