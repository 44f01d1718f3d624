"""Continues prompts with GPT-2, on jax_ext's attention. Needs the `examples` extra."""

import dataclasses
from collections.abc import Iterator

import generation
import jax
import jax.numpy as jnp
from generation import Attend, Weights

from jax_ext import nn

DEFAULT = "distilbert/distilgpt2"


@dataclasses.dataclass(frozen=True)
class Model:
  n_layer: int
  n_head: int
  n_embd: int
  n_positions: int
  layer_norm_epsilon: float
  eos_token_id: int

  @property
  def max_length(self) -> int:
    return self.n_positions

  @property
  def cache_shape(self) -> tuple[int, int, int]:
    return self.n_layer, self.n_head, self.n_embd // self.n_head

  def take_matrices(self, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
    """Those of the dense layers, as `(inputs, outputs)`."""
    for i in range(self.n_layer):
      for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        yield f"h.{i}.{name}", weights.pop(f"h.{i}.{name}.weight")
    yield "embedding", weights.pop("wte.weight").T

  def hidden(
    self, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
  ) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
      return nn.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(name: str, x: jax.Array) -> jax.Array:
      x = nn.standardize(x, epsilon=self.layer_norm_epsilon)
      return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = generation.embed(weights, tokens) + weights["wpe.weight"][positions]
    for i in range(self.n_layer):
      projected = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
      heads = jnp.unstack(projected.reshape(*tokens.shape, 3, self.n_head, -1), axis=2)
      x += dense(f"h.{i}.attn.c_proj", attend(i, *heads))
      x += dense(f"h.{i}.mlp.c_proj", nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))))
    return norm("ln_f", x)

  def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
    return nn.linear(hidden, weights["embedding"])


if __name__ == "__main__":
  generation.main(Model, DEFAULT, __doc__)
