"""Continues a prompt with GPT-2, on jax_ext's attention.

Needs the `examples` extra. The model comes from the Hugging Face hub.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from jax_ext import nn

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Config:
  n_layer: int
  n_head: int
  n_embd: int
  n_positions: int
  layer_norm_epsilon: float
  eos_token_id: int


def load(name: str) -> tuple[Config, Weights, tokenizers.Tokenizer]:
  fetch = functools.partial(huggingface_hub.hf_hub_download, name)
  with open(fetch("config.json")) as file:
    settings = json.load(file)
  config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
  stored = safetensors.numpy.load_file(fetch("model.safetensors"))
  weights = {key.removeprefix("transformer."): jnp.asarray(x) for key, x in stored.items()}
  return config, weights, tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))


def empty_cache(config: Config, length: int) -> Cache:
  shape = (length, config.n_head, config.n_embd // config.n_head)
  return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.n_layer)]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def forward(
  config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int
) -> tuple[jax.Array, Cache]:
  """The logits after each token. The tokens are a whole prompt, or one that follows `start`."""

  def dense(name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

  def norm(name: str, x: jax.Array) -> jax.Array:
    x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon, algorithm="stable")
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

  count = len(tokens)
  x = weights["wte.weight"][tokens] + weights["wpe.weight"][start + jnp.arange(count)]
  for i, (keys, values) in enumerate(cache):
    projected = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
    query, key, value = jnp.unstack(projected.reshape(count, 3, config.n_head, -1), axis=1)
    keys = jax.lax.dynamic_update_slice_in_dim(keys, key, start, 0)
    values = jax.lax.dynamic_update_slice_in_dim(values, value, start, 0)
    cache[i] = keys, values
    mixed = nn.dot_product_attention(
      query, keys, values, is_causal=count > 1, key_value_seq_lengths=start + count
    )
    x += dense(f"h.{i}.attn.c_proj", mixed.reshape(x.shape))
    x += dense(f"h.{i}.mlp.c_proj", jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))))
  return norm("ln_f", x) @ weights["wte.weight"].T, cache


def generate(config: Config, weights: Weights, prompt: Sequence[int], count: int) -> Iterator[int]:
  """The likeliest next token, `count` times."""
  cache, tokens, start = empty_cache(config, len(prompt) + count), np.int32(prompt), 0
  for _ in range(count):
    logits, cache = forward(config, weights, cache, tokens, start)
    start += len(tokens)
    tokens = np.int32([np.asarray(logits)[-1].argmax()])
    yield int(tokens[0])


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("prompt")
  parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
  parser.add_argument("--model", default="distilbert/distilgpt2")
  options = parser.parse_args()
  config, weights, tokenizer = load(options.model)
  prompt = tokenizer.encode(options.prompt).ids or [config.eos_token_id]
  if not 0 <= options.tokens <= (room := config.n_positions - len(prompt)):
    parser.error(f"--tokens: the prompt leaves room for {max(room, 0)}, got {options.tokens}")
  print(tokenizer.decode([*prompt, *generate(config, weights, prompt, options.tokens)]))


if __name__ == "__main__":
  main()
