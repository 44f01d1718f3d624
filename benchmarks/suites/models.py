"""Whole models, with jax_ext and without it."""

from collections.abc import Iterator
from types import ModuleType
from unittest import mock

import generation
import jax
import numpy as np

from benchmarks import report, timing
from benchmarks.settings import Settings
from benchmarks.workloads import flax_models, language_models
from jax_ext import nn


def _prefills(settings: Settings) -> list[timing.Contender]:
  """The example's distilgpt2 over its whole context, up to the next token's logits."""
  model, tensors = language_models.distilgpt2(settings)
  weights = generation.prepare(model, tensors, None)
  vocabulary = weights["embedding"].shape[1]
  tokens = np.random.default_rng(0).integers(vocabulary, size=(1, model.max_length))

  def on(module: ModuleType) -> timing.Contender:
    def attend(_: int, *heads: jax.Array) -> jax.Array:
      return module.dot_product_attention(*heads, is_causal=True).reshape(*tokens.shape, -1)

    def prefill(weights: generation.Weights, tokens: jax.Array) -> jax.Array:
      with mock.patch.multiple(nn, gelu=module.gelu, standardize=module.standardize):
        hidden = model.hidden(weights, tokens, np.arange(tokens.shape[1]), attend)
      return model.logits(weights, hidden[:, -1])

    return timing.jitted(prefill, weights, tokens)

  return [on(nn), on(jax.nn)]


MODELS = {
  "distilgpt2, prefill of 1,024 tokens": _prefills,
  "Flax transformer, training step": flax_models.transformers,
  "Flax LSTM, training step": flax_models.taggers,
}


def tables(settings: Settings) -> Iterator[str]:
  lines = []
  for name, make_pair in MODELS.items():
    with_ours, without = make_pair(settings)
    ours, theirs = timing.race({"with": with_ours, "without": without}, settings).values()
    lines.append([name, *map(report.milliseconds, (ours, theirs)), f"{theirs / ours:.2f}×"])
  yield report.markdown(["whole model, ms", "with jax_ext", "without", "speed-up"], lines)
