"""Decodes a batch of prompts from a static cache, for the example language models.

Prompts are padded on the left. Attention needs no mask for that: it takes each row's first real
key and the queries' offset, and neither makes a step recompile.
"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import sampling
import tokenizers

from jax_ext import nn

STORAGES = "float32", "bfloat16", "float16", "int8", "int4"
VOCABULARY = "embedding", "logits"  # The matrices with a column for each token.
Tensors = dict[str, jax.Array]  # As a checkpoint has them.
Weights = dict[str, jax.Array | nn.PreparedWeights | nn.QuantizedWeights]
Cache = list[tuple[jax.Array, jax.Array]]
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]  # Layer, query, key, value.


class Model(Protocol):
  """A frozen dataclass of the settings that it needs from the hub's config.json."""

  @property
  def eos_token_id(self) -> int: ...

  @property
  def max_length(self) -> int: ...

  @property
  def cache_shape(self) -> tuple[int, int, int]:
    """The layers, the key heads and their width."""

  def take_matrices(self, weights: Weights) -> Iterator[tuple[str, jax.Array]]: ...

  def hidden(
    self, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
  ) -> jax.Array: ...

  def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array: ...


ModelType = TypeVar("ModelType", bound=Model)


def fetch_model(kind: type[ModelType], name: str) -> tuple[ModelType, Tensors]:
  with open(huggingface_hub.hf_hub_download(name, "config.json")) as file:
    settings = json.load(file)
  model = kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind)})
  checkpoint = huggingface_hub.hf_hub_download(name, "model.safetensors")
  return model, safetensors.flax.load_file(checkpoint)


def fetch_tokenizer(name: str) -> tokenizers.Tokenizer:
  return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))


def prepare(
  model: Model, tensors: Tensors, storage: str | None, activations: str | None = None
) -> Weights:
  """The matrices are prepared in `storage` or, with None, left to XLA."""
  weights: Weights = {
    key.removeprefix("transformer.").removeprefix("model."): array.astype(jnp.float32)
    for key, array in tensors.items()
  }
  for key, matrix in model.take_matrices(weights):
    # Four bits cost the most quality in the vocabulary's matrices, so those keep eight.
    own = "int8" if storage == "int4" and key in VOCABULARY else storage
    weights[key] = nn.prepare_weights(matrix, own, activations=activations) if own else matrix
  return weights


def embed(weights: Weights, tokens: jax.Array) -> jax.Array:
  """Each token's vector is a column, so that a tied model's logits can use the same matrix."""
  table = weights["embedding"]
  if isinstance(table, jax.Array):
    return jnp.moveaxis(table[:, tokens], 0, -1)
  return table.columns(tokens)


def load(
  kind: type[ModelType], name: str, storage: str | None = "float32", activations: str | None = None
) -> tuple[ModelType, Weights, tokenizers.Tokenizer]:
  """Fetches a model from the Hugging Face hub, and prepares its matrices."""
  model, tensors = fetch_model(kind, name)
  return model, prepare(model, tensors, storage, activations), fetch_tokenizer(name)


