"""Whole models, with jax_ext and without it."""

import pathlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import flax_models, report, timing
from jax_ext import nn

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))


def _prefill() -> list[timing.Contender]:
  """The example's distilgpt2 over 1,024 tokens, up to the next token's logits."""
  import generation
  import gpt2

  model, weights, _ = generation.load(gpt2.Model, gpt2.DEFAULT, None)
  tokens = np.random.default_rng(0).integers(len(weights["wte.weight"]), size=(1, 1024))

  def on(module: Any) -> timing.Contender:
    def attend(_: int, *heads: jax.Array) -> jax.Array:
      return module.dot_product_attention(*heads, is_causal=True).reshape(*tokens.shape, -1)

    def prefill(weights: Any, tokens: jax.Array) -> jax.Array:
      with mock.patch.multiple(nn, gelu=module.gelu, standardize=module.standardize):
        hidden = model.hidden(weights, tokens, np.arange(tokens.shape[1]), attend)
      return model.logits(weights, hidden[:, -1])

    return timing.jitted(prefill, weights, tokens)

  return [on(nn), on(jax.nn)]


MODELS = {
  "distilgpt2, prefill of 1,024 tokens": _prefill,
  "Flax transformer, training step": flax_models.transformers,
  "Flax LSTM, training step": flax_models.taggers,
}


def tables(rounds: int) -> Iterator[str]:
  lines = []
  for name, make in MODELS.items():
    ours, theirs = timing.race(dict(zip(("with", "without"), make(), strict=True)), rounds).values()
    lines.append([name, *map(report.milliseconds, (ours, theirs)), f"{theirs / ours:.2f}×"])
  yield report.markdown(["whole model, ms", "with jax_ext", "without", "speed-up"], lines)
