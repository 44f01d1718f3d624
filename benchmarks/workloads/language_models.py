"""The examples' language models: the trained ones, or for a tiny run small random ones."""

import generation
import gpt2
import jax.numpy as jnp
import numpy as np
import smollm
from generation import Tensors

from benchmarks.settings import Settings

_VOCABULARY, _WIDTH, _LENGTH = 256, 32, 64
# The matrices' storage, and the activations' rounding.
INTEGER_STORAGES = ("int8", None), ("int8", "int8"), ("int4", None), ("int4", "int8")


def storage_name(storage: str | None, activations: str | None) -> str:
  return (
    f"{storage}, {activations} activations" if activations else storage or "float32, left to XLA"
  )


def _random(shapes: dict[str, tuple[int, ...]]) -> Tensors:
  random = np.random.default_rng(0)
  return {
    name: jnp.asarray(random.standard_normal(shape, np.float32) / _WIDTH**0.5)
    for name, shape in shapes.items()
  }


def distilgpt2(settings: Settings) -> tuple[gpt2.Model, Tensors]:
  if not settings.tiny:
    return generation.fetch_model(gpt2.Model, gpt2.DEFAULT)
  shapes = {"wte.weight": (_VOCABULARY, _WIDTH), "wpe.weight": (_LENGTH, _WIDTH)}
  for name, shape in {
    "h.0.ln_1": (_WIDTH,),
    "h.0.attn.c_attn": (_WIDTH, 3 * _WIDTH),
    "h.0.attn.c_proj": (_WIDTH, _WIDTH),
    "h.0.ln_2": (_WIDTH,),
    "h.0.mlp.c_fc": (_WIDTH, _WIDTH),
    "h.0.mlp.c_proj": (_WIDTH, _WIDTH),
    "ln_f": (_WIDTH,),
  }.items():
    shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
  model = gpt2.Model(
    n_layer=1, n_head=2, n_embd=_WIDTH, n_positions=_LENGTH, layer_norm_epsilon=1e-5, eos_token_id=0
  )
  return model, _random(shapes)


def smollm2(settings: Settings) -> tuple[smollm.Model, Tensors]:
  if not settings.tiny:
    return generation.fetch_model(smollm.Model, smollm.DEFAULT)
  shapes = {"model.embed_tokens.weight": (_VOCABULARY, _WIDTH), "model.norm.weight": (_WIDTH,)}
  for name in ("input_layernorm", "post_attention_layernorm"):
    shapes[f"model.layers.0.{name}.weight"] = (_WIDTH,)
  for projections in smollm.DENSE.values():
    shapes |= {f"model.layers.0.{name}_proj.weight": (_WIDTH, _WIDTH) for name in projections}
  model = smollm.Model(
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    hidden_size=_WIDTH,
    max_position_embeddings=_LENGTH,
    rms_norm_eps=1e-5,
    rope_theta=1e4,
    eos_token_id=0,
  )
  return model, _random(shapes)


def smollm2_tokens(text: str, settings: Settings) -> np.ndarray:
  """The tiny model's tokens are bytes."""
  if settings.tiny:
    return np.int32(list(text.encode()))
  return np.int32(generation.fetch_tokenizer(smollm.DEFAULT).encode(text).ids)
