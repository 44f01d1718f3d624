"""Compares sentences with the MiniLM encoder. Needs the `examples` extra.

The model is plain JAX. Only `main` knows of jax_ext: it calls `prepare` and `fuse`.
"""

import argparse
import functools
import json

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import tokenizers

import jax_ext

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
Weights = dict[str, jax.Array]  # As the checkpoint has them.


def encode(
  weights: Weights, tokens: jax.Array, is_real: jax.Array, *, layers: int, heads: int
) -> jax.Array:
  """BERT's last hidden states, for tokens that are padded on the right."""

  def dense(name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

  def norm(name: str, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    x = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-12)
    return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

  def attend(name: str, x: jax.Array) -> jax.Array:
    query, key, value = (
      dense(f"{name}.{part}", x).reshape(*tokens.shape, heads, -1)
      for part in ("query", "key", "value")
    )
    logits = jnp.einsum("btnh,bsnh->bnts", query, key) / query.shape[-1] ** 0.5
    logits = jnp.where(is_real[:, None, None, :], logits, jnp.finfo(logits.dtype).min)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), value).reshape(x.shape)

  x = weights["embeddings.word_embeddings.weight"][tokens]
  x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
  x = norm("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
  for i in range(layers):
    layer = f"encoder.layer.{i}"
    mixed = dense(f"{layer}.attention.output.dense", attend(f"{layer}.attention.self", x))
    x = norm(f"{layer}.attention.output", x + mixed)
    wide = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
    x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", wide))
  return x


def pool(hidden: jax.Array, is_real: jax.Array) -> jax.Array:
  """Each sentence's embedding: the mean of its tokens' states, scaled to length 1."""
  total = jnp.where(is_real[..., None], hidden, 0).sum(-2)
  return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def fetch(name: str = DEFAULT) -> tuple[functools.partial[jax.Array], Weights]:
  """`encode` for a model on the Hugging Face hub, and its weights."""
  with open(huggingface_hub.hf_hub_download(name, "config.json")) as file:
    settings = json.load(file)
  tensors = safetensors.flax.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
  weights = {key: x for key, x in tensors.items() if key.endswith(("weight", "bias"))}
  sizes = {"layers": settings["num_hidden_layers"], "heads": settings["num_attention_heads"]}
  return functools.partial(encode, **sizes), weights


def tokenize(sentences: list[str], name: str = DEFAULT) -> tuple[np.ndarray, np.ndarray]:
  """The tokens, and which of them are not padding."""
  tokenizer = tokenizers.Tokenizer.from_file(
    huggingface_hub.hf_hub_download(name, "tokenizer.json")
  )
  tokenizer.enable_padding()
  rows = tokenizer.encode_batch(sentences)
  return np.int32([row.ids for row in rows]), np.bool_([row.attention_mask for row in rows])


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("query")
  parser.add_argument("sentences", nargs="+", metavar="sentence")
  parser.add_argument("--model", default=DEFAULT, help="its name on the Hugging Face hub")
  options = parser.parse_args()
  model, weights = fetch(options.model)
  tokens, is_real = tokenize([options.query, *options.sentences], options.model)

  weights = jax_ext.prepare(model, weights, tokens, is_real, dtype=jnp.int8, activations=jnp.int8)
  hidden = jax.jit(jax_ext.fuse(model))(weights, tokens, is_real)

  query, *others = np.asarray(pool(hidden, is_real))
  for similarity, sentence in sorted(zip(others @ query, options.sentences, strict=True))[::-1]:
    print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
  main()