def pad_left(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
  """The tokens, and where each row's real ones start."""
  starts = max(map(len, prompts)) - np.int32([len(prompt) for prompt in prompts])
  rows = [[0] * start + list(prompt) for start, prompt in zip(starts, prompts, strict=True)]
  return np.int32(rows), starts


def cache_type(storage: str | None) -> str:
  """Beside integer weights, a float32 cache would be much of what a step reads."""
  return "float16" if storage in ("int8", "int4") else "float32"


def empty_cache(model: Model, batch: int, length: int, dtype: str = "float32") -> Cache:
  layers, heads, width = model.cache_shape
  shape = batch, length, heads, width
  return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def forward(
  model: Model, weights: Weights, cache: Cache, tokens: jax.Array, offset: int, starts: jax.Array
) -> tuple[jax.Array, Cache]:
  """The last hidden states for tokens that go into the cache at `offset`."""

  def attend(layer: int, query: jax.Array, *new: jax.Array) -> jax.Array:
    cache[layer] = tuple(
      nn.update_cache(old, rows, offset) for old, rows in zip(cache[layer], new, strict=True)
    )
    mixed = nn.dot_product_attention(
      query, *cache[layer], is_causal=True, query_offset=offset, key_value_starts=starts
    )
    return mixed.reshape(*tokens.shape, -1)

  positions = jnp.maximum(offset + jnp.arange(tokens.shape[1]) - starts[:, None], 0)
  return model.hidden(weights, tokens, positions, attend), cache


@functools.partial(jax.jit, static_argnums=0)
def choose(
  model: Model, weights: Weights, hidden: jax.Array, key: jax.Array, top_p: float | None = None
) -> jax.Array:
  """Each row's next token: the likeliest, or one drawn from the likeliest that total `top_p`."""
  logits = model.logits(weights, hidden[:, -1])
  return (logits.argmax(-1) if top_p is None else sampling.top_p(key, logits, top_p))[:, None]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
  model: Model,
  weights: Weights,
  cache: Cache,
  tokens: jax.Array,
  offset: int,
  starts: jax.Array,
  keys: jax.Array,
  top_p: float | None = None,
) -> tuple[jax.Array, Cache]:
  """One more token for each key.

  The loop is compiled, since calls from Python would take a core from a small model's products.
  """

  def step(state: tuple[Cache, jax.Array, int], key: jax.Array) -> tuple[object, jax.Array]:
    cache, tokens, offset = state
    hidden, cache = forward(model, weights, cache, tokens, offset, starts)
    tokens = choose(model, weights, hidden, key, top_p)
    return (cache, tokens, offset + 1), tokens[:, 0]

  (cache, _, _), chosen = jax.lax.scan(step, (cache, tokens, offset), keys)
  return chosen.T, cache


def generate(
  model: Model,
  weights: Weights,
  prompts: Sequence[Sequence[int]],
  count: int,
  top_p: float | None = None,
  seed: int = 0,
  cache_dtype: str = "float32",
) -> np.ndarray:
  """The `count` tokens after each prompt."""
  tokens, starts = pad_left(prompts)
  keys, length = jax.random.split(jax.random.key(seed), count), tokens.shape[1]
  cache = empty_cache(model, len(prompts), length + count, cache_dtype)
  hidden, cache = forward(model, weights, cache, tokens, 0, starts)
  first = choose(model, weights, hidden, keys[0], top_p)
  return np.hstack(
    [first, decode(model, weights, cache, first, length, starts, keys[1:], top_p)[0]]
  )


def main(kind: type[Model], default: str, description: str | None) -> None:
  parser = argparse.ArgumentParser(description=description)
  parser.add_argument("prompts", nargs="+", metavar="prompt")
  parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
  parser.add_argument("--model", default=default, help="its name on the Hugging Face hub")
  parser.add_argument("--storage", choices=STORAGES, default="float32", help="of the matrices")
  parser.add_argument("--activations", choices=["int8"], help="round them, and multiply integers")
  parser.add_argument("--top-p", type=float, help="sample, instead of taking the likeliest token")
  parser.add_argument("--seed", type=int, default=0, help="for sampling")
  options = parser.parse_args()
  if options.activations and not options.storage.startswith("int"):
    parser.error(f"--activations: expected --storage int8 or int4, got {options.storage}")
  if options.top_p is not None and not 0 < options.top_p <= 1:
    parser.error(f"--top-p: expected a number above 0 and up to 1, got {options.top_p}")
  model, weights, tokenizer = load(kind, options.model, options.storage, options.activations)
  prompts = [tokenizer.encode(text).ids or [model.eos_token_id] for text in options.prompts]
  if not 1 <= options.tokens <= (room := model.max_length - max(map(len, prompts))):
    parser.error(f"--tokens: expected 1 to the {max(room, 0)} that fit, got {options.tokens}")
  settings = options.tokens, options.top_p, options.seed, cache_type(options.storage)
  rows = generate(model, weights, prompts, *settings)
  for prompt, row in zip(prompts, rows, strict=True):
    ended = np.cumsum(row == model.eos_token_id) > 0
    print(tokenizer.decode([*prompt, *row[~ended].tolist()]))
