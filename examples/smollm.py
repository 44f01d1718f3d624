"""Continues prompts with SmolLM2, whose query heads share key heads. Needs the `examples` extra."""

import dataclasses
from collections.abc import Iterator

import generation
import jax
import jax.numpy as jnp
from generation import Attend, Weights

from jax_ext import nn

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Projections of one input make one product.
DENSE = {
  "attention_in": ("self_attn.q", "self_attn.k", "self_attn.v"),
  "attention_out": ("self_attn.o",),
  "mlp_in": ("mlp.gate", "mlp.up"),
  "mlp_out": ("mlp.down",),
}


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

  def take_matrices(self, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
    """Those of the dense layers, as `(inputs, outputs)`."""
    for i in range(self.num_hidden_layers):
      for name, parts in DENSE.items():
        rows = [weights.pop(f"layers.{i}.{part}_proj.weight") for part in parts]
        yield f"layers.{i}.{name}", jnp.concatenate(rows).T
    yield "embedding", weights.pop("embed_tokens.weight").T
    if "lm_head.weight" in weights:  # Otherwise the logits are tied to the embedding.
      yield "logits", weights.pop("lm_head.weight").T

  def hidden(
    self, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
  ) -> jax.Array:
    width, queries = self.cache_shape[2], self.num_attention_heads
    angle = positions[..., None, None] * self.rope_theta ** (-jnp.arange(0, width, 2) / width)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    # Without the barrier, XLA would compute these again in every layer.
    cos, sin = jax.lax.optimization_barrier((jnp.stack([cos, cos], -2), jnp.stack([-sin, sin], -2)))

    def rotate(x: jax.Array) -> jax.Array:
      halves = x.reshape(*x.shape[:-1], 2, -1)
      return (halves * cos + halves[..., ::-1, :] * sin).reshape(x.shape)

    def dense(name: str, x: jax.Array) -> jax.Array:
      return nn.linear(x, weights[name])

    def norm(name: str, x: jax.Array) -> jax.Array:
      mean_square = jnp.square(x).mean(-1, keepdims=True)
      return x * jax.lax.rsqrt(mean_square + self.rms_norm_eps) * weights[f"{name}.weight"]

    x = generation.embed(weights, tokens)
    for i in range(self.num_hidden_layers):
      layer = f"layers.{i}"
      normed = norm(f"{layer}.input_layernorm", x)
      heads = dense(f"{layer}.attention_in", normed).reshape(*tokens.shape, -1, width)
      query, key, value = jnp.split(heads, [queries, queries + self.num_key_value_heads], 2)
      x += dense(f"{layer}.attention_out", attend(i, rotate(query), rotate(key), value))
      normed = norm(f"{layer}.post_attention_layernorm", x)
      gate, up = jnp.split(dense(f"{layer}.mlp_in", normed), 2, -1)
      x += dense(f"{layer}.mlp_out", nn.silu(gate) * up)
    return norm("norm", x)

  def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
    return nn.linear(hidden, weights.get("logits", weights["embedding"]))


if __name__ == "__main__":
  generation.main(Model, DEFAULT, __doc__)
