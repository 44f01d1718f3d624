"""Continues prompts with SmolLM2, whose query heads share key heads. Needs the `examples` extra."""

import dataclasses

import generation
import jax
import jax.numpy as jnp
from generation import Attend, Weights

from jax_ext import nn

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Model:
  num_hidden_layers: int
  num_attention_heads: int
  num_key_value_heads: int
  hidden_size: int
  max_position_embeddings: int
  rms_norm_eps: float
  rope_theta: float
  eos_token_id: int

  @property
  def max_length(self) -> int:
    return self.max_position_embeddings

  @property
  def cache_shape(self) -> tuple[int, int, int]:
    return (
      self.num_hidden_layers,
      self.num_key_value_heads,
      self.hidden_size // self.num_attention_heads,
    )

  def hidden(
    self, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
  ) -> jax.Array:
    width = self.cache_shape[2]
    angle = positions[..., None, None] * self.rope_theta ** (-jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angle), jnp.sin(angle)

    def rotate(x: jax.Array) -> jax.Array:
      first, second = jnp.split(x, 2, -1)
      return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def dense(name: str, x: jax.Array) -> jax.Array:
      return jnp.inner(x, weights[f"{name}_proj.weight"])

    def norm(name: str, x: jax.Array) -> jax.Array:
      return nn.standardize(x, mean=0.0, epsilon=self.rms_norm_eps) * weights[f"{name}.weight"]

    x = weights["embed_tokens.weight"][tokens]
    for i in range(self.num_hidden_layers):
      layer = f"layers.{i}"
      normed = norm(f"{layer}.input_layernorm", x)
      query, key, value = (
        dense(f"{layer}.self_attn.{name}", normed).reshape(*tokens.shape, -1, width)
        for name in "qkv"
      )
      x += dense(f"{layer}.self_attn.o", attend(i, rotate(query), rotate(key), value))
      normed = norm(f"{layer}.post_attention_layernorm", x)
      gate, up = (dense(f"{layer}.mlp.{name}", normed) for name in ("gate", "up"))
      x += dense(f"{layer}.mlp.down", nn.silu(gate) * up)
    return norm("norm", x)

  def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
    return jnp.inner(hidden, weights["embed_tokens.weight"])


if __name__ == "__main__":
  generation.main(Model, DEFAULT, __doc__)
