"""What narrow weights cost the examples' models."""

import pydoc_data.topics
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks import report, speech
from benchmarks.decoding import generation, smollm
from jax_ext import nn

WINDOWS, LENGTH = 16, 512
_NOISES = 0.0, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3  # The louder ones bring close decisions.


def _predictions(storage: str) -> tuple[float, np.ndarray]:
  """The perplexity on Python's reference manual, and the likeliest token at each place."""
  model, weights, tokenizer = generation.load(smollm.Model, smollm.DEFAULT, storage)
  text = np.int32(tokenizer.encode("\n".join(pydoc_data.topics.topics.values())).ids)
  losses, likeliest = [], []
  for start in np.linspace(0, len(text) - LENGTH - 1, WINDOWS, dtype=int):
    tokens, following = text[None, start : start + LENGTH], text[start + 1 : start + LENGTH + 1]
    cache = generation.empty_cache(model, 1, LENGTH)
    hidden, _ = generation.forward(model, weights, cache, tokens, 0, np.zeros(1, np.int32))
    logs = nn.log_softmax(model.logits(weights, hidden[0]))
    losses.append(-logs[jnp.arange(LENGTH), following].mean())
    likeliest.append(logs.argmax(-1))
  return float(np.exp(np.mean(losses))), np.array(likeliest)


def _probabilities(storage: str) -> Any:
  import voice_activity

  clean, weights = speech.babble(voice_activity.RATE), voice_activity.load(storage)
  noise = np.random.default_rng(1).standard_normal(len(clean), np.float32)
  audio = np.concatenate([clean + level * noise for level in _NOISES])
  return np.asarray(voice_activity.speech_probabilities(weights, audio))


def tables(rounds: int) -> Iterator[str]:
  found = {each: (*_predictions(each), _probabilities(each)) for each in generation.STORAGES}
  _, tokens, exact = found["float32"]
  lines = [
    [
      storage,
      f"{perplexity:.3f}",
      f"{np.mean(likeliest == tokens):.1%}",
      f"{np.sum((heard > 0.5) != (exact > 0.5))} of {len(exact)}",
      f"{np.abs(heard - exact).max():.4f}",
    ]
    for storage, (perplexity, likeliest, heard) in found.items()
  ]
  header = ["storage", "SmolLM2: perplexity", "same likeliest token"]
  yield report.markdown(
    [*header, "voice detector: decisions changed", "largest change in probability"], lines
  )
